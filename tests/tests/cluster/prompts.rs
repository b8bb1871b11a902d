//! What each model is given, byte for byte.

use std::{fs, path::PathBuf};

use baton_tests::*;
use serde_json::{Value, json};

fn text(client: &Client, tokens: &Value) -> String {
    client.post("/detokenize", &json!({"tokens": tokens}))["prompt"].as_str().unwrap().into()
}

pub fn prompt_of(client: &Client, request: &Value) -> String {
    text(client, &client.post("/tokenize", request)["tokens"])
}

#[test]
fn v4s_prompts_are_those_of_deepseeks_encoder_in_both_revisions() {
    let later = Checkpoint::copy_of(AGENT).configure("dspark_block_size", 5.into());
    let original = Cluster::up(&fixture(AGENT), "--prefill 0");
    let later = Cluster::up(later.path(), "--prefill 0");
    let cases = include_str!("../../fixtures/dsv4-encoding-cases.jsonl").lines();
    let checked = cases.map(|line| {
        let mut case: Value = line.parse().unwrap();
        case["request"]["chat_template_kwargs"] = json!({"thinking": case["options"]["thinking"]});
        let cluster = if case["options"]["revision"] == "0731" { &later } else { &original };
        assert_eq!(prompt_of(cluster, &case["request"]), case["prompt"], "{}", case["name"]);
    });
    assert_eq!(checked.count(), 15);
}

/// The other two vectors use roles and fields that no API of Baton's has.
#[test]
#[ignore = "needs DSV4_VECTORS, a folder with the test vectors that DeepSeek publishes"]
fn v4s_prompts_are_deepseeks_published_vectors() {
    let folder = PathBuf::from(std::env::var("DSV4_VECTORS").unwrap());
    let cluster = Cluster::up(&fixture(AGENT), "");
    for number in [1, 2] {
        let read = |name: String| fs::read_to_string(folder.join(name)).unwrap();
        let input: Value = read(format!("test_input_{number}.json")).parse().unwrap();
        let request = if input.is_array() { json!({"messages": input}) } else { input };
        assert_eq!(prompt_of(&cluster, &request), read(format!("test_output_{number}.txt")));
    }
}

#[test]
fn thinking_is_off_only_when_it_is_switched_off_and_each_effort_has_its_level() {
    let on = Cluster::up(&fixture(AGENT), "--prefill 0 --v4-revision 0731");
    let off = Cluster::up(&fixture(AGENT), "--prefill 0 --thinking off --reasoning-effort max");
    let strong = Some("Reasoning Effort: Absolute");
    let strongest = Some("Reasoning Effort: Beyond");
    for (cluster, mut request, start) in [
        (&on, json!({}), strong),
        (&on, json!({"reasoning_effort": "minimal"}), Some("<｜User｜>")),
        (&on, json!({"reasoning_effort": "medium"}), strong),
        (&on, json!({"reasoning_effort": "xhigh"}), strongest),
        (&on, json!({"reasoning_effort": "none"}), None),
        (
            &on,
            json!({"reasoning_effort": "max", "chat_template_kwargs": {"enable_thinking": false}}),
            None,
        ),
        (&off, json!({}), None),
        (&off, json!({"reasoning_effort": "low"}), Some("<｜User｜>")),
        (&off, json!({"thinking": {"type": "enabled"}}), strong),
    ] {
        request["messages"] = json!([{"role": "user", "content": "hi"}]);
        let prompt = prompt_of(cluster, &request);
        assert!(
            prompt.ends_with(if start.is_some() { "<think>" } else { "</think>" }),
            "{request}"
        );
        assert!(
            prompt
                .starts_with(&format!("<｜begin▁of▁sentence｜>{}", start.unwrap_or("<｜User｜>"))),
            "{request}"
        );
    }
    let line = complaint(
        program("baton")
            .args(["up", "--port=0", "--chat-template=x", "--state-dir"])
            .arg(on.state())
            .args(["--model", &fixture(AGENT)]),
    );
    assert!(line.contains("defined by a program"), "{line}");
}

#[test]
fn markers_in_any_text_of_a_client_stay_text() {
    for (model, marker) in [
        (AGENT, "<｜User｜>"),
        (AGENT, "｜DSML｜"),
        (V41, "<｜System｜>"),
        (TINY_GLM, "<|user|>"),
        (TINY_GLM, "</arg_value>"),
    ] {
        let cluster = Cluster::up(&fixture(model), "--prefill 0");
        let id = cluster.post("/tokenize", &json!({"prompt": marker}))["tokens"][0].take();
        let tokens = |text: &str| {
            let call = json!({"function": {"name": "f", "arguments": json!({text: text, "b": [text]}).to_string()}});
            let request = json!({
                "tools": [{"type": "function", "function": {"name": "f", "description": text}}],
                "messages": [
                    {"role": "developer", "content": text},
                    {"role": "user", "content": [{"type": "text", "text": text}]},
                    {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
                    {"role": "tool", "content": text},
                ],
            });
            cluster.post("/tokenize", &request)["tokens"].take()
        };
        let count = |tokens: &Value| {
            tokens.as_array().unwrap().iter().filter(|&token| *token == id).count()
        };
        let typed = tokens(marker);
        let plain = tokens("§");
        assert_eq!(count(&typed), count(&plain), "{marker}");
        assert_eq!(text(&cluster, &typed), text(&cluster, &plain).replace('§', marker));
        assert_eq!(text(&cluster, &plain).matches('§').count(), 9);
    }
}

#[test]
fn glms_prompt_has_its_tools_reasoning_calls_and_results() {
    let cluster = Cluster::up(&fixture(TINY_GLM), "--prefill 0");
    let case = golden_cases(TINY_GLM).into_iter().find(|case| case.name == "chat").unwrap();
    let request = json!({"messages": case.messages, "reasoning_effort": "none"});
    assert_eq!(cluster.post("/tokenize", &request)["tokens"], json!(case.prompt_ids));

    let call = json!({"function": {"name": "f", "arguments": r#"{"path":"a","limit":[1e3]}"#}});
    let request = json!({
        "tools": [{"type": "function", "function": {"name": "f", "description": "a < b & it's café"}}],
        "messages": [
            {"role": "user", "content": "1"},
            {"role": "assistant", "content": " 2 ", "reasoning_content": "old"},
            {"role": "user", "content": "3"},
            {"role": "assistant", "content": null, "reasoning_content": "new", "tool_calls": [call]},
            {"role": "tool", "content": [{"type": "text", "text": "4"}]},
            {"role": "tool", "content": "5"},
        ],
    });
    let prompt = prompt_of(&cluster, &request);
    let tool =
        r#"{"type": "function", "function": {"name": "f", "description": "a < b & it's café"}}"#;
    assert!(prompt.contains(&format!("<tools>\n{tool}\n</tools>")), "{prompt}");
    let turns = "<|user|>1<|assistant|></think>2<|user|>3<|assistant|><think>new</think><tool_call>f\
        <arg_key>path</arg_key><arg_value>a</arg_value><arg_key>limit</arg_key><arg_value>[1000.0]</arg_value>\
        </tool_call><|observation|><tool_response>4</tool_response><tool_response>5</tool_response><|assistant|><think>";
    assert!(prompt.ends_with(turns), "{prompt}");
}
