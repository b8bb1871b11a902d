//! Several users on one cluster.

use std::fs;

use baton_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

/// Each key's secret is its name and `-secret`.
fn keys_file(keys: &[(&str, &str)]) -> String {
    let entry = |(name, more): &(&str, &str)| {
        format!("[[key]]\nname = '{name}'\nsecret = '{name}-secret'\n{more}\n")
    };
    keys.iter().map(entry).collect()
}

fn start(keys: &[(&str, &str)], flags: &str) -> (Cluster, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, keys_file(keys)).unwrap();
    let flags = format!("--keys {} {flags}", file.path().display());
    (Cluster::up(&fixture(TINY_V4), &flags), file)
}

fn user(cluster: &Cluster, name: &str) -> Client {
    Client { url: cluster.url.clone(), key: Some(format!("{name}-secret")) }
}

fn short() -> Value {
    Output::request(&prompt(0, 9), 4, Some(1))
}

fn cancel(client: &Client, id: &str) -> u16 {
    let request = ureq::delete(&format!("{}/requests/{id}", client.url)).timeout(PATIENCE);
    let answer = request.set("x-api-key", client.key.as_ref().unwrap()).call();
    ureq::OrAnyStatus::or_any_status(answer).unwrap().status()
}

#[test]
fn keys_are_counted_by_name_and_revoked_without_a_restart() {
    let (cluster, file) =
        start(&[("ana", ""), ("ben", "")], "--api-key one-secret --api-key two-secret");
    let status = |name| user(&cluster, name).try_post(COMPLETIONS, &short()).0;
    assert_eq!(["ana", "ben", "one", "two", "eve"].map(status), [200, 200, 200, 200, 401]);
    let ana = user(&cluster, "ana");
    ana.post_as("hers", COMPLETIONS, &short());
    assert_eq!(request_line(cluster.state(), "hers")["key"], "ana");
    let tokens =
        |kind| ana.metric("baton_key_tokens_total", &format!(r#"key="ana",kind="{kind}""#));
    assert_eq!(["prompt", "generated"].map(tokens), [18.0, 8.0]);

    let reload = |text: String, line: &str| {
        fs::write(&file, text).unwrap();
        signal(cluster.supervisor.pid(), Signal::HUP);
        eventually(line, || cluster.supervisor.log().contains(line));
    };
    reload(keys_file(&[("ana", "")]).replace('\'', ""), "the keys stay as they were");
    assert_eq!(status("ben"), 200);
    reload(keys_file(&[("ana", ""), ("eve", "")]), "the keys were read again");
    assert_eq!(["ana", "ben", "eve"].map(status), [200, 401, 200]);

    let pages = ["/metrics", "/server_info", "/status"]
        .map(|path| ana.send(path, None).into_string().unwrap());
    let lines = json!(json_lines(&cluster.state().join("requests")));
    let all = format!("{}{lines}{}", pages.concat(), cluster.supervisor.log());
    assert!(!all.contains("-secret"), "{all}");
}

#[test]
fn a_key_is_held_to_its_limits_and_that_degrades_nothing() {
    let (cluster, _file) =
        start(&[("few", "max-running = 1"), ("slow", "tokens-per-minute = 60")], "");
    let [few, slow] = ["few", "slow"].map(|name| user(&cluster, name));
    let refusal = |client: &Client| {
        let refused = client.send(COMPLETIONS, Some(short().to_string().as_bytes()));
        assert_eq!(refused.status(), 429);
        refused.header("retry-after").unwrap().parse::<u32>().unwrap()
    };
    (0..20).for_each(|_| _ = few.post(COMPLETIONS, &short()));
    let _running = EndlessReply::start(&few, &prompt(0, 9));
    assert_eq!(refusal(&few), 1);
    assert_eq!(few.try_post("/tokenize", &json!({"prompt": "free"})).0, 200);
    slow.post(COMPLETIONS, &Output::request(&prompt(1, 596), 4, None));
    assert!((400..=540).contains(&refusal(&slow)));
    let status = slow.get("/status");
    assert_eq!((&status["state"], &status["recent"]["limited"]), (&json!("serving"), &json!(2)));
    assert_eq!(slow.send("/requests", None).status(), 403);
}

#[test]
fn more_choices_than_a_key_can_ever_have_are_a_mistake_and_no_reason_to_retry() {
    let keys = [("ana", ""), ("ben", "")];
    for (count, most) in [(1, 5), (2, 4)] {
        let (cluster, _file) = start(&keys[..count], "--prefill 0 --max-running 2 --max-queued 3");
        let ask = |n: usize| {
            let request = json!({"prompt": prompt(0, 9), "max_tokens": 1, "n": n});
            user(&cluster, "ana").try_post(COMPLETIONS, &request)
        };
        let (status, reply) = ask(most + 1);
        assert_eq!((status, &reply["error"]["param"]), (400, &json!("n")), "{reply}");
        assert_eq!(ask(most).0, 200);
    }
}

#[test]
fn a_flood_leaves_another_key_its_place_and_its_bits_and_only_an_administrator_ends_it() {
    let flags = "--max-running 2 --max-queued 2 --admin-key admin-secret";
    let (cluster, _file) = start(&[("flood", ""), ("light", "")], flags);
    let [flood, light, admin] = ["flood", "light", "admin"].map(|name| user(&cluster, name));
    let alone = light.complete(&short());
    let endless = EndlessReply::request(&prompt(1, 9));
    let mut streams = Vec::from_iter((0..3).map(|_| flood.stream(COMPLETIONS, &endless)));
    assert_eq!(flood.try_post(COMPLETIONS, &short()).0, 429);
    assert_eq!(light.complete(&Output::cold(&short())), alone);

    let (code, text) = try_baton(&format!("status --url {} --api-key light-secret", cluster.url));
    assert!(
        code == 1 && text.contains("degraded: requests refused in the last minute: 1"),
        "{text}"
    );
    let id = streams[0].next().unwrap()["id"].as_str().unwrap().to_owned();
    let listed = admin.get("/requests")["requests"].take();
    assert_eq!(
        [&listed[0]["key"], &listed[2]["key"], &listed[3]],
        [&json!("flood"), &json!("flood"), &Value::Null]
    );
    assert_eq!(
        [cancel(&light, &id), cancel(&admin, "nobody"), cancel(&admin, &id)],
        [401, 404, 200]
    );
    assert_eq!(streams.remove(0).last().unwrap()["error"]["code"], "cancelled");
    assert_eq!(request_line(cluster.state(), &id["cmpl-".len()..])["finish_reason"], "cancelled");
    drop(streams);
    light.settle();
}

#[test]
fn a_better_priority_pauses_a_running_reply_and_changes_no_bit_of_it() {
    let cluster = Cluster::up(&fixture(TINY_V4), "--max-running 1");
    let mut paused = EndlessReply::start(&cluster, &prompt(1, 9));
    let mut urgent = short();
    urgent["priority"] = json!(-1);
    paused.read(3);
    let first = cluster.complete(&urgent);
    assert!(cluster.metric("baton_preemptions_total", "") > 0.0);
    paused.read(300);
    paused.check_against(&cluster);
    assert_eq!(cluster.complete(&short()), first);
}
