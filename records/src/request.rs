//! One line of the request log. It never holds text or tokens of a prompt or a reply.

use std::{collections::BTreeMap, path::Path};

use baton_jsonl::{RotatingLog, Rotation};
use baton_proto::{Reuse, Sampling};
use serde::{Deserialize, Serialize};

use crate::{Interjection, ReadError, read};

/// The finish reason of a reply that was not read to its end.
pub const CANCELLED: &str = "cancelled";
const FOLDER: &str = "requests";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RequestRecord {
    pub version: u32,
    pub request_id: String,
    /// When it arrived.
    pub time: jiff::Timestamp,
    pub route: String,
    /// The name of the key that it came with.
    pub key: Option<String>,
    /// 499 if the client hung up before it had one.
    pub status: u16,
    /// `error`, `cancelled`, or else the first choice's.
    pub finish_reason: String,
    pub error: Option<Failure>,
    pub seed: Option<u64>,
    pub sampling: Option<SamplingRecord>,
    /// `off` if the model was not to think.
    pub reasoning_effort: Option<String>,
    pub system_fingerprint: Option<String>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// From its arrival until it had been read and tokenized, until its first token, and its end.
    pub prepared_ms: Option<f64>,
    pub first_token_ms: Option<f64>,
    pub total_ms: f64,
    pub failovers: usize,
    /// `loop` and `leaked_markup`, if any choice has them.
    pub looks_wrong: Vec<String>,
    pub choices: Vec<ChoiceRecord>,
}

/// A message about a client's mistake may quote the client, so it is not kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub code: String,
    /// The request's field that is wrong, without the path within it.
    pub field: Option<String>,
    /// The message, if the failure is the server's.
    pub reason: Option<String>,
}

/// The values in force, whether they came from the request, the model or a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SamplingRecord {
    pub max_tokens: usize,
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    pub biased_tokens: usize,
    pub has_grammar: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ChoiceRecord {
    pub index: usize,
    pub seed: u64,
    pub finish_reason: String,
    pub completion_tokens: usize,
    /// Of the prompt's token ids, of the [rules](crate::Rules), of the reply's token ids, and of
    /// the checksums of its logits.
    pub prompt_hash: String,
    pub rules_hash: String,
    pub reply_hash: String,
    pub logits_hash: Option<String>,
    pub is_grammar_loosened: bool,
    pub interjection: Option<Interjection>,
    /// The malformed calls that the parser understood, by kind.
    pub repairs: BTreeMap<String, usize>,
    /// Call markup stood in the text.
    pub has_leak: bool,
    pub has_loop: bool,
    pub workers: Vec<Leg>,
    /// The name of the file that has its capture.
    pub capture: Option<String>,
}

/// One decode worker's stretch of a reply. It has no `cache` if it gave no token.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Leg {
    pub decode: String,
    pub incarnation: String,
    /// The reply's tokens that it began with.
    pub after_tokens: usize,
    /// The worker that computed its prompt, or else why it did so itself.
    pub prefill: Option<String>,
    pub local_reason: Option<String>,
    /// The prefix cache hits of the worker that computed the prompt.
    pub cache: Option<Reuse>,
    /// The tokens whose pages decode had, so that prefill did not send them.
    pub skipped_tokens: u64,
    pub queued_ms: Option<f64>,
    pub left_because: Option<String>,
}

impl RequestRecord {
    pub fn log(state_dir: &Path, folder_bytes: u64) -> RotatingLog {
        let folder = state_dir.join(FOLDER);
        let rotation =
            Rotation { folder, prefixes: &[FOLDER], folder_bytes, lifetime: None, mode: 0o750 };
        RotatingLog::new(rotation, FOLDER)
    }

    /// The oldest first. A client may have given several requests one id.
    pub fn find(state_dir: &Path, id: &str) -> Result<Vec<Self>, ReadError> {
        let mut found: Vec<Self> = read::find(&state_dir.join(FOLDER), id)?;
        found.sort_by_key(|record| record.time);
        Ok(found)
    }
}

impl SamplingRecord {
    pub fn new(sampling: &Sampling, max_tokens: usize, has_grammar: bool) -> Self {
        Self {
            max_tokens,
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            repetition_penalty: sampling.repetition_penalty,
            biased_tokens: sampling.logit_bias.len(),
            has_grammar,
        }
    }
}

impl ChoiceRecord {
    /// The decode workers that gave its tokens.
    pub fn authors(&self) -> Vec<String> {
        let ends = self.workers.iter().skip(1).map(|next| next.after_tokens);
        let legs = self.workers.iter().zip(ends.chain([self.completion_tokens]));
        legs.filter(|(leg, end)| leg.after_tokens < *end)
            .map(|(leg, _)| leg.decode.clone())
            .collect()
    }
}
