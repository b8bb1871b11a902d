//! With as many parts to each sum, every layout of cards gives the same bits.

use baton_tests::*;
use serde_json::{Value, json};

use crate::{caching::Scene, speculation};

/// Each reply, and the CRCs of each room in both of its workers.
type Bits = (Vec<[Output; 2]>, Vec<String>);

/// Replies of so many tokens, to prompts of these lengths. Their second turns have the two workers
/// compare the pages that each has computed.
pub struct Traffic(pub &'static [usize], pub usize);

const TRAFFIC: Traffic = Traffic(&[2, 5, 61, 127, 129, 250, 300], 12);

impl Traffic {
    fn run(&self, model: &str, flags: &str, layouts: &str) -> Bits {
        let (prefill, decode) = layouts.split_once(' ').unwrap();
        let cluster = Cluster::up(
            model,
            &format!("--prefill-layout {prefill} --decode-layout {decode} {flags}"),
        );
        let replies = at_once(self.0.iter().enumerate(), |(at, &tokens)| {
            let mut request =
                Output::request(&prompt(at, tokens), self.1, (at % 2 == 0).then_some(at));
            request["cache_salt"] = at.to_string().into();
            speculation::two_turns(&cluster, &request)
        });
        cluster.settle();
        assert_eq!(cluster.audit()["matched"], 2 * replies.len(), "{model} {layouts}");
        let contents = |record: &Value| record["contents"]["pools"].to_string();
        let mut rooms = Vec::from_iter(cluster.records().iter().map(contents));
        rooms.sort();
        (replies, rooms)
    }

    /// Each of `pairs` is a prefill layout and a decode layout.
    pub fn compare(&self, model: &str, flags: &str, pairs: &[&str]) {
        let wanted = self.run(model, flags, "tp1 tp1");
        for layouts in pairs {
            let found = self.run(model, flags, layouts);
            assert!(found.0 == wanted.0, "the replies of {model} differ on {layouts} {flags}");
            assert_eq!(found.1, wanted.1, "{model} {layouts} {flags}");
        }
    }
}

#[test]
fn two_ranks_give_the_bits_of_one_in_any_pair_of_layouts() {
    for model in ["dsv4-tiny-nvfp4", TINY_GLM] {
        let flags = "--sum-parts 2 --chunk-tokens 50 --speculate off";
        TRAFFIC.compare(&fixture(model), flags, &["tp2 dp2", "pp2 tp2", "dp2 pp2"]);
    }
}

#[test]
fn so_do_four_and_three() {
    let flags = "--sum-parts 4 --chunk-tokens 50";
    TRAFFIC.compare(&fixture(TINY_V4), flags, &["pp4 dp4", "tp2 pp4", "dp4 dp2"]);
    TRAFFIC.compare(&fixture(TINY_GLM), flags, &["pp4 tp4", "tp4 dp4"]);
    // Its stages hand on the indexer's choices too.
    TRAFFIC.compare(&fixture("glm52-tiny-bf16"), "--sum-parts 3", &["pp4 dp3", "tp3 pp3"]);
    Traffic(&[3, 20, 40], 4).compare(SMOLLM2, "--sum-parts 3", &["pp2 dp3", "tp3 pp2"]);
}

#[test]
fn drafts_are_accepted_on_every_layout() {
    let flags = |layouts: &str| layouts.replacen(' ', " --decode-layout ", 1);
    for layouts in ["pp2 dp2", "dp2 pp3"].map(flags) {
        let flags = format!("--prefill-layout {layouts}");
        speculation::check_dspark(DSPARK, &flags, 5, 40);
        speculation::check(TINY_GLM, &flags, 5, 40);
    }
}

#[test]
fn dspark_drafts_as_the_reference_does_when_its_taps_cross_stages() {
    crate::drafters::drafts(DSPARK, "--prefill-layout pp4 --decode-layout dp2");
}

#[test]
fn the_goldens_and_prompt_logprobs_hold_through_a_pipeline_into_data_parallel_ranks() {
    let cluster = Cluster::up(
        &fixture(TINY_V4),
        "--cache-dtype f32 --prefill-layout pp3 --decode-layout dp2 --chunk-tokens 64",
    );
    at_once(golden_cases(TINY_V4), |case| {
        case.check(&cluster.complete(&Output::request(&case.prompt_ids, case.steps.len(), None)))
    });
    let mut request = Output::request(&prompt(0, 300), 0, None);
    request["echo"] = true.into();
    let scores = |cluster: &Cluster| cluster.post("/v1/completions", &request)["choices"].take();
    let plain = Cluster::up(&fixture(TINY_V4), "--cache-dtype f32 --tp 2 --prefill 0");
    assert_eq!(scores(&cluster), scores(&plain));
}

#[test]
fn every_tier_gives_the_cold_bits_whichever_ranks_hold_the_pages() {
    for layout in ["pp2", "dp2"] {
        let flags = |tier| format!("--decode-layout {layout} --{tier}-cache-mb 64");
        Scene::new(&fixture(AGENT), 257, &flags("host")).check_host_tier();
        Scene::new(&fixture(AGENT), 257, &flags("disk")).check_disk_tier();
    }
}

#[test]
fn a_reply_whose_data_parallel_worker_is_killed_goes_on_with_tensor_parallel_ranks() {
    let mut fleet = Fleet::plan(&fixture(TINY_V4), &["prefill", "decode-a", "decode-b"], "");
    fleet.start("prefill", "--prefill-layout pp2 --sum-parts 2", &[]);
    fleet.start("decode-a", "--decode-layout dp2", &[]);
    fleet.wait_until("decode-a", "ready");
    let mut reply = EndlessReply::start(&fleet, &prompt(1, 150));
    fleet.start("decode-b", "--tp 2", &[]);
    fleet.wait_until("decode-b", "ready");
    fleet.kill("decode-a");
    reply.read_until("the reply moved", || fleet.metric("baton_failovers_total", "") == 1.);
    reply.read(100);
    reply.check_against(&Cluster::up(&fixture(TINY_V4), "--prefill 0 --sum-parts 2"));
}

#[test]
fn data_parallel_ranks_hold_a_cache_each_and_a_session_finds_its_pages() {
    let cluster =
        Cluster::up(&fixture(TINY_V4), "--prefill 0 --decode-layout dp4 --cache-tokens 1024");
    assert_eq!(cluster.workers()[0]["pages"]["total"], 4 * 8);
    let turn = |seed, tokens| {
        let request = Output::request(&prompt(seed, tokens), 1, None);
        cluster.post("/v1/completions", &request)["usage"]["prompt_tokens_details"]["cached_tokens"]
            .take()
    };
    assert_eq!([0, 1, 2, 3].map(|seed| turn(seed, 800)), [0; 4].map(Value::from));
    assert_eq!([2, 0, 3, 1].map(|seed| turn(seed, 850)), [768; 4].map(Value::from));
}

#[test]
fn an_impossible_layout_is_refused_with_those_that_would_work() {
    for (flags, words) in [
        ("--decode-layout pp6", "fewer layers than that; these would work: tp1, tp2, pp2"),
        ("--decode-layout dp4 --sum-parts 2", "would work: tp1, tp2, pp2, pp3, pp4, pp5, dp2"),
        ("--sum-parts 200", "fewer terms"),
        ("--decode-layout ep4", "such as pp4"),
    ] {
        let state = tempfile::tempdir().unwrap();
        let mut command = program("baton-decode");
        command.args(["--port=0", "--model", &fixture(TINY_V4), "--state-dir"]).arg(state.path());
        let output = command.args(flags.split(' ')).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && text.contains(words), "{text}");
    }
}

#[test]
fn inspect_recommends_a_pipeline_for_prefill_and_data_parallel_decode() {
    let command = format!("inspect {} --load-format dummy --cards 4 --json", shapes("dsv4-flash"));
    let report: Value = baton(&command).parse().unwrap();
    assert_eq!(report["recommended"], json!({"prefill": "pp4", "decode": "dp4"}));
    let of = |at: usize, name| report["layouts"][at][name].as_u64().unwrap();
    assert_eq!(
        [0, 1, 2].map(|at| of(at, "exchanged_bytes_per_token")),
        [86 * 12_288, 65_536, 43 * 12_288]
    );
    assert!(of(2, "cache_tokens") > 3 * of(0, "cache_tokens"));
}
