//! Templates as `transformers` renders them, and the calls of the models that have them.

use std::fs;

use baton_tests::*;
use serde_json::{Value, json};

use crate::agents::ask;

pub const TAGGED_JSON: &str = r#"{{ tools | tojson }} <tool_call>{"name": ..., "arguments": ...}</tool_call>{{ messages[0].content }}"#;
pub const BARE_JSON: &str =
    r#"{{ tools | tojson }} {"name": ..., "parameters": ...}{{ messages[0].content }}"#;
pub const QWEN_CODER: &str =
    "{{ tools | tojson }} <function=NAME><parameter=KEY>{{ messages[0].content }}";

pub fn with_files(model: &str, files: &[(&str, &str)]) -> Checkpoint {
    let checkpoint = Checkpoint::copy_of(model);
    for (name, text) in files {
        fs::create_dir_all(checkpoint.file(name).parent().unwrap()).unwrap();
        fs::write(checkpoint.file(name), text).unwrap();
    }
    checkpoint
}

fn chat(more: Value) -> Value {
    let mut request = json!({"messages": [{"role": "user", "content": "hi"}]});
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

#[test]
fn an_effort_reaches_the_template_only_if_it_was_chosen() {
    let model = with_files(
        TINY_GLM,
        &[(
            "chat_template.jinja",
            "{{ reasoning_effort | default('own') }} {{ clear_thinking }}<think>",
        )],
    );
    let server = Scripted::start(model.path(), "");
    for (request, wanted) in [
        (json!({}), "own "),
        (json!({"reasoning_effort": "medium"}), "high "),
        (json!({"reasoning_effort": "xhigh"}), "max "),
        (json!({"reasoning_effort": "none"}), "low "),
        (json!({"chat_template_kwargs": {"reasoning_effort": "medium"}}), "medium "),
        (json!({"thinking": {"type": "enabled", "clear_thinking": false}}), "own False"),
    ] {
        assert_eq!(server.prompt_of(CHAT, &chat(request)), format!("{wanted}<think>"));
    }
    let server = Scripted::start(model.path(), "--reasoning-effort high");
    assert_eq!(server.prompt_of(CHAT, &chat(json!({}))), "high <think>");

    let server = Scripted::start(model.path(), "--min-reasoning-effort max");
    let mut request = chat(json!({"chat_template_kwargs": {"reasoning_effort": "low"}}));
    assert_eq!(server.prompt_of(CHAT, &request), "max <think>");
    request["reasoning_effort"] = "max".into();
    assert_eq!(server.prompt_of(CHAT, &request), "max <think>");
}

#[test]
fn a_continued_message_ends_the_prompt_whatever_its_text() {
    for (filter, spaced) in [("", "hi:e "), (" | trim", "hi:e")] {
        let template = format!(
            "{{{{ messages[0].content }}}}:{{{{ messages[-1].content{filter} }}}}<end>\n\n"
        );
        let model = with_files(TINY_GLM, &[("chat_template.jinja", &template)]);
        let server = Scripted::start(model.path(), "");
        for (content, wanted) in [("<", "hi:<"), ("end", "hi:end"), ("", "hi:"), ("e ", spaced)] {
            let mut request = chat(json!({"continue_final_message": true}));
            let last = json!({"role": "assistant", "content": content});
            request["messages"].as_array_mut().unwrap().push(last);
            assert_eq!(server.prompt_of(CHAT, &request), wanted);
        }
    }
}

#[test]
fn values_are_iterable_and_sequences_as_in_python() {
    let template = "{% for own in [tools, 1, 'a', {}, []] %}{{ own is iterable }}{{ own is sequence }} {% endfor %}";
    let model = with_files(TINY_GLM, &[("chat_template.jinja", template)]);
    let prompt = Scripted::start(model.path(), "").prompt_of(CHAT, &chat(json!({})));
    assert_eq!(prompt, "FalseFalse FalseFalse TrueTrue TrueTrue TrueTrue ");
}

#[test]
fn a_checkpoints_other_files_are_read_as_transformers_reads_them() {
    let template = "{{ bos_token }}{% for m in messages %}{{ m.reasoning_content }}|{% if m.content is string %}\
                    {{ m.content }}{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}<think>";
    let model = with_files(
        TINY_GLM,
        &[
            ("chat_template.jinja", template),
            ("tokenizer_config.json", "{}"),
            ("special_tokens_map.json", r#"{"bos_token": {"content": "<sop>"}}"#),
            ("generation_config.json", r#"{"do_sample": false, "temperature": 0.7}"#),
        ],
    );
    let server = Scripted::start(model.path(), "");
    let parts = ["a", "b"].map(|text| json!({"type": "text", "text": text}));
    let messages = json!([{"role": "assistant", "content": "Hm.</think>Yes."}, {"role": "user", "content": parts}]);
    assert_eq!(server.prompt_of(CHAT, &json!({"messages": messages})), "<sop>Hm.|Yes.|ab<think>");
    assert_eq!(server.last_request().sampling.unwrap().temperature, 0.);

    for (encoder, has_preamble) in
        [("REASONING_EFFORT_MAX = ''", false), ("REASONING_EFFORT_PROMPTS = {}", true)]
    {
        let model = with_files(AGENT, &[("encoding/encoding_dsv4.py", encoder)])
            .configure("dspark_block_size", 5.into());
        let prompt = Scripted::start(model.path(), "").prompt_of(CHAT, &chat(json!({})));
        assert_eq!(prompt.contains("Reasoning Effort"), has_preamble);
    }
}

#[test]
fn each_templates_calls_are_read_and_their_repairs_and_leaks_are_counted() {
    let request = chat(
        json!({"tools": [{"function": {"name": "f", "parameters": {"properties": {"on": {"type": "boolean"}}}}}]}),
    );
    for (template, call) in [
        (
            TAGGED_JSON,
            "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"on\": True}}\n</tool_call>",
        ),
        (BARE_JSON, "{\"name\": \"f\", \"parameters\": {\"on\": True}}"),
        (
            QWEN_CODER,
            "<tool_call>\n<function=f>\n<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>",
        ),
    ] {
        let model = with_files(TINY_GLM, &[("chat_template.jinja", template)]);
        let server = Scripted::start(model.path(), "");
        server.say(call);
        let reply = ask(&server, &request);
        assert_eq!(
            [&reply["content"], &reply["tool_calls"]],
            [&json!(""), &json!([{"name": "f", "arguments": {"on": true}}])]
        );
        assert_eq!(server.metric("baton_parser_recoveries_total", "python_value"), 2.);
    }
    let server = Scripted::start(&fixture(AGENT), "");
    server.say(crate::histories::dsml_call("f", "on", "x"));
    server.post(CHAT, &chat(json!({})));
    assert_eq!(server.metric("baton_markup_leaks_total", ""), 1.);
}
