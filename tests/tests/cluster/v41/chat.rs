//! V4.1's prompts and calls.

use baton_tests::*;
use serde_json::{Value, json};

use crate::prompts::prompt_of;

fn question() -> Value {
    json!([{"role": "user", "content": "go"}])
}

#[test]
fn prompts_are_those_of_the_1017_template() {
    let server = Scripted::start(&fixture(V41), "");
    let cases = include_str!("../../../fixtures/dsv41-encoding-cases.jsonl").lines();
    let checked = cases.map(|line| {
        let mut case: Value = line.parse().unwrap();
        case["request"]["chat_template_kwargs"] = json!({"thinking": case["options"]["thinking"]});
        assert_eq!(prompt_of(&server, &case["request"]), case["prompt"], "{}", case["name"]);
    });
    assert_eq!(checked.count(), 16);
}

#[test]
fn efforts_are_numbers_in_every_api_and_keep_to_the_floor() {
    let server = Scripted::start(&fixture(V41), "--min-reasoning-effort low");
    for (effort, wanted) in
        [(json!(1), 50), (json!(93), 93), (json!("xhigh"), 75), (json!("max"), 100)]
    {
        let anthropic = json!({"effort": effort});
        for (path, request) in [
            (CHAT, json!({"messages": question(), "reasoning_effort": effort})),
            ("/v1/responses", json!({"input": "go", "reasoning": {"effort": effort}})),
            (
                "/v1/messages",
                json!({"messages": question(), "max_tokens": 9, "output_config": anthropic}),
            ),
        ] {
            let prompt = server.prompt_of(path, &request);
            assert!(prompt.contains(&format!("Reasoning Effort: {wanted} (")), "{path}: {prompt}");
        }
    }
    for request in [
        json!({"messages": question(), "reasoning_effort": 0}),
        json!({"messages": question(), "reasoning_effort": 101}),
        json!({"messages": question(), "reasoning_effort": 7.5}),
        json!({"messages": [{"role": "user", "content": "a <｜deepseek_image｜>"}]}),
    ] {
        assert_eq!(server.try_post(CHAT, &request).0, 400, "{request}");
    }
}

#[test]
fn a_call_comes_back_in_its_namespace_and_is_repaired_as_v4s_are() {
    let server = Scripted::start(&fixture(V41), "");
    let function =
        json!({"name": "ls", "parameters": {"properties": {"all": {"type": "boolean"}}}});
    let tools = json!([{"function": function, "namespace": "files"}]);
    let call = "\n\n[ calls>\n[ invoke name=\"files::ls\">\n[ parameter name=\"all\" string=\"false\">true\
                [/ parameter>\n[/ invoke>\n[/ calls>";
    let call = call.replace("[/", "</｜DSML｜").replace('[', "<｜DSML｜");
    let mut repairs = Vec::new();
    for text in
        [call.clone(), call.replace("true", "True"), call.replace("｜ parameter>", "｜parameter>")]
    {
        server.say(format!("Hm.</think>Yes.{text}"));
        let mut reply = server.post(CHAT, &json!({"messages": question(), "tools": tools}));
        let message = reply["choices"][0]["message"].take();
        let [own] = &message["tool_calls"].as_array().unwrap()[..] else { panic!("{message}") };
        assert_eq!([&message["content"], &own["namespace"]], ["Yes.", "files"]);
        assert_eq!(own["function"], json!({"name": "ls", "arguments": "{\"all\": true}"}));
        repairs.push(server.try_metric("baton_parser_recoveries_total", "").unwrap_or(0.));

        let again = json!({"messages": [question()[0], message], "tools": tools});
        assert!(prompt_of(&server, &again).contains(&call));
    }
    assert_eq!(repairs, [0., 1., 2.]);
}

#[test]
fn random_weights_write_a_valid_call_under_its_grammar() {
    let cluster = Cluster::up(&fixture(V41), "--prefill 0");
    let schema = json!({"type": "object", "properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]});
    let mut reply = cluster.post(
        CHAT,
        &json!({
            "messages": question(), "reasoning_effort": "none", "return_token_ids": true,
            "tools": [{"function": {"name": "turn", "parameters": schema, "strict": true}}],
            "tool_choice": "required", "parallel_tool_calls": false, "seed": 1,
        }),
    );
    let choice = reply["choices"][0].take();
    let arguments = choice["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap();
    assert!(arguments.parse::<Value>().unwrap()["side"].is_string());
    let text =
        cluster.post("/detokenize", &json!({"tokens": choice["token_ids"]}))["prompt"].take();
    assert!(
        text.as_str().unwrap().contains("<｜DSML｜ invoke name=\"turn\">\n<｜DSML｜ parameter"),
        "{text}"
    );
}
