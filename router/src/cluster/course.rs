//! How one reply came about: its order, its tokens, and the workers that had it.

use std::sync::Arc;

use baton_proto::{GenerateReply, Origin, WorkerStatus};
use baton_records::{Capture, Drawn, Interjection, Leg};

/// A slow client's reply may move again and again. Its line then has the first legs and the last.
const MOST_LEGS: usize = 32;

#[derive(Default)]
pub struct Course {
    pub capture: Capture,
    pub cache_salt: String,
    pub is_grammar_loosened: bool,
    pub interjection: Option<Interjection>,
    pub legs: Vec<Leg>,
    pub failovers: usize,
    /// The decode workers that gave a token.
    pub authors: Vec<Arc<WorkerStatus>>,
}

impl Course {
    /// About the memory that it takes.
    pub fn held_bytes(&self) -> usize {
        let Capture { order, reply } = &self.capture;
        let rules = &order.rules;
        size_of_val(&order.prompt[..])
            + size_of_val(&reply[..])
            + size_of_val(&rules.stop_tokens[..])
            + rules.sampling.logit_bias.len() * size_of::<(u32, f32)>()
            + rules.grammar.as_ref().map_or(0, |grammar| grammar.lark.len())
            + rules.loose_grammar.as_ref().map_or(0, String::len)
    }

    pub(super) fn begin_leg(&mut self, decode: &WorkerStatus) {
        self.legs.truncate(MOST_LEGS - 1);
        self.legs.push(Leg {
            decode: decode.id.clone(),
            incarnation: format!("{:016x}", decode.incarnation),
            after_tokens: self.capture.reply.len(),
            ..Leg::default()
        });
    }

    pub(super) fn end_leg(&mut self, why: String) {
        if let Some(last) = self.legs.last_mut() {
            last.left_because = Some(why);
        }
    }

    /// `prefill` is the id of the worker whose address `origin` has.
    pub(super) fn note_origin(&mut self, origin: Origin, prefill: Option<String>) {
        if let Some(leg) = self.legs.last_mut().filter(|leg| leg.cache.is_none()) {
            leg.prefill = prefill.or(origin.prefill);
            leg.local_reason = origin.local_reason;
            leg.cache = origin.reuse;
            leg.skipped_tokens = origin.skipped_tokens;
            leg.queued_ms = Some(origin.queued_us as f64 / 1e3);
        }
    }

    pub(super) fn add(&mut self, token: &GenerateReply, author: &Arc<WorkerStatus>) {
        self.capture.reply.push(Drawn::from(token));
        if self.authors.iter().all(|known| known.incarnation != author.incarnation) {
            self.authors.push(author.clone());
        }
    }
}
