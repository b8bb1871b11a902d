//! `baton replay`.

use std::{fs, path::Path};

use baton_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

#[track_caller]
fn replay(client: &Client, state: &Path, arguments: &str, (code, words): (i32, &str)) {
    let line = format!("replay {arguments} --state-dir {} --url {}", state.display(), client.url);
    let (found, text) = try_baton(&line);
    assert!(found == code && text.contains(words), "{found}: {text}");
    assert_eq!(text.contains("identical"), code == 0, "{text}");
}

#[test]
fn an_unseeded_reply_with_a_cache_hit_and_a_failover_is_identical_after_a_restart() {
    let model = fixture(TINY_V4);
    let mut first = Cluster::up(&model, &format!("--decode 2 --capture-hours 1 {FAILPOINTS}"));
    let request =
        json!({"prompt": prompt(0, 300), "max_tokens": 40, "temperature": 1, "ignore_eos": true});
    first.post(COMPLETIONS, &request);
    first.settle();
    let paused = ["decode-0", "decode-1"].map(|worker| first.pause_after(worker, 20));
    let mut events = first.stream(COMPLETIONS, &request);
    let id = events.next().unwrap()["id"].as_str().unwrap().to_owned();
    signal(first.pid_of(&first.busy_decode_worker()), Signal::KILL);
    drop(paused);
    assert!(
        events.all(|event| event["error"].is_null() && event["choices"][0]["logprobs"].is_null())
    );
    let line = request_line(first.state(), &id);
    assert_eq!(
        [&line["cached_tokens"], &line["failovers"], &line["completion_tokens"]],
        [256, 1, 40]
    );
    first.supervisor.stop(Signal::TERM);

    let second = Cluster::up(&model, "");
    replay(&second, first.state(), &id, (0, "the same 40 tokens"));
    assert_eq!(second.metric("baton_cache_hit_tokens_total", ""), 0.);
    replay(&second, first.state(), "unknown", (2, "no request"));

    change_weight_in_memory(second.pid_of("prefill-0"), TINY_V4);
    replay(&second, first.state(), &id, (1, "token 0 is "));

    let altered =
        Checkpoint::copy_of(TINY_V4).edit("layers.2.attn.attn_sink", |_, bytes| bytes[0] ^= 1);
    replay(&Cluster::up(altered.path(), "--prefill 0"), first.state(), &id, (2, "other weights"));
}

#[test]
fn without_a_capture_the_body_is_checked_against_the_log_and_replayed() {
    let cluster = Cluster::up(&fixture(AGENT), "--decode 2");
    let file = cluster.state().join("body.json");
    let check = |id: &str, body: &Value, wanted| {
        fs::write(&file, format!("\u{FEFF}{body:#}").replace('\n', "\r\n")).unwrap();
        replay(&cluster, cluster.state(), &format!("{id} --body {}", file.display()), wanted);
    };
    let messages = json!([{"role": "user", "content": "say hello"}]);
    let schema =
        json!({"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let chat = json!({
        "messages": messages, "n": 2, "temperature": 1.5, "max_tokens": 30, "presence_penalty": 1,
        "thinking_budget": 3, "response_format": format, "stream": true,
    });
    let anthropic = json!({"messages": messages, "max_tokens": 12, "temperature": 1});
    for (id, path, body) in
        [("chat", "/v1/chat/completions", &chat), ("other", "/v1/messages", &anthropic)]
    {
        cluster.post_as(id, path, body).into_string().unwrap();
        request_line(cluster.state(), id);
        check(id, body, (0, "the same"));
    }
    assert!(request_line(cluster.state(), "chat")["choices"][1]["interjection"].is_object());
    replay(&cluster, cluster.state(), "other", (2, "--body FILE"));
    for (field, value, why) in
        [("system", json!("Hi."), "another prompt"), ("top_k", json!(3), "other sampling")]
    {
        let mut changed = anthropic.clone();
        changed[field] = value;
        check("other", &changed, (2, why));
    }
    cluster.post_as("refused", COMPLETIONS, &json!({}));
    request_line(cluster.state(), "refused");
    replay(&cluster, cluster.state(), "refused", (2, "nothing to compare"));
    assert_eq!(json_lines(&cluster.state().join("requests")).len(), 3, "replays have no line");
}

#[test]
fn a_faulty_worker_that_agrees_with_itself_is_contradicted_by_another() {
    let cluster = Cluster::up(&fixture(TINY_V4), "--capture-hours 1");
    change_weight_in_memory(cluster.pid_of("decode-0"), TINY_V4);
    cluster.post_as("bad", COMPLETIONS, &Output::request(&prompt(0, 30), 8, Some(1)));
    request_line(cluster.state(), "bad");
    replay(&cluster, cluster.state(), "bad", (1, "on prefill-0, token 0 is "));
}
