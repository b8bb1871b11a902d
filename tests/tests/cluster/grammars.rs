//! Replies that are held to a format. Random weights would never keep to one by themselves.

use baton_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::agents::{ask, cases, request};

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "mode": {"enum": ["fast", "sl/o\"w"]},
            "code": {"type": "string", "pattern": "^[a-c]{2}/\\d$"},
            "note": {"type": "string", "minLength": 1, "maxLength": 3},
            "level": {"$ref": "#/$defs/level"},
            "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
            "maybe": {"anyOf": [{"const": "007"}, {"type": "null"}]},
        },
        "required": ["mode", "code", "note", "level", "flags", "maybe"],
        "additionalProperties": false,
        "$defs": {"level": {"type": "integer", "minimum": 1, "maximum": 9}},
    })
}

#[track_caller]
fn check(value: &Value) {
    let code = value["code"].as_str().unwrap_or_else(|| panic!("{value}")).as_bytes();
    let fits = (value["mode"] == "fast" || value["mode"] == "sl/o\"w")
        && matches!(code, [b'a'..=b'c', b'a'..=b'c', b'/', b'0'..=b'9'])
        && (1..=3).contains(&value["note"].as_str().unwrap().chars().count())
        && (1..=9).contains(&value["level"].as_u64().unwrap())
        && value["flags"].as_array().unwrap().iter().filter(|flag| flag.is_boolean()).count() == 2
        && (value["maybe"] == "007" || value["maybe"].is_null());
    assert!(fits && value.as_object().unwrap().len() == 6, "{value}");
}

#[test]
fn random_models_keep_to_a_schema_and_to_a_named_tool() {
    for model in [TINY_V4, "glm5-tiny-bf16"] {
        let cluster = Cluster::up(&fixture(model), "");
        at_once(0..6, |seed| {
            let mut request = json!({"messages": [{"role": "user", "content": "go"}], "seed": seed, "reasoning_effort": "none", "max_tokens": 900});
            request["response_format"] =
                json!({"type": "json_schema", "json_schema": {"schema": schema()}});
            let reply = ask(&cluster, &request);
            assert_eq!(reply["finish_reason"], "stop");
            check(&reply["content"].as_str().unwrap().parse().unwrap());

            let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": schema()}});
            (request["response_format"], request["tools"]) =
                (Value::Null, json!([tool("set"), tool("set_all")]));
            request["tool_choice"] = json!({"type": "function", "function": {"name": "set"}});
            let reply = ask(&cluster, &request);
            assert_eq!(
                [&reply["finish_reason"], &reply["tool_calls"][0]["name"]],
                ["tool_calls", "set"],
                "{reply}"
            );
            check(&reply["tool_calls"][0]["arguments"]);

            (request["tool_choice"], request["parallel_tool_calls"]) =
                ("required".into(), false.into());
            check(&ask(&cluster, &request)["tool_calls"][0]["arguments"]);
        });
    }
}

#[test]
fn a_grammar_starts_after_the_reasoning_and_leaves_a_sound_reply_as_it_is() {
    let cluster = Cluster::up(&fixture(AGENT), "");
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"enum": [[1]]}}});
    let reply = ask(
        &cluster,
        &request("plain-answer-no-tools-thinking", json!({"response_format": format})),
    );
    assert_eq!([&reply["reasoning_content"], &reply["content"]], ["A greeting is enough.", "[1]"]);

    at_once(cases().into_iter().filter(|case| case["request"]["tools"].is_array()), |mut case| {
        let calls_at_once = case["expect"]["content"] == "";
        for tool in case["request"]["tools"].as_array_mut().unwrap() {
            tool["function"]["strict"] = true.into();
        }
        assert_eq!(ask(&cluster, &case["request"]), case["expect"]);
        if calls_at_once {
            case["request"]["tool_choice"] = "required".into();
            assert_eq!(ask(&cluster, &case["request"]), case["expect"]);
        }
    });

    let mut strict =
        request("one-call-thinking", json!({"max_tokens": 300, "parallel_tool_calls": false}));
    strict["tools"][0]["function"]["strict"] = true.into();
    strict["tools"][0]["function"]["parameters"]["properties"]["command"] =
        json!({"enum": ["dir"]});
    assert_eq!(
        ask(&cluster, &strict)["tool_calls"],
        json!([{"name": "bash", "arguments": {"command": "dir"}}])
    );
}

#[test]
fn a_schema_that_makes_the_compiler_recurse_is_served_or_refused_and_kills_no_worker() {
    let cluster = Cluster::up(&fixture(AGENT), "");
    let chain = |links: usize, depth: usize| {
        let target = |at: usize| json!({"$ref": format!("#/$defs/{}", at + 1)});
        let link = |at| (0..depth).fold(target(at), |inner, _| json!({"items": inner}));
        let links =
            (0..links).map(|at| (at.to_string(), link(at))).chain([(links.to_string(), json!({}))]);
        json!({"$ref": "#/$defs/0", "$defs": links.collect::<Value>()})
    };
    let wide = |count| json!({"properties": (0..count).map(|at| (format!("p{at}"), json!({}))).collect::<Value>()});
    let nested = |depth| json!({"type": "string", "pattern": format!("{}a{}", "(".repeat(depth), ")".repeat(depth))});
    for (schema, is_past_a_limit) in [
        (chain(999, 0), false),
        (chain(999, 22), false),
        (chain(1000, 0), true),
        (wide(1000), false),
        (wide(1001), true),
        (nested(499), false),
        (nested(500), true),
    ] {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        let (status, reply) =
            cluster.try_post("/v1/completions", &json!({"prompt": [5], "response_format": format}));
        assert!([200, 400].contains(&status), "{reply}");
        assert_eq!(reply.to_string().contains("may have at most"), is_past_a_limit, "{reply}");
    }
    assert_eq!(cluster.metric("baton_failovers_total", ""), 0.);
}

#[test]
fn a_grammar_survives_failover() {
    let cluster = Cluster::up(&fixture(TINY_V4), FAILPOINTS);
    let schema =
        json!({"type": "array", "items": {"type": "boolean"}, "minItems": 400, "maxItems": 400});
    let mut request = Output::request(&prompt(0, 20), 5000, Some(1));
    request["response_format"] = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let wanted = cluster.complete(&request);
    let decode = cluster.pid_of("decode-0");
    let paused = cluster.pause_after("decode-0", 50);
    let mut events = cluster.stream("/v1/completions", &request);
    let begun = events.by_ref().take(10).fold(Output::default(), |sum, event| sum.with(&event));
    paused.wait_until_paused();
    signal(decode, Signal::KILL);
    drop(paused);
    assert_eq!(events.fold(begun, |sum, event| sum.with(&event)), wanted);
    assert!(cluster.metric("baton_failovers_total", "") > 0.);
    let text = cluster.post("/v1/completions", &request)["choices"][0]["text"].take();
    assert_eq!(text.as_str().unwrap().parse::<Value>().unwrap().as_array().unwrap().len(), 400);
}
