//! Every request leaves a line, and any id that its client saw leads to it.

use std::os::unix::fs::PermissionsExt;

use baton_tests::*;
use serde_json::{Value, json};

fn bash_tool() -> Value {
    let parameters = json!({"type": "object", "properties": {"command": {"type": "string"}}});
    json!({"name": "bash", "description": "Run a shell command.", "parameters": parameters})
}

fn show(cluster: &Cluster, command: &str, id: &str) -> (i32, String) {
    try_baton(&format!("{command} show {id} --state-dir {}", cluster.state().display()))
}

#[test]
fn answers_refusals_and_hang_ups_each_have_a_line_without_the_users_text() {
    let mut cluster = Cluster::up(&fixture(AGENT), "--api-key sesame --local-prefill-below 16");
    let chat =
        json!({"messages": [{"role": "user", "content": "say hello xylophone"}], "max_tokens": 9});
    assert_eq!(cluster.post_as("stranger", CHAT, &chat).status(), 401);
    cluster.client.key = Some("sesame".into());
    let line = |id| request_line(cluster.state(), id);
    assert_eq!(line("stranger")["error"]["code"], "invalid_api_key");

    let response = cluster.post_as("answered", CHAT, &chat);
    let seed: u64 = response.header("x-baton-seed").unwrap().parse().unwrap();
    let reply: Value = response.into_json().unwrap();
    let answered = line("answered");
    for (name, wanted) in [
        ("version", json!(1)),
        ("status", json!(200)),
        ("key", json!("default")),
        ("seed", json!(seed)),
        ("finish_reason", reply["choices"][0]["finish_reason"].clone()),
        ("prompt_tokens", reply["usage"]["prompt_tokens"].clone()),
        ("completion_tokens", reply["usage"]["completion_tokens"].clone()),
        ("system_fingerprint", reply["system_fingerprint"].clone()),
    ] {
        assert!(answered[name] == wanted && !wanted.is_null(), "{name}: {answered}");
    }
    assert!(answered["reasoning_effort"].is_string() && answered["first_token_ms"].is_number());

    let mut wrong = chat.clone();
    wrong["messages"][0]["role"] = "xylophone".into();
    assert_eq!(cluster.post_as("refused", CHAT, &wrong).status(), 400);
    let refused = line("refused");
    assert_eq!([&refused["finish_reason"], &refused["error"]["field"]], ["error", "messages"]);

    let mut events = cluster.stream(COMPLETIONS, &EndlessReply::request(&prompt(0, 30)));
    let id = events.next().unwrap()["id"].take();
    drop(events);
    assert_eq!(line(id.as_str().unwrap())["finish_reason"], "cancelled");

    let lines = json_lines(&cluster.state().join("requests"));
    assert_eq!(lines.len(), 4, "probes have no line");
    assert!(!json!(lines).to_string().contains("xylophone"));
    assert!(!cluster.supervisor.log().contains("xylophone"));
    assert!(!cluster.state().join("captures").exists());
}

#[test]
fn a_client_that_leaves_before_it_has_a_status_is_logged_as_499() {
    let cluster = Cluster::up(&fixture(TINY_V4), &format!("--prefill 0 {FAILPOINTS}"));
    let paused = cluster.pause_after("decode-0", 0);
    let body = Output::request(&prompt(0, 9), 5, None).to_string();
    let head = format!(
        "POST {COMPLETIONS} HTTP/1.1\r\nx-request-id: gone\r\ncontent-length: {}",
        body.len()
    );
    let mut socket = std::net::TcpStream::connect(&cluster.url["http://".len()..]).unwrap();
    std::io::Write::write_all(&mut socket, format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
    paused.wait_until_paused();
    drop(socket);
    let line = request_line(cluster.state(), "gone");
    assert_eq!([&line["status"], &line["finish_reason"]], [&json!(499), &json!("cancelled")]);
}

#[test]
fn any_id_of_any_api_leads_to_the_story_and_a_leak_counts_once() {
    let cluster = Cluster::up(&fixture(AGENT), "--capture-hours 0.5");
    let messages = json!([{"role": "user", "content": "list the files"}]);
    let tool = bash_tool();
    let chat = json!({"messages": messages, "temperature": 0, "tools": [{"function": tool}]});
    let tools = json!([{"name": "bash", "input_schema": tool["parameters"]}]);
    let anthropic =
        json!({"messages": messages, "temperature": 0, "system": "Be brief.", "tools": tools});
    let tools = json!([{"type": "function", "name": "bash", "parameters": tool["parameters"]}]);
    let responses = json!({"input": messages, "temperature": 0, "tools": tools});
    for (id, path, body, call_id) in [
        ("one", CHAT, chat, "/choices/0/message/tool_calls/0/id"),
        ("two", "/v1/messages", anthropic, "/content/1/id"),
        ("three", "/v1/responses", responses, "/output/1/call_id"),
    ] {
        let reply: Value = cluster.post_as(id, path, &body).into_json().unwrap();
        let line = request_line(cluster.state(), id);
        assert_eq!(reply["system_fingerprint"], line["system_fingerprint"]);
        assert_eq!(cluster.post("/tokenize", &body)["count"], line["prompt_tokens"], "{path}");
        for seen in [&json!(id), &reply["id"], reply.pointer(call_id).expect(path)] {
            for command in ["request", "audit"] {
                let (code, story) = show(&cluster, command, seen.as_str().unwrap());
                assert!(
                    code == 0 && story.contains(&format!("of request {id} verified")),
                    "{story}"
                );
            }
        }
    }
    assert_eq!(show(&cluster, "request", "four").0, 1);

    cluster.post_as("leaky", CHAT, &json!({"messages": messages, "temperature": 0}));
    assert_eq!(request_line(cluster.state(), "leaky")["looks_wrong"], json!(["leaked_markup"]));
    assert_eq!(cluster.metric("baton_markup_leaks_total", ""), 1.);

    let captures = cluster.state().join("captures");
    let files = captures.read_dir().unwrap().map(|file| file.unwrap().path());
    let modes = files.chain([captures]).map(|path| path.metadata().unwrap().permissions().mode());
    assert_eq!(Vec::from_iter(modes.map(|mode| mode & 0o777)), [0o600, 0o700]);
}

#[test]
fn a_line_says_how_much_was_cached_and_why_no_more() {
    let cluster = Cluster::up(&fixture(TINY_V4), "--local-prefill-below 140");
    let story = |id, tokens: &[u32]| {
        cluster.post_as(id, COMPLETIONS, &Output::request(tokens, 2, None));
        let line = request_line(cluster.state(), id);
        let cache = line["choices"][0]["workers"][0]["cache"].clone();
        assert_eq!(cache["device_tokens"], line["cached_tokens"]);
        (cache["device_tokens"].as_u64().unwrap(), cache["miss"].clone())
    };
    let first = prompt(0, 900);
    assert_eq!(story("new", &first), (0, json!("unseen")));
    assert_eq!(story("again", &first), (896, Value::Null));
    let (code, told) = show(&cluster, "audit", "cmpl-again");
    assert!(code == 0 && told.contains("needed no room: decode had 896 of its 900"), "{told}");

    assert_eq!(
        story("fork", &[&first[..400], &prompt(1, 300)].concat()),
        (0, json!("no_snapshot"))
    );
    let (_, told) = show(&cluster, "request", "fork");
    assert!(told.contains("pages matched up to token 384, but no snapshot"), "{told}");
    assert!(told.contains("prefill had 0 tokens cached"), "{told}");

    cluster.post("/flush_cache", &json!({}));
    assert_eq!(story("flushed", &first), (0, json!("flushed")));
}

#[test]
fn captures_are_removed_when_their_time_is_up_even_on_an_idle_cluster() {
    let cluster = Cluster::up(&fixture(TINY_V4), "--prefill 0 --capture-hours 0.0002");
    cluster.post_as("old", COMPLETIONS, &Output::request(&prompt(0, 9), 2, None));
    assert!(request_line(cluster.state(), "old")["choices"][0]["capture"].is_string());
    let captures = cluster.state().join("captures");
    eventually("the capture went", || captures.read_dir().unwrap().count() == 0);
}
