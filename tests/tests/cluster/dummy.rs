//! `--load-format dummy`.

use baton_tests::*;
use serde_json::{Value, json};

const DUMMY: &str = "--load-format dummy";

fn formats(folder: &str, flags: &str) -> Value {
    let report = baton(&format!("inspect {folder} --json {flags}"));
    serde_json::from_str::<Value>(&report).unwrap()["formats"].take()
}

#[test]
fn dummy_weights_have_the_formats_and_sizes_of_the_real_ones() {
    for model in TINY_MODELS.into_iter().chain(["qwen3-tiny", "glm5-tiny-nvfp4", "glm5-tiny-ct"]) {
        let config = Checkpoint::config_of(model);
        assert_eq!(formats(config.path(), DUMMY), formats(&fixture(model), ""), "{model}");
    }
    assert_eq!(formats(&shapes("dsv4-flash"), DUMMY), formats(flash(false).path(), ""));
}

#[test]
fn a_config_alone_serves_token_ids_and_says_what_it_is() {
    let config = Checkpoint::config_of("dsv4-tiny-native");
    let cluster = Cluster::up(config.path(), DUMMY);
    assert_eq!(cluster.get("/server_info")["dummy_weights"], true);
    assert!(cluster.supervisor.log().contains("has random weights"));

    let request = Output::request(&prompt(0, 70), 8, Some(1));
    let reply = cluster.complete(&request);
    assert_eq!(cluster.audit()["matched"], 1);
    let alone = Cluster::up(config.path(), &format!("{DUMMY} --prefill 0 --threads 1"));
    assert_eq!(alone.complete(&request), reply);

    for (path, body) in [
        ("/v1/completions", json!({"prompt": "Hello"})),
        ("/v1/chat/completions", json!({"messages": [{"role": "user", "content": "Hello"}]})),
        ("/v1/completions", json!({"prompt": [5], "response_format": {"type": "json_object"}})),
    ] {
        let (status, refusal) = cluster.try_post(path, &body);
        assert!(status == 400 && refusal.to_string().contains("tokenizer"), "{body}: {refusal}");
    }
}

#[test]
fn dummy_weights_never_share_a_fingerprint_with_real_ones() {
    let [real, dummy] = ["", DUMMY].map(|flags| {
        Cluster::up(&fixture(TINY_V4), &format!("--prefill 0 {flags}")).get("/server_info")
    });
    assert_eq!((&real["dummy_weights"], &dummy["dummy_weights"]), (&false.into(), &true.into()));
    assert_ne!(real["workers"][0]["fingerprint"], dummy["workers"][0]["fingerprint"]);
}
