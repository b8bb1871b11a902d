//! What agents really send: no part of a history ends their session.

use baton_tests::*;
use serde_json::{Value, json};

const PICTURE: &str = "data:image/png;base64,iVBORw0KGgo";

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

pub fn dsml_call(tool: &str, key: &str, value: &str) -> String {
    format!(
        "</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"{tool}\">\n<｜DSML｜parameter name=\"{key}\" \
         string=\"true\">{value}</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    )
}

#[test]
fn what_the_model_cannot_read_becomes_a_note_except_in_a_first_question() {
    let server = Scripted::start(&fixture(AGENT), "");
    for (path, history, image, result) in [
        (
            CHAT,
            "messages",
            json!({"type": "image_url", "image_url": {"url": PICTURE}}),
            json!({"role": "tool"}),
        ),
        (
            MESSAGES,
            "messages",
            json!({"type": "image", "source": {"data": PICTURE}}),
            json!({"type": "tool_result"}),
        ),
        (
            RESPONSES,
            "input",
            json!({"type": "input_image", "image_url": PICTURE}),
            json!({"type": "function_call_output"}),
        ),
    ] {
        let parts = json!([{"type": "text", "text": "a shot"}, image]);
        let question = said("user", parts.clone());
        let mut result = result;
        result[if path == RESPONSES { "output" } else { "content" }] = parts;
        let result = if path == MESSAGES { said("user", vec![result]) } else { result };
        let answer = said("assistant", "Well.");
        for turns in [
            vec![question.clone(), said("user", "go on")],
            vec![said("user", "hi"), answer.clone(), question.clone()],
            vec![said("user", "hi"), answer, result],
        ] {
            let prompt = server.prompt_of(path, &json!({history: turns}));
            assert!(
                prompt.contains("a shot\n\n[image left out") && !prompt.contains("iVBOR"),
                "{prompt}"
            );
        }
        assert_eq!(server.try_post(path, &json!({history: [question]})).0, 400);
    }

    let document = json!({"type": "document", "source": {"type": "text", "data": "The plan."}});
    assert!(
        server
            .prompt_of(MESSAGES, &json!({"messages": [said("user", vec![document])]}))
            .contains("The plan.")
    );
    let items = json!([
        said("user", "hi"),
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "call_id": "a", "output": {"stdout": "a.txt"}},
        {"type": "compaction", "encrypted_content": "secret"},
    ]);
    let prompt = server.prompt_of(RESPONSES, &json!({"input": items}));
    let wanted =
        ["name=\"local_shell\"", r#"<tool_result>{"stdout":"a.txt"}"#, "[compaction left out"];
    assert!(wanted.iter().all(|text| prompt.contains(text)), "{prompt}");
    let reference =
        server.try_post(RESPONSES, &json!({"input": [{"type": "item_reference", "id": "a"}]}));
    assert!(reference.1.to_string().contains("send `store: false`"));
}

#[test]
fn reasoning_is_read_back_in_each_of_its_spellings() {
    let server = Scripted::start(&fixture(AGENT), "");
    let text = json!({"type": "text", "text": "Done."});
    for mut turn in [
        json!({"reasoning_content": "Plan.", "content": "Done."}),
        json!({"reasoning_content": "", "reasoning": "Plan.", "content": "Done."}),
        json!({"reasoning_details": [{"type": "reasoning.text", "text": "Plan."}], "content": "Done."}),
        json!({"thinking_blocks": [{"type": "thinking", "thinking": "Plan."}], "content": "Done."}),
        json!({"content": [{"type": "thinking", "thinking": "Plan."}, text]}),
        json!({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Plan."}]}, text]}),
        json!({"content": [{"type": "reasoning", "text": "Plan."}, {"type": "redacted_thinking", "data": "x"}, text]}),
        json!({"content": "<think>Plan.</think>Done."}),
    ] {
        turn["role"] = "assistant".into();
        let request = json!({"messages": [said("user", "a"), turn, said("user", "b")], "tools": [{"function": {"name": "f"}}]});
        let prompt = server.prompt_of(CHAT, &request);
        assert!(
            prompt.contains("<｜Assistant｜><think>Plan.</think>Done.<｜end"),
            "{turn}: {prompt}"
        );
    }
}

#[test]
fn tools_that_a_search_or_an_item_brings_are_offered_and_called() {
    let server = Scripted::start(&fixture(AGENT), "");
    let tool = |name| json!({"type": "function", "name": name, "parameters": {"properties": {"q": {"type": "string"}}}});
    let mut search = tool("");
    search["type"] = "tool_search".into();
    search["execution"] = "client".into();
    let mut request = json!({"tools": [search], "input": [{"type": "additional_tools", "tools": [tool("early")]}, said("user", "hi")]});
    server.say(dsml_call("tool_search", "q", "late"));
    let call = server.post(RESPONSES, &request)["output"][0].take();
    assert_eq!(
        [&call["type"], &call["arguments"]],
        [&json!("tool_search_call"), &json!({"q": "late"})]
    );

    let found = json!({"type": "tool_search_output", "call_id": call["call_id"], "tools": [tool("late"), tool("early")]});
    request["input"].as_array_mut().unwrap().extend([call, found]);
    server.say(dsml_call("late", "q", "x"));
    assert_eq!(server.post(RESPONSES, &request)["output"][0]["name"], "late");
    let prompt = server.prompts().pop().unwrap();
    assert_eq!(
        ["early", "late"].map(|name| prompt.matches(&format!("\"name\": \"{name}\"")).count()),
        [1, 1]
    );

    let blocks = json!([{"type": "server_tool_use", "name": "search"}, {"type": "tool_search_tool_result"}, {"type": "tool_use", "name": "f"}]);
    let result = json!([{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "tag"}]}]);
    let turns = [said("user", "hi"), said("assistant", blocks), said("user", result)];
    assert!(
        server
            .prompt_of(MESSAGES, &json!({"messages": turns}))
            .contains("the tool tag can now be called")
    );
}

#[test]
fn a_custom_tool_in_a_chat_takes_and_gives_free_text() {
    let server = Scripted::start(&fixture(AGENT), "");
    server.say(dsml_call("patch", "input", "a \"b\""));
    for tool in [
        json!({"type": "custom", "custom": {"name": "patch"}}),
        json!({"type": "custom", "name": "patch"}),
    ] {
        let mut request = json!({"messages": [said("user", "hi")], "tools": [tool]});
        let message = server.post(CHAT, &request)["choices"][0]["message"].take();
        let wanted = json!({"name": "patch", "input": "a \"b\""});
        assert_eq!(message["tool_calls"][0]["custom"], wanted);
        let streamed = server
            .stream(CHAT, &request)
            .map(|event| event["choices"][0]["delta"]["tool_calls"][0]["custom"].clone());
        assert_eq!(Vec::from_iter(streamed.filter(Value::is_object)), [wanted]);

        request["messages"].as_array_mut().unwrap().extend([message, said("tool", "ok")]);
        assert!(server.prompt_of(CHAT, &request).contains(&dsml_call("patch", "input", "a \"b\"")));
    }
}

#[test]
fn tool_choice_never_changes_the_prompt() {
    let server = Scripted::start(&fixture(AGENT), "");
    let tools = ["one", "two"].map(|name| json!({"type": "function", "function": {"name": name}}));
    let prompt_with = |choice: Value| {
        server.prompt_of(
            CHAT,
            &json!({"messages": [said("user", "hi")], "tools": tools, "tool_choice": choice}),
        )
    };
    let usual = prompt_with("auto".into());
    assert_eq!(prompt_with("none".into()), usual);
    assert_eq!(
        prompt_with(
            json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tools[1]]}})
        ),
        usual
    );
    let grammar = server.last_request().grammar.unwrap().lark;
    assert!(grammar.contains("two") && !grammar.contains("one"), "{grammar}");
}

#[test]
fn truncation_leaves_out_the_oldest_turns() {
    let cluster = Cluster::up(&fixture(AGENT), "--prefill 0 --max-context 512");
    let turn = |role| said(role, "many words ".repeat(20));
    let mut input = vec![said("developer", "Be brief.")];
    input.extend((0..20).flat_map(|_| [turn("user"), turn("assistant")]));
    input.push(said("user", "hi"));
    let mut request = json!({"input": input, "max_output_tokens": 1});
    assert_eq!(cluster.try_post(RESPONSES, &request).0, 400);
    request["truncation"] = "auto".into();
    let tokens = cluster.post(RESPONSES, &request)["usage"]["input_tokens"].as_u64().unwrap();
    assert!((128..512).contains(&tokens), "{tokens}");
}

#[test]
fn a_thinking_budget_ends_the_reasoning_in_every_api() {
    let cluster = Cluster::up(&fixture(TINY_V4), "");
    let request = json!({"messages": [said("user", "hi")], "temperature": 0, "max_tokens": 40, "ignore_eos": true, "return_token_ids": true});
    let with = |field: &str, value: Value| {
        let mut request = request.clone();
        request[field] = value;
        request
    };
    let free = cluster.post(CHAT, &request);
    let reply = cluster.post(CHAT, &with("thinking_token_budget", 8.into()));
    let thought =
        reply["usage"]["completion_tokens_details"]["reasoning_tokens"].as_u64().unwrap() as usize;
    assert!(
        (9..13).contains(&thought) && reply["choices"][0]["message"]["content"] != "",
        "{reply}"
    );

    // It is the reply that the model gives if its reasoning is ended for it there.
    let ids = |list: &Value| list.as_array().unwrap().clone();
    let tokens = ids(&reply["choices"][0]["token_ids"]);
    assert_eq!((tokens.len(), &tokens[..8]), (40, &ids(&free["choices"][0]["token_ids"])[..8]));
    let prompt = [&ids(&reply["prompt_token_ids"])[..], &tokens[..thought]].concat();
    let rest = json!({"prompt": prompt, "temperature": 0, "max_tokens": 40 - thought, "ignore_eos": true, "return_token_ids": true});
    assert_eq!(
        ids(&cluster.post("/v1/completions", &rest)["choices"][0]["token_ids"]),
        tokens[thought..]
    );

    let message =
        cluster.post(MESSAGES, &with("thinking", json!({"type": "enabled", "budget_tokens": 8})));
    assert_eq!(
        message["content"][0]["thinking"],
        reply["choices"][0]["message"]["reasoning_content"]
    );
}
