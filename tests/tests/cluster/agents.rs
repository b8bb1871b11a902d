//! Reasoning and tool calls from a V4 that really writes them.

use std::{fs, io::Read};

use baton_tests::*;
use serde_json::{Value, json};

pub fn cases() -> Vec<Value> {
    let golden: Value =
        fs::read_to_string(fixture("dsv4-tiny-agent/golden.json")).unwrap().parse().unwrap();
    let ready = |mut case: Value| {
        case["request"]["chat_template_kwargs"] = json!({"thinking": case["thinking"]});
        case["request"]["temperature"] = 0.into();
        case
    };
    golden["cases"].as_array().unwrap().iter().cloned().map(ready).collect()
}

pub fn request(name: &str, changes: Value) -> Value {
    let mut request =
        cases().into_iter().find(|case| case["name"] == name).unwrap()["request"].take();
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request
}

/// Messages or deltas joined, in the shape of a case's `expect`. Arguments that are not JSON stay
/// text.
fn gather(choices: impl IntoIterator<Item = Value>) -> Value {
    let mut texts = [String::new(), String::new()];
    let mut calls = Vec::<(Value, String)>::new();
    let mut finish = Value::Null;
    for choice in choices {
        let message = choice.get("delta").unwrap_or(&choice["message"]);
        for (text, name) in texts.iter_mut().zip(["reasoning_content", "content"]) {
            text.push_str(message[name].as_str().unwrap_or_default());
        }
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            calls.extend(
                call["id"].is_string().then(|| (call["function"]["name"].clone(), String::new())),
            );
            assert!(call["index"].is_null() || call["index"] == calls.len() - 1);
            calls.last_mut().unwrap().1 += call["function"]["arguments"].as_str().unwrap();
        }
        finish = choice["finish_reason"].clone();
    }
    let calls = calls.into_iter().map(
        |(name, json)| json!({"name": name, "arguments": json.parse().unwrap_or(json!(json))}),
    );
    json!({"reasoning_content": texts[0], "content": texts[1], "tool_calls": calls.collect::<Value>(), "finish_reason": finish})
}

/// Requires that the reply is the same whole and streamed.
pub fn ask(client: &Client, request: &Value) -> Value {
    let whole = gather([client.post(CHAT, request)["choices"][0].take()]);
    assert_eq!(
        gather(client.stream(CHAT, request).map(|mut event| event["choices"][0].take())),
        whole
    );
    whole
}

#[test]
fn every_golden_case_is_right_whole_and_streamed_and_more_than_80_at_once() {
    let cluster = Cluster::up(&fixture(AGENT), "");
    let cases = cases();
    for case in &cases {
        assert_eq!(
            cluster.post("/tokenize", &case["request"])["tokens"],
            case["prompt_ids"],
            "{}",
            case["name"]
        );
    }
    at_once(cases.iter().cycle().take(88), |case| {
        assert_eq!(ask(&cluster, &case["request"]), case["expect"])
    });
    assert_eq!(cluster.metric("baton_markup_leaks_total", ""), 0.);
    assert_eq!(cluster.metric("baton_parser_recoveries_total", ""), 16.);
    assert_eq!(cluster.metric("baton_parser_recoveries_total", "missing_wrapper"), 16.);

    let leaked = ask(&cluster, &request("one-call-chat", json!({"tools": null})));
    assert!(leaked["content"].as_str().unwrap().contains("ls -la"));
    assert!(cluster.metric("baton_markup_leaks_total", "") > 0.);
}

#[test]
fn limits_stops_and_choices_end_a_reply_where_they_should() {
    let cluster = Cluster::up(&fixture(AGENT), "");
    let length = cluster.post(CHAT, &request("escaped-string-chat", json!({})))["usage"]["completion_tokens"].take();
    at_once(3..length.as_u64().unwrap(), |tokens| {
        let reply = ask(&cluster, &request("escaped-string-chat", json!({"max_tokens": tokens})));
        assert!(
            reply["finish_reason"] == "length" && !reply.to_string().contains("DSML"),
            "{reply}"
        );
    });

    let reply =
        ask(&cluster, &request("stop-string-thinking", json!({"stop": ["brief", "\nUser:"]})));
    assert_eq!([&reply["reasoning_content"], &reply["content"]], ["Make it brief.", "ok"]);
    let reply =
        ask(&cluster, &request("parallel-calls-chat", json!({"parallel_tool_calls": false})));
    assert_eq!(reply["tool_calls"], json!([{"name": "read_file", "arguments": {"path": "a.txt"}}]));
    assert_eq!(reply["finish_reason"], "tool_calls");
    let reply = ask(&cluster, &request("content-then-call-chat", json!({"tool_choice": "none"})));
    assert_eq!(
        reply,
        json!({"reasoning_content": "", "content": "Let me look.", "tool_calls": [], "finish_reason": "stop"})
    );
    let reply = cluster.post(CHAT, &request("one-call-thinking", json!({"n": 2})));
    assert_eq!(gather([reply["choices"][0].clone()]), gather([reply["choices"][1].clone()]));
}

#[test]
fn each_api_makes_the_same_prompt_and_each_turn_extends_the_last() {
    let cluster = Cluster::up(&fixture(AGENT), "");
    let function = request("one-call-thinking", json!({}))["tools"][0]["function"].take();
    let call =
        json!({"id": "a", "function": {"name": "bash", "arguments": r#"{"command": "ls -la"}"#}});
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "list the files"},
        {"role": "assistant", "reasoning_content": "I should run ls.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "a.txt"},
        {"role": "system", "content": "Mind the time."},
    ]);
    let chat = |turns: usize| {
        let tools = json!([{"type": "function", "function": function}]);
        let messages = &messages.as_array().unwrap()[..turns];
        cluster.post(CHAT, &json!({"messages": messages, "tools": tools, "return_token_ids": true, "temperature": 0, "max_tokens": 99}))
    };
    let ids = |list: &Value| list.as_array().unwrap().clone();
    let first = chat(2);
    let second = ids(&chat(5)["prompt_token_ids"]);
    assert!(second.starts_with(
        &[ids(&first["prompt_token_ids"]), ids(&first["choices"][0]["token_ids"])].concat()
    ));

    let anthropic = json!({
        "system": [{"type": "text", "text": "x-anthropic-billing-header: 1234"}, {"type": "text", "text": "Be brief."}],
        "tools": [
            {"name": "bash", "description": function["description"], "input_schema": function["parameters"]},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "messages": [
            messages[1],
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "I should run ls.", "signature": "s"},
                {"type": "tool_use", "id": "a", "name": "bash", "input": {"command": "ls -la"}},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "a.txt"}]},
            messages[4],
        ],
    });
    assert_eq!(cluster.post("/v1/messages/count_tokens", &anthropic)["input_tokens"], second.len());

    let mut tool = function.clone();
    tool["type"] = "function".into();
    let responses = json!({
        "instructions": "Be brief.",
        "tools": [tool, {"type": "web_search"}],
        "max_output_tokens": 1,
        "input": [
            messages[1],
            {"type": "reasoning", "summary": [], "encrypted_content": "baton:I should run ls."},
            {"type": "function_call", "call_id": "a", "name": "bash", "arguments": call["function"]["arguments"]},
            {"type": "function_call_output", "call_id": "a", "output": "a.txt"},
            {"role": "developer", "content": [{"type": "input_text", "text": "Mind the time."}]},
        ],
    });
    let reply = cluster.post("/v1/responses", &responses);
    assert_eq!(
        (&reply["usage"]["input_tokens"], &reply["status"]),
        (&second.len().into(), &"incomplete".into())
    );
}

#[test]
fn custom_and_namespaced_tools_come_back_as_the_client_knows_them() {
    let cluster = Cluster::up(&fixture(AGENT), "");
    let schema = json!({"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]});
    let inner = json!({"type": "function", "name": "go", "parameters": schema});
    let tools = json!([{"type": "namespace", "name": "mcp__x", "tools": [inner]}, {"type": "custom", "name": "patch"}]);
    let call = |choice: Value| {
        let request = json!({"input": "list the files", "tools": tools, "tool_choice": choice, "temperature": 0, "max_output_tokens": 200});
        cluster.post("/v1/responses", &request)["output"][1].take()
    };
    let item = call(json!({"type": "function", "name": "go", "namespace": "mcp__x"}));
    assert_eq!(
        [&item["type"], &item["namespace"], &item["name"], &item["arguments"]],
        ["function_call", "mcp__x", "go", r#"{"n": 1}"#]
    );
    let item = call(json!({"type": "custom", "name": "patch"}));
    assert!(
        item["type"] == "custom_tool_call" && item["name"] == "patch" && item["input"].is_string(),
        "{item}"
    );
}

#[test]
fn requests_that_cannot_be_served_are_refused_in_their_own_apis_words() {
    let cluster = Cluster::up(&fixture(AGENT), "--max-context 2048");
    let deep = (0..70).fold(json!({}), |inner, _| json!({"items": inner}));
    let with = |parameters: Value| json!([{"type": "function", "function": {"name": "f", "strict": true, "parameters": parameters}}]);
    for (field, value, words) in [
        ("tools", json!(vec![json!({}); 1025]), "at most 1024"),
        ("tools", with(deep), "64 levels"),
        ("tools", with(json!({"description": "a".repeat(300_000)})), "262144 bytes"),
        (
            "tools",
            with(json!({"properties": {"a": {"type": "string", "pattern": "(/\n"}}})),
            "cannot be enforced",
        ),
        ("tools", json!([{"type": "function", "function": {"name": "a\">"}}]), "without spaces"),
        ("tool_choice", json!({"type": "function", "function": {"name": "rm"}}), "not among"),
        ("reasoning_effort", json!("some"), "xhigh"),
        (
            "response_format",
            json!({"type": "json_schema", "json_schema": {"schema": {"type": "tree"}}}),
            "cannot be enforced",
        ),
    ] {
        let mut request = request("one-call-chat", json!({"tools": null}));
        request[field] = value;
        let (status, reply) = cluster.try_post(CHAT, &request);
        let message = reply["error"]["message"].as_str().unwrap_or_else(|| panic!("{reply}"));
        assert!(
            status == 400 && message.starts_with(&format!("`{field}")) && message.contains(words),
            "{message}"
        );
    }

    let long = json!([{"role": "user", "content": "word ".repeat(3000)}]);
    let (status, reply) = cluster.try_post("/v1/messages", &json!({"messages": long}));
    assert!(
        status == 400
            && reply["type"] == "error"
            && reply.to_string().contains("prompt is too long"),
        "{reply}"
    );
    let image = json!([{"role": "user", "content": [{"type": "image", "source": {}}]}]);
    assert!(
        cluster
            .try_post("/v1/messages", &json!({"messages": image}))
            .1
            .to_string()
            .contains("no images")
    );
    let error = cluster.try_post("/v1/responses", &json!({"input": long})).1["error"].take();
    assert_eq!([&error["param"], &error["code"]], ["input", "context_length_exceeded"]);
    assert_eq!(
        cluster.try_post("/v1/responses", &json!({"input": "hi", "previous_response_id": "r"})).0,
        400
    );
}

#[test]
fn an_error_names_the_field_as_the_request_spelt_it() {
    let cluster = Cluster::up(&fixture(AGENT), "--prefill 0");
    let unenforceable = json!({"type": "json_schema", "schema": {"type": "tree"}});
    let hosted = json!({"type": "web_search"});
    let nameless = json!({"type": "function", "input_schema": {}});
    let namespace = json!({"type": "namespace", "name": "a b", "tools": [hosted, nameless]});
    let of_messages = [
        (json!({"max_tokens": -1}), "max_tokens"),
        (json!({"stop_sequences": [1]}), "stop_sequences"),
        (json!({"output_config": {"effort": "some"}}), "output_config.effort"),
        (json!({"output_config": {"format": unenforceable}}), "output_config.format"),
        (json!({"output_format": {"type": "yaml"}}), "output_format"),
        (json!({"tools": [hosted, nameless]}), "tools[1]"),
        (json!({"tool_choice": {"type": "any"}}), "tool_choice"),
    ];
    let of_responses = [
        (json!({"input": []}), "input"),
        (json!({"max_output_tokens": "many"}), "max_output_tokens"),
        (json!({"reasoning": {"effort": "some"}}), "reasoning.effort"),
        (json!({"text": {"format": unenforceable}}), "text.format"),
        (json!({"tools": [hosted, namespace]}), "tools[1].tools[1]"),
    ];
    for (path, history, cases) in [
        ("/v1/messages", "messages", &of_messages[..]),
        ("/v1/responses", "input", &of_responses[..]),
    ] {
        for (changes, field) in cases {
            let mut request = json!({history: [{"role": "user", "content": "hi"}]});
            request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            let (status, reply) = cluster.try_post(path, &request);
            let message = reply["error"]["message"].as_str().unwrap_or_default();
            assert!(status == 400 && message.starts_with(&format!("`{field}` ")), "{reply}");
        }
    }
}

#[test]
fn keep_alives_flow_while_a_stream_has_no_token() {
    let cluster =
        Cluster::up(&fixture(AGENT), &format!("--prefill 0 --chunk-tokens 1 {FAILPOINTS}"));
    let _paused = cluster.pause_after("decode-0", 0);
    let waiting = request("plain-answer-chat", json!({"stream": true})).to_string();
    let mut first = [0];
    cluster.send(CHAT, Some(waiting.as_bytes())).into_reader().read_exact(&mut first).unwrap();
    assert_eq!(&first, b":");
}
