//! Each bad request gets OpenAI's shape of error, with its field and its limit.

use baton_tests::*;
use serde_json::{Value, json};

#[test]
fn each_error_names_its_field_and_limit() {
    let cluster = Cluster::up(SMOLLM2, "--max-context 64");
    let refused = |path, body: &[u8], status, param: Value, words: &str| {
        let response = cluster.send(path, Some(body));
        let found = response.status();
        let error = response.into_json::<Value>().unwrap()["error"].take();
        assert_eq!((found, &error["param"]), (status, &param), "{error}");
        assert_eq!(error["type"], "invalid_request_error");
        let message = error["message"].as_str().unwrap();
        assert!(message.contains(words) && message.len() < 600, "{error}");
    };

    let chat = "/v1/chat/completions";
    for body in [&b"{\"messages\": ["[..], b"", b"[]", b"\xFF", "[".repeat(100_000).as_bytes()] {
        refused(chat, body, 400, Value::Null, "JSON");
    }
    refused(chat, &vec![b' '; 33 << 20], 413, Value::Null, "33554432");
    refused("/v1/nothing", b"{}", 404, Value::Null, "route");
    refused("/health", b"{}", 405, Value::Null, "method");

    let saying = |content: Value| json!([{"role": "user", "content": content}]);
    for (field, value, param, words) in [
        ("model", json!("gpt-4"), "model", SMOLLM2),
        ("messages", json!([]), "messages", "at least 1"),
        ("messages", json!("hi".repeat(1000)), "messages", "expected a sequence"),
        ("messages", json!([{"role": "wizard", "content": ""}]), "messages[0].role", "`assistant`"),
        ("messages", saying(json!(7)), "messages[0].content", "a string"),
        ("messages", saying(json!([{"type": "image_url"}])), "messages[0].content[0]", "only text"),
        ("messages", saying(json!("word ".repeat(80))), "messages", "64 tokens"),
        ("messages", saying(json!("word ".repeat(800_000))), "messages", "at least"),
        ("temperature", json!("hot"), "temperature", "expected f64"),
        ("temperature", json!(-1), "temperature", "from 0 to 2"),
        ("top_p", json!(1.5), "top_p", "from 0 to 1"),
        ("max_tokens", json!(0), "max_tokens", "at least 1"),
        ("n", json!(1000), "n", "from 1 to 128"),
        ("seed", json!(0.5), "seed", "integer"),
        ("stop", json!([1]), "stop", "strings"),
        ("stream", json!("yes"), "stream", "boolean"),
        ("top_logprobs", json!(21), "top_logprobs", "from 0 to 20"),
        ("logit_bias", json!({"49152": 1}), "logit_bias", "0 to 49151"),
        ("tools", json!([{"function": {"name": "f"}}]), "tools", "no place for tools"),
        ("min_tokens", json!(5), "min_tokens", "not supported"),
    ] {
        let mut body = json!({"messages": saying(json!("hi"))});
        body[field] = value;
        let status = if field == "model" { 404 } else { 400 };
        refused(chat, body.to_string().as_bytes(), status, param.into(), words);
    }
    for (prompt, words) in [
        (json!([1, 49152]), "0 to 49151"),
        (json!([-1]), "0 to 49151"),
        (json!([]), "at least 1"),
        (json!({}), "a string"),
        (json!(vec![5; 64]), "64 tokens"),
    ] {
        let body = json!({"prompt": prompt}).to_string();
        refused("/v1/completions", body.as_bytes(), 400, "prompt".into(), words);
    }

    // What is merely odd is served: an unknown field, and more tokens than the context holds.
    let mut request = Output::request(&prompt(0, 61), 1 << 40, None);
    request["colour"] = "blue".into();
    assert_eq!(cluster.complete(&request).tokens.len(), 3);
}
