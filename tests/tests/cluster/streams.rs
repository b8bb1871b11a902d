//! Replies as the clients' own code reads them.

use std::io::{BufRead, BufReader};

use baton_tests::*;
use serde_json::{Value, json};

fn events(client: &Client, path: &str, mut request: Value) -> impl Iterator<Item = Value> + use<> {
    request["stream"] = true.into();
    let lines =
        BufReader::new(client.send(path, Some(request.to_string().as_bytes())).into_reader())
            .lines();
    lines.filter_map(|line| Some(line.unwrap().strip_prefix("data: ")?.parse().unwrap()))
}

fn question(words: usize) -> Value {
    json!([{"role": "user", "content": "word ".repeat(words)}])
}

#[test]
fn a_silent_stream_has_events_that_its_clients_count() {
    let server = Scripted::start(&fixture(AGENT), "");
    server.say(Line { delay: PATIENCE, ..Line::default() });
    let cases =
        [(MESSAGES, "messages", 1, "ping"), (RESPONSES, "input", 2, "response.in_progress")];
    at_once(cases, |(path, field, opening, wanted)| {
        assert_eq!(
            events(&server, path, json!({field: question(1)})).nth(opening).unwrap()["type"],
            wanted
        );
    });
}

#[test]
fn a_message_has_its_signature_its_usage_and_the_numbers_of_an_overflow() {
    let server = Scripted::start(&fixture(AGENT), "");
    server.say(Line { cached_tokens: 128, ..Line::from("Hm.</think>Yes.") });
    // A first token that comes after the headers cannot be in the opening event.
    let mut all = Vec::new();
    eventually("the opening event had the cache hit", || {
        all = events(&server, MESSAGES, json!({"messages": question(200)})).collect();
        all[0]["message"]["usage"]["cache_read_input_tokens"] == 128
    });
    assert_eq!(
        all[0]["message"]["usage"]["input_tokens"],
        all[all.len() - 2]["usage"]["input_tokens"]
    );
    let stop = all.iter().position(|event| event["type"] == "content_block_stop").unwrap();
    assert_eq!(all[stop - 1]["delta"]["type"], "signature_delta");

    let warming = server.send(
        MESSAGES,
        Some(json!({"messages": question(1), "max_tokens": 0}).to_string().as_bytes()),
    );
    assert_eq!(warming.header("request-id"), warming.header("x-request-id"));
    let message: Value = warming.into_json().unwrap();
    assert_eq!([&message["content"], &message["stop_reason"]], [&json!([]), &json!("max_tokens")]);

    let refusal = server.try_post(MESSAGES, &json!({"messages": question(2_000_000)})).1;
    let numbers =
        refusal["error"]["message"].as_str().unwrap().strip_prefix("prompt is too long: ").unwrap();
    let (estimate, rest) = numbers.split_once(" tokens > ").unwrap();
    assert!(
        estimate.parse::<u32>().unwrap() > 1_900_000 && rest.starts_with("262144 maximum"),
        "{refusal}"
    );
}

#[test]
fn a_response_carries_its_reasoning_and_its_logprobs() {
    let server = Scripted::start(&fixture(AGENT), "");
    server.say("Hm.</think>Yes, it\nis.");
    let response =
        server.post(RESPONSES, &json!({"input": "hi", "store": false, "top_logprobs": 2}));
    assert_eq!(response["output"][0]["encrypted_content"], "baton:Hm.");
    assert_eq!(response["usage"]["input_tokens_details"]["cache_write_tokens"], 0);
    let logprobs = response["output"][1]["content"][0]["logprobs"].as_array().unwrap();
    assert_eq!(
        String::from_iter(logprobs.iter().map(|entry| entry["token"].as_str().unwrap())),
        "Yes, it\nis."
    );
    assert_eq!(logprobs[0]["top_logprobs"].as_array().unwrap().len(), 2);
}
