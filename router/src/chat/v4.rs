//! DeepSeek-V4's prompt, which a program defines rather than a template.

use std::{collections::HashMap, sync::LazyLock};

use baton_parse::{CallFormat, Dsml, Spelling, THINK_CLOSE, THINK_OPEN};
use baton_service::{Effort, Revision};
use serde::Deserialize;
use serde_json::Value;

use super::{AnswerFormat, Conversation, Message, PromptEnding, ToolCall};
use crate::text::{Style, Vocabulary};

pub const BEGIN: &str = "<｜begin▁of▁sentence｜>";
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
    let leading = chat.messages.iter().take_while(|message| matches!(message, Message::System(_)));
    let (system, rest) = chat.messages.split_at(leading.count());
    let turns: Vec<_> = rest.chunk_by(|a, b| !is_assistant(a) && !is_assistant(b)).collect();
    let last_question = turns.iter().rposition(|turn| !is_assistant(&turn[0]));
    let effort = effort_prefix(revision, chat.thinking.effort);
    let encoder = Encoder { chat, calls: &Dsml, escape: &escape, system_role: None };
    let mut text = format!("{BEGIN}{effort}{}", escape(&user_side(system, &[])));
    text += &encoder.instructions(&STRINGS.before_tools);
    text + &encoder.turns(&turns, last_question)
}

pub fn is_assistant(message: &Message) -> bool {
    matches!(message, Message::Assistant { .. })
}

pub fn before_tools() -> &'static str {
    &STRINGS.before_tools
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

/// What V4 and V4.1 have in common.
pub struct Encoder<'a> {
    pub chat: &'a Conversation,
    pub calls: &'a dyn CallFormat,
    pub escape: &'a dyn Fn(&str) -> String,
    /// Without one, a later system message is user text.
    pub system_role: Option<&'a str>,
}

impl Encoder<'_> {
    /// The tools and the answer's schema, which follow the system message's own text.
    pub fn instructions(&self, before_tools: &str) -> String {
        let Self { chat, escape, .. } = self;
        let Strings { after_tools, before_schema, .. } = &*STRINGS;
        let mut text = String::new();
        if !chat.tools.is_empty() {
            let tools = chat.tools.iter().map(|tool| Style::default().dumps(&tool.function));
            let tools = escape(&Vec::from_iter(tools).join("\n"));
            text += &format!("\n\n{before_tools}{tools}{after_tools}");
        }
        if let Some(AnswerFormat { schema: Some(schema), .. }) = &chat.answer {
            text += &format!("\n\n{before_schema}{}", escape(&Style::default().dumps(schema)));
        }
        text
    }

    /// Without tools, the reasoning before the `last_question` is left out.
    pub fn turns(&self, turns: &[&[Message]], last_question: Option<usize>) -> String {
        let Self { chat, escape, .. } = self;
        let keeps_reasoning = |turn: usize| {
            chat.thinking.effort.is_some()
                && (!chat.tools.is_empty() || Some(turn) >= last_question)
        };
        let mut text = String::new();
        let mut latest_calls = &[][..];
        for (number, turn) in turns.iter().enumerate() {
            let next = turns.get(number + 1);
            let [Message::Assistant { reasoning, content, calls }] = turn else {
                let role = self.system_role.filter(|_| matches!(turn, [Message::System(_)]));
                text += role.unwrap_or("<｜User｜>");
                text += &escape(&user_side(turn, latest_calls));
                if next.map_or(chat.ending == PromptEnding::NewTurn, |own| is_assistant(&own[0])) {
                    text += "<｜Assistant｜>";
                    text += if keeps_reasoning(number) { THINK_OPEN } else { THINK_CLOSE };
                }
                continue;
            };
            if keeps_reasoning(number) {
                text += &format!("{}{THINK_CLOSE}", escape(reasoning));
            }
            text += &escape(content);
            if !calls.is_empty() {
                let Spelling { gap, opening, block_open, next_call, block_close, .. } =
                    self.calls.spelling();
                let each = Vec::from_iter(calls.iter().map(|call| self.invocation(call)));
                text += &[gap, opening, block_open, &each.join(next_call), block_close].concat();
                latest_calls = calls;
            }
            if next.is_some() || chat.ending != PromptEnding::InLastMessage {
                text += END;
            }
        }
        text
    }

    fn invocation(&self, call: &ToolCall) -> String {
        let Self { calls, escape, .. } = self;
        let Spelling { value_close, call_close, .. } = calls.spelling();
        let parameters = call.arguments.iter().map(|(key, value)| {
            let head = calls.argument_head(&escape(key), value.is_string());
            let value = match value {
                Value::String(text) => escape(text),
                other => escape(&Style::default().dumps(other)),
            };
            format!("{head}{value}{value_close}")
        });
        let parameters = Vec::from_iter(parameters).join("\n");
        format!("{}{parameters}\n{call_close}", calls.call_head(&escape(&call.name)))
    }
}

/// The text of one turn that is not the assistant's. Tool results are sorted into the order of their `calls`.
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
