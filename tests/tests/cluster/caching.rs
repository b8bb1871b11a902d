//! A cached prefix, from any tier and however damaged, gives the bits of a cold run.

use std::{fs, io::Write, os::unix::fs::FileExt, path::PathBuf, process::Command, thread};

use baton_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

const SLOTS: usize = 2;

/// One worker, whose KV cache holds little more than one prompt.
pub struct Scene {
    pub cluster: Cluster,
    request: Value,
    cold: Output,
    /// The prompt's tokens, of which all but the last fill whole pages.
    tokens: usize,
}

impl Scene {
    pub fn new(model: &str, tokens: usize, flags: &str) -> Self {
        let cluster = Cluster::up(
            model,
            &format!("--prefill 0 --max-running {SLOTS} --cache-tokens {} {flags}", tokens + 4),
        );
        let request = Output::request(&prompt(0, tokens), 4, Some(1));
        let (cold, cached) = cluster.complete_counted(&request);
        assert_eq!(cached, 0);
        Self { cluster, request, cold, tokens }
    }

    fn of(model: &str, flags: &str) -> Self {
        if model == SMOLLM2 {
            Self::new(model, 49, flags)
        } else {
            Self::new(&fixture(model), 257, flags)
        }
    }

    /// Requires the cold run's bits, and gives the tokens that came from `tier`.
    fn ask(&self, tier: &str) -> usize {
        let hits =
            || self.cluster.metric("baton_cache_hit_tokens_total", &format!("tier=\"{tier}\""));
        let before = hits();
        assert_eq!(self.cluster.complete(&self.request), self.cold);
        (hits() - before) as usize
    }

    fn hits(&self, tier: &str) {
        assert_eq!(self.ask(tier), self.tokens - 1, "{tier}");
    }

    /// Overwrites every page and snapshot of the device.
    fn evict(&self) {
        self.cluster.settle();
        for _ in 0..if self.tokens > 128 { 2 } else { 1 } {
            self.cluster.complete(&Output::cold(&Output::request(
                &prompt(9, self.tokens),
                1,
                None,
            )));
        }
        self.cluster.settle();
    }

    /// The worker writes its cache out as it stops.
    fn restart(&self) {
        let before = self.cluster.pid_of("decode-0");
        signal(before, Signal::TERM);
        eventually("the worker came back", || {
            let worker = self.cluster.worker("decode-0");
            worker["state"] == "ready" && worker["pid"] != before
        });
    }

    /// The pages in order, with the snapshot last. The worker must have cached nothing else.
    fn files(&self) -> Vec<PathBuf> {
        let folder = fs::read_dir(self.cluster.state().join("cache/decode-0/v1")).unwrap();
        let mut files = Vec::from_iter(folder.map(|file| file.unwrap().path()));
        files.sort();
        files
    }

    fn is_damaged(&self, tier: &str, times: usize) {
        assert!(self.ask(tier) < self.tokens - 1);
        assert_eq!(self.cluster.metric("baton_cache_damage_total", tier), times as f64);
        let audit = self.cluster.audit();
        assert_eq!(audit["cache_damage"].as_array().unwrap().len(), times);
        assert_eq!(audit["cache_damage"][0]["cache_damage"]["tier"], tier);
        self.hits("device");
    }

    /// Changes a byte of every copy of `bytes` in the worker's memory.
    fn flip(&self, bytes: &[u8]) {
        flip_in_memory(self.cluster.pid_of("decode-0"), bytes, 5, 0x10);
    }

    pub fn check_host_tier(&self) {
        self.hits("device");
        self.evict();
        self.hits("host");
    }

    /// Gives bytes from the end of the first page, which are index keys if the model has any.
    pub fn check_disk_tier(&self) -> Vec<u8> {
        self.restart();
        self.hits("disk");
        self.restart();
        let files = self.files();
        let first = fs::read(&self.files()[0]).unwrap();
        // V4's last 400 bytes or fewer are of its third pool.
        let telltale = first[first.len() - 1000..][..64].to_vec();
        fs::write(
            &files[0],
            [&first[..first.len() - 1000], b"flip", &first[first.len() - 996..]].concat(),
        )
        .unwrap();
        fs::write(&files[1], &first[..first.len() / 2]).unwrap();
        self.is_damaged("disk", 2);
        telltale
    }
}

#[test]
fn each_tier_gives_the_cold_bits_and_damage_in_any_is_a_miss() {
    for model in TINY_MODELS.into_iter().chain([SMOLLM2]) {
        let telltale = Scene::of(model, "--disk-cache-mb 64").check_disk_tier();

        let scene = Scene::of(model, "--host-cache-mb 64");
        scene.check_host_tier();
        scene.evict();
        scene.flip(&telltale);
        scene.is_damaged("host", 1);

        let scene = Scene::of(model, "");
        scene.flip(&telltale);
        scene.is_damaged("device", 1);
        let pool = scene.cluster.audit()["cache_damage"][0]["cache_damage"]["pool"].take();
        assert_eq!(pool, if model == SMOLLM2 { "v" } else { "index_k" });
    }
}

#[test]
fn a_damaged_snapshot_is_a_miss() {
    let scene = Scene::of(TINY_V4, "--disk-cache-mb 64");
    scene.restart();
    let snapshot = fs::File::options().write(true).open(scene.files().pop().unwrap()).unwrap();
    snapshot.write_all_at(b"flip", 5000).unwrap();
    assert_eq!(scene.cluster.complete_counted(&scene.request), (scene.cold.clone(), 0));
    assert_eq!(scene.cluster.audit()["cache_damage"][0]["cache_damage"]["pool"], "window");
}

/// A page's file is made a pipe, through which its index keys come only when the test says.
#[test]
fn a_request_waits_for_late_index_keys_and_others_do_not() {
    for model in TINY_MODELS.into_iter().chain([SMOLLM2]) {
        let scene = Scene::of(model, "--disk-cache-mb 64 --cache-tokens 1024");
        scene.restart();
        let path = scene.files().remove(1);
        let page = fs::read(&scene.files()[1]).unwrap();
        fs::remove_file(&path).unwrap();
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        thread::scope(|scope| {
            let reply = scope.spawn(|| scene.hits("disk"));
            let mut pipe = fs::File::options().write(true).open(&path).unwrap();
            pipe.write_all(&page[..page.len() - 1500]).unwrap();
            scene.cluster.complete(&Output::request(&prompt(5, 9), 8, None));
            assert!(!reply.is_finished());
            pipe.write_all(&page[page.len() - 1500..]).unwrap();
        });
    }
}

/// The first request's read never ends, and the others' wait behind it.
#[test]
fn requests_that_give_up_behind_a_hung_disk_free_their_pages_and_do_not_pile_up() {
    let scene = Scene::of(TINY_V4, "--disk-cache-mb 64 --cache-tokens 1024");
    scene.restart();
    let path = scene.files().remove(0);
    fs::remove_file(&path).unwrap();
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    let in_use = || scene.cluster.worker("decode-0")["pages"]["in_use"].as_u64().unwrap();
    let _first = scene.cluster.send_unread(COMPLETIONS, &scene.request);
    let _pipe = fs::File::options().write(true).open(&path).unwrap();
    eventually("the first had its pages", || in_use() > 0);
    let of_first = in_use();
    for _ in 1..2 * SLOTS {
        let next = scene.cluster.send_unread(COMPLETIONS, &scene.request);
        eventually("the next had its pages", || in_use() > of_first);
        drop(next);
        eventually("they were free again", || in_use() == of_first);
    }
    // Had it queued too, the first would have reached its deadline sooner, and been computed.
    assert_eq!(scene.cluster.complete_counted(&scene.request), (scene.cold.clone(), 0));
    assert_eq!(scene.cluster.metric("baton_jobs", "state=\"waiting\""), 1.);
}

#[test]
fn salts_keep_caches_apart_and_an_administrator_can_empty_them() {
    let mut cluster =
        Cluster::up(&fixture(TINY_V4), "--host-cache-mb 9 --disk-cache-mb 9 --admin-key secret");
    let mut request = Output::request(&prompt(0, 300), 2, None);
    let mut cached = |cluster: &Cluster, salt: &str| {
        (request["cache_salt"], request["prompt_cache_key"]) =
            (salt.into(), rand::random::<u32>().to_string().into());
        cluster.complete_counted(&request).1
    };
    assert_eq!(["", "", "a", "a", "b"].map(|salt| cached(&cluster, salt)), [0, 256, 0, 256, 0]);
    assert_eq!(cluster.try_post("/flush_cache", &json!({})).0, 401);
    cluster.client.key = Some("secret".into());
    cluster.settle();
    cluster.post("/flush_cache", &json!({}));
    assert_eq!(
        cluster.metric("baton_cache_bytes", "") + cluster.metric("baton_pages", "cached"),
        0.
    );
    assert_eq!(fs::read_dir(cluster.state().join("cache/prefill-0/v1")).unwrap().count(), 0);
    assert_eq!(cached(&cluster, "a"), 0);
}

/// Long turns go to prefill, and short ones are decode's own.
#[test]
fn a_session_that_grows_to_80_000_tokens_computes_and_ships_only_what_is_new() {
    let flags = "--max-context 90000 --local-prefill-below 300 --speculate off";
    let cluster = Cluster::up(&fixture(AGENT), flags);
    let computed = |role: &str| cluster.metric("baton_computed_tokens_total", role) as usize;
    let mut before = [0; 2];
    let mut history = Vec::new();
    let reply_tokens = 150;
    let mut last_room_end = 0;
    let mut decode_end = 0;
    for turn in 0.. {
        let new = [2000, 90, 6001, 4321][turn % 4];
        history.extend(prompt(turn, new));
        let rooms = cluster.records().len();
        let request = Output::request(&history, reply_tokens, Some(turn));
        let (reply, cached) = cluster.complete_counted(&request);
        let after = [computed("prefill"), computed("decode")];
        let prefill = after[0] - before[0];
        let decode = after[1] - before[1] - (reply_tokens - 1);
        before = after;
        assert_eq!(prefill + decode, history.len() - cached);
        if new == 90 {
            assert!(prefill == 0 && decode <= new + 128, "turn {turn}: {prefill} and {decode}");
        } else {
            // Prefill has seen nothing since its last room.
            assert!(
                decode == 1 && prefill <= history.len() - last_room_end + 128,
                "turn {turn}: {prefill}"
            );
            let mut records = cluster.records();
            records.sort_by_key(|record| record["time"].to_string());
            assert_eq!(
                records[rooms]["contents"]["pools"][1]["pages"],
                (history.len() - 1).div_ceil(128) - decode_end / 128
            );
            last_room_end = history.len();
        }
        if turn == 3 {
            assert_eq!(Cluster::up(&fixture(AGENT), "--prefill 0").complete(&request), reply);
        }
        history.extend(reply.tokens);
        decode_end = history.len() - 1;
        if history.len() > 80_000 {
            break;
        }
    }
}
