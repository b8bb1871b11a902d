//! DeepSeek-V4's prompt, which a program defines rather than a template.

use std::{collections::HashMap, sync::LazyLock};

use baton_service::{Effort, Revision};
use serde::Deserialize;
use serde_json::Value;

use super::{AnswerFormat, Conversation, Message, PromptEnding, ToolCall};
use crate::text::{Style, Vocabulary};

const BEGIN: &str = "<｜begin▁of▁sentence｜>";
const END: &str = "<｜end▁of▁sentence｜>";

#[derive(Default, Deserialize)]
struct Strings {
    before_tools: String,
    after_tools: String,
    before_schema: String,
    strong_effort: String,
    strongest_effort: String,
}

/// The tests compare every one of these with prompts from DeepSeek's own encoder.
static STRINGS: LazyLock<Strings> =
    LazyLock::new(|| serde_json::from_str(include_str!("v4.json")).unwrap_or_default());

pub fn prompt(chat: &Conversation, revision: Revision, vocabulary: &Vocabulary) -> String {
    let escape = |text: &str| vocabulary.escape(text);
    let is_assistant = |message: &Message| matches!(message, Message::Assistant { .. });
    let leading = chat.messages.iter().take_while(|message| matches!(message, Message::System(_)));
    let (system, rest) = chat.messages.split_at(leading.count());
    let turns: Vec<_> = rest.chunk_by(|a, b| !is_assistant(a) && !is_assistant(b)).collect();
    let last_question = turns.iter().rposition(|turn| !is_assistant(&turn[0]));
    let keeps_reasoning = |turn: usize| {
        chat.thinking.effort.is_some() && (!chat.tools.is_empty() || Some(turn) >= last_question)
    };

    let mut text = format!(
        "{BEGIN}{}{}",
        effort_prefix(revision, chat.thinking.effort),
        escape(&user_side(system, &[]))
    );
    text += &instructions(chat, escape);
    let mut latest_calls = &[][..];
    for (number, turn) in turns.iter().enumerate() {
        let is_last = number + 1 == turns.len();
        let [Message::Assistant { reasoning, content, calls }] = turn else {
            text += &format!("<｜User｜>{}", escape(&user_side(turn, latest_calls)));
            if !is_last || chat.ending == PromptEnding::NewTurn {
                text += "<｜Assistant｜>";
                text += if keeps_reasoning(number) { "<think>" } else { "</think>" };
            }
            continue;
        };
        if keeps_reasoning(number) {
            text += &format!("{}</think>", escape(reasoning));
        }
        text += &escape(content);
        if !calls.is_empty() {
            let invocations: String = calls.iter().map(|call| invocation(call, escape)).collect();
            text += &format!("\n\n<｜DSML｜tool_calls>\n{invocations}</｜DSML｜tool_calls>");
            latest_calls = calls;
        }
        if !is_last || chat.ending != PromptEnding::InLastMessage {
            text += END;
        }
    }
    text
}

fn effort_prefix(revision: Revision, effort: Option<Effort>) -> &'static str {
    match (revision, effort) {
        (Revision::Original, Some(Effort::Max)) | (Revision::July31, Some(Effort::High)) => {
            &STRINGS.strong_effort
        }
        (Revision::July31, Some(Effort::Max)) => &STRINGS.strongest_effort,
        _ => "",
    }
}

/// The tools and the answer's schema, which follow the system message's own text.
fn instructions(chat: &Conversation, escape: impl Fn(&str) -> String) -> String {
    let Strings { before_tools, after_tools, before_schema, .. } = &*STRINGS;
    let mut text = String::new();
    if !chat.tools.is_empty() {
        let tools = chat.tools.iter().map(|tool| Style::default().dumps(&tool.function));
        text += &format!(
            "\n\n{before_tools}{}{after_tools}",
            escape(&Vec::from_iter(tools).join("\n"))
        );
    }
    if let Some(AnswerFormat { schema: Some(schema), .. }) = &chat.answer {
        text += &format!("\n\n{before_schema}{}", escape(&Style::default().dumps(schema)));
    }
    text
}

/// The text of one user turn. V4 has no system role after the start, so a later system message is
/// user text. Tool results are sorted into the order of their `calls`.
fn user_side(messages: &[Message], calls: &[ToolCall]) -> String {
    let ranks: HashMap<&str, usize> = calls.iter().map(|call| call.id.as_str()).zip(0..).collect();
    let mut results: Vec<_> = messages
        .iter()
        .filter_map(|message| match message {
            Message::Tool { call_id, content } => Some((ranks.get(call_id.as_str()), content)),
            _ => None,
        })
        .collect();
    results.sort_by_key(|(rank, _)| rank.copied().unwrap_or(0));
    let mut results = results.iter().map(|(_, text)| format!("<tool_result>{text}</tool_result>"));
    let parts = messages.iter().filter_map(|message| match message {
        Message::System(text) | Message::User(text) => Some(text.clone()),
        Message::Tool { .. } => results.next(),
        Message::Assistant { .. } => None,
    });
    Vec::from_iter(parts).join("\n\n")
}

fn invocation(call: &ToolCall, escape: impl Fn(&str) -> String) -> String {
    let parameters = call.arguments.iter().map(|(key, value)| {
        let key = escape(key);
        let is_string = value.is_string();
        let value = match value {
            Value::String(text) => escape(text),
            other => escape(&Style::default().dumps(other)),
        };
        format!(
            "<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">{value}</｜DSML｜parameter>"
        )
    });
    let name = escape(&call.name);
    let parameters = Vec::from_iter(parameters).join("\n");
    format!("<｜DSML｜invoke name=\"{name}\">\n{parameters}\n</｜DSML｜invoke>\n")
}
