//! DeepSeek-V4.1's prompt, by the rules of its 1017 revision.

use std::cell::Cell;

use baton_parse::SpacedDsml;

use super::{
    AnswerFormat, Conversation, Message,
    v4::{BEGIN, Encoder, before_tools, is_assistant},
};
use crate::{error::ApiError, text::Vocabulary};

// These three are strings of deepseek-ai/DeepSeek-V4.1-Flash-1017's protocol.
const SYSTEM: &str = "<｜System｜>";
const IMAGE: &str = "<｜deepseek_image｜>";
const EFFORT_RANGE: &str = "(range 1-100, the higher the value, the more thorough the reasoning)";

pub fn prompt(chat: &Conversation, vocabulary: &Vocabulary) -> Result<String, ApiError> {
    let has_image = Cell::new(false);
    let escape = |text: &str| {
        has_image.set(has_image.get() || text.contains(IMAGE));
        vocabulary.escape(text)
    };
    let encoder = Encoder { chat, calls: &SpacedDsml, escape: &escape, system_role: Some(SYSTEM) };
    let has_schema = matches!(chat.answer, Some(AnswerFormat { schema: Some(_), .. }));
    let (system, rest) = match &chat.messages[..] {
        [Message::System(text), rest @ ..] => (Some(text.as_str()), rest),
        all => ((has_schema || !chat.tools.is_empty()).then_some(""), all),
    };
    let effort = chat.thinking.numeric_effort;
    let mut text = String::from(BEGIN);
    text.extend((system.is_some() || effort.is_some()).then_some(SYSTEM));
    text.extend(effort.map(|own| format!("Reasoning Effort: {own} {EFFORT_RANGE}\n\n")));
    text.extend(system.map(escape));
    let spaced = before_tools().replace("｜DSML｜", "｜DSML｜ ").replace(" tool_calls", " calls");
    text += &encoder.instructions(&spaced);

    let is_result = |message: &Message| matches!(message, Message::Tool { .. });
    let merges = |message: &Message| is_result(message) || matches!(message, Message::User(_));
    let turns = Vec::from_iter(rest.chunk_by(|a, b| merges(a) && merges(b)));
    let asks = |turn: &&[Message]| !is_assistant(&turn[0]) && !turn.iter().all(is_result);
    text += &encoder.turns(&turns, turns.iter().rposition(asks));
    if has_image.get() {
        let problem = format!("has {IMAGE} in its text, which this model takes for an image");
        return Err(ApiError::field(chat.messages_field, problem));
    }
    Ok(text)
}
