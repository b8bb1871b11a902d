//! `truncation: "auto"`: leaves out a conversation's oldest turns if it does not fit the context.

use crate::{
    chat::{Conversation, Message},
    error::ApiError,
};

/// What is left out is an estimate, so it may take a few tries.
const MOST_TRIES: usize = 8;
/// A prompt that had to be cut is cut to this share of the context, which leaves space for a reply.
const KEPT_SHARE: f64 = 0.9;

pub fn until_it_fits<T>(
    mut chat: Conversation,
    validate: impl Fn(&Conversation) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    for _ in 0..MOST_TRIES {
        let result = validate(&chat);
        let Err(ApiError::TooLong { tokens, estimate, limit, .. }) = result else { return result };
        let excess = 1.0 - KEPT_SHARE * limit as f64 / estimate.unwrap_or(tokens) as f64;
        if !drop_oldest(&mut chat.messages, excess) {
            return result;
        }
    }
    validate(&chat)
}

/// Drops at least `share` of the text if it can, and says whether it dropped anything. The system
/// messages and the last question stay, and no result is parted from its call.
fn drop_oldest(messages: &mut Vec<Message>, share: f64) -> bool {
    let mut excess = (share * messages.iter().map(bytes).sum::<usize>() as f64) as usize;
    let question = messages.iter().rposition(|message| matches!(message, Message::User(_)));
    let last_turn = messages.iter().rposition(|message| !matches!(message, Message::Tool { .. }));
    let before = messages.len();
    let mut has_asked = false;
    let mut dropped_last = false;
    let mut at = 0..;
    messages.retain(|message| {
        let at = at.next();
        dropped_last = match message {
            Message::System(_) => return true,
            Message::Tool { .. } => dropped_last,
            _ if at == question || at == last_turn => false,
            Message::User(_) => excess > 0,
            // An answer goes with its question.
            Message::Assistant { .. } => excess > 0 || dropped_last && !has_asked,
        };
        has_asked |= matches!(message, Message::User(_)) && !dropped_last;
        excess = excess.saturating_sub(if dropped_last { bytes(message) } else { 0 });
        !dropped_last
    });
    messages.len() < before
}

fn bytes(message: &Message) -> usize {
    match message {
        Message::System(text) | Message::User(text) | Message::Tool { content: text, .. } => {
            text.len()
        }
        Message::Assistant { reasoning, content, calls } => {
            let arguments = calls.iter().flat_map(|call| call.arguments.values());
            reasoning.len()
                + content.len()
                + arguments.map(|value| value.to_string().len()).sum::<usize>()
        }
    }
}
