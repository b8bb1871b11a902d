//! Replies that are held to a format. Random weights would never keep to one by themselves.

use baton_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    agents::{ask, cases, request},
    templates::{BARE_JSON, QWEN_CODER, TAGGED_JSON, with_files},
};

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
    for model in [TINY_V4, TINY_GLM] {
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

fn forced_call(client: &Client, seed: usize, parameters: &Value, is_strict: bool) -> Value {
    let tool = json!({"function": {"name": "f", "strict": is_strict, "parameters": parameters}});
    let request = json!({"messages": [{"role": "user", "content": "go"}], "tools": [tool], "tool_choice": "required",
        "parallel_tool_calls": false, "seed": seed, "reasoning_effort": "none", "max_tokens": 900});
    let mut reply = ask(client, &request);
    assert_eq!(reply["finish_reason"], "tool_calls", "{reply}");
    reply["tool_calls"][0]["arguments"].take()
}

#[test]
fn a_call_fits_one_branch_of_its_schema_in_any_order_and_any_format() {
    let branch = |op: &str, id: Value| json!({"properties": {"op": {"const": op}, "id": id}, "required": ["op", "id"]});
    let parameters = json!({
        "$ref": "#/definitions/all",
        "properties": {"on": {"type": "boolean"}},
        "definitions": {"all": {"allOf": [
            {"oneOf": [branch("get", json!({"enum": ["a"]})), branch("put", json!({"$ref": "#/properties/on"}))]},
            {"required": ["on"]},
        ]}},
    });
    let templates = [TAGGED_JSON, BARE_JSON, QWEN_CODER]
        .map(|template| with_files(TINY_GLM, &[("chat_template.jinja", template)]));
    for model in [&fixture(TINY_V4), &fixture(TINY_GLM)]
        .map(String::as_str)
        .into_iter()
        .chain(templates.iter().map(Checkpoint::path))
    {
        let cluster = Cluster::up(model, "--prefill 0");
        let calls = at_once(0..8, |seed| forced_call(&cluster, seed, &parameters, true));
        for call in &calls {
            let fits = call["op"] == "get" && call["id"] == "a"
                || call["op"] == "put" && call["id"].is_boolean();
            assert!(
                fits && call["on"].is_boolean() && call.as_object().unwrap().len() == 3,
                "{call}"
            );
        }
        let is_reordered = |call: &Value| call.as_object().unwrap().keys().ne(["on", "op", "id"]);
        assert!(calls.iter().any(is_reordered), "{calls:?}");
    }
}

#[test]
fn what_cannot_be_enforced_fails_only_a_strict_tool() {
    let cluster = Cluster::up(&fixture(TINY_V4), "--prefill 0");
    let with = |value: Value| json!({"properties": {"a": value}, "required": ["a"]});
    let look_ahead = json!({"type": "string", "pattern": "^(?!x)", "enum": ["y"]});
    assert_eq!(forced_call(&cluster, 0, &with(look_ahead.clone()), false), json!({"a": "y"}));
    let nested = with(json!({"type": "array", "minItems": 1, "maxItems": 1, "items": look_ahead}));
    assert_eq!(forced_call(&cluster, 0, &nested, false), json!({"a": ["y"]}));
    assert_eq!(cluster.metric("baton_loosened_grammars_total", ""), 0.);
    let malformed = with(json!({"type": "boolean", "allOf": 7}));
    assert!(forced_call(&cluster, 0, &malformed, false)["a"].is_boolean());
    assert_eq!(cluster.metric("baton_loosened_grammars_total", ""), 2.);

    for (schema, words) in [(look_ahead, "look-around"), (json!({"$ref": "#"}), "refers to itself")]
    {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        let (status, reply) =
            cluster.try_post("/v1/completions", &json!({"prompt": [5], "response_format": format}));
        assert!(status == 400 && reply.to_string().contains(words), "{reply}");
    }
}

#[test]
fn a_grammar_that_is_slow_to_compile_holds_up_no_other_and_ends_with_its_client() {
    let cluster = Cluster::up(&fixture(TINY_V4), "--prefill 0");
    let request = |schema: Value| json!({"prompt": [5], "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    // Each pair of the patterns is compared, for each of the references.
    let slow = |first: u32| {
        let patterns = Value::from_iter((first..64).map(|at| (format!("^p{at}$"), json!({}))));
        let references = vec![json!({"$ref": "#/$defs/all"}); 990];
        request(json!({"$defs": {"all": {"patternProperties": patterns}}, "allOf": references}))
    };
    let tasks = format!("/proc/{}/task", cluster.pid_of("decode-0"));
    let trials = || {
        let children = std::fs::read_dir(&tasks)
            .unwrap()
            .flatten()
            .flat_map(|task| std::fs::read_to_string(task.path().join("children")));
        children.map(|list| list.split_whitespace().count()).sum::<usize>()
    };
    let sockets = [1, 2, 3].map(|first| cluster.send_unread(COMPLETIONS, &slow(first)));
    eventually("the trials ran", || trials() == 3);
    assert_eq!(
        cluster.post("/v1/completions", &request(json!({"const": 7})))["choices"][0]["text"],
        "7"
    );
    drop(sockets);
    eventually("the trials ended", || trials() == 0);

    let (status, reply) = cluster.try_post("/v1/completions", &slow(0));
    assert!(status == 400 && reply.to_string().contains("more than 5 s"), "{reply}");
}

#[test]
fn a_strict_call_inside_the_reasoning_may_end_the_reply() {
    let cluster = Cluster::up(&fixture(AGENT), "--prefill 0");
    let think_close = cluster
        .post("/tokenize", &json!({"prompt": "</think>", "add_special_tokens": false}))["tokens"]
        [0]
    .to_string();
    let mut request =
        request("one-call-thinking", json!({"logit_bias": {think_close: -100}, "max_tokens": 300}));
    let free = ask(&cluster, &request);
    assert_eq!(free["finish_reason"], "tool_calls");
    request["tools"][0]["function"]["strict"] = true.into();
    assert_eq!(ask(&cluster, &request), free);
}
