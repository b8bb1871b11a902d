//! All that a reply's tokens depend on, the tokens themselves, and the messages of a replay.

use baton_proto::{GenerateReply, Grammar, Sampling};
use serde::{Deserialize, Serialize};

/// With this header, a request for a reply is answered with the [`Order`] of each of its choices.
pub const DRY_RUN: &str = "x-baton-dry-run";

/// What workers are told of one choice of a request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub prompt: Vec<u32>,
    pub seed: u64,
    pub rules: Rules,
}

/// The part of an order that an agent sends unchanged with each turn.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    /// Its `seed` and its `logprobs` are not set.
    pub sampling: Sampling,
    pub stop_tokens: Vec<u32>,
    pub grammar: Option<Grammar>,
    /// What stands in for the grammar's text if a worker refuses that.
    pub loose_grammar: Option<String>,
}

/// A token of a reply. One that the router put there itself has only its id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Drawn {
    pub token: u32,
    pub logprob: Option<f32>,
    pub logits_checksum: Option<u32>,
}

/// Tokens that the router put into a reply, to end its reasoning.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interjection {
    pub after_tokens: usize,
    pub tokens: Vec<u32>,
}

/// The body of `POST /replay`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Replay {
    pub order: Order,
    pub max_tokens: usize,
    pub interjection: Option<Interjection>,
    /// The ids of workers to keep off, if any other can do the work.
    pub avoid: Vec<String>,
    /// With these, the reply is not generated: they are fed, by a worker of either role that is not
    /// avoided, and in the place of each comes the token that would have been drawn.
    pub forced: Option<Vec<u32>>,
}

/// An event of the answer to `POST /replay`.
#[derive(Serialize, Deserialize)]
pub struct ReplayEvent {
    #[serde(flatten)]
    pub drawn: Drawn,
    pub worker: String,
    pub system_fingerprint: String,
}

/// The first 128 bits of the BLAKE3 hash of some little-endian words.
pub fn hash(words: &[u32]) -> String {
    hash_bytes(bytemuck::cast_slice(words))
}

pub(crate) fn hash_bytes(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..32].into()
}

impl Rules {
    pub fn can_be_loosened(&self) -> bool {
        self.grammar.iter().zip(&self.loose_grammar).any(|(own, loose)| own.lark != *loose)
    }

    pub fn grammar(&self, is_loosened: bool) -> Option<Grammar> {
        let grammar = self.grammar.clone()?;
        let loose = self.loose_grammar.as_ref().filter(|_| is_loosened);
        Some(Grammar { lark: loose.cloned().unwrap_or(grammar.lark), ..grammar })
    }

    pub fn hash(&self) -> String {
        hash_bytes(&serde_json::to_vec(self).unwrap_or_default())
    }
}

impl Drawn {
    /// Whether `again` has all that this has.
    pub fn agrees_with(&self, again: &Self) -> bool {
        self.token == again.token
            && self.logprob.is_none_or(|own| again.logprob == Some(own))
            && self.logits_checksum.is_none_or(|own| again.logits_checksum == Some(own))
    }

    pub fn tokens(reply: &[Self]) -> Vec<u32> {
        reply.iter().map(|drawn| drawn.token).collect()
    }

    /// `None` if the workers gave no checksums.
    pub fn logits_hash(reply: &[Self]) -> Option<String> {
        let checksums = Vec::from_iter(reply.iter().filter_map(|drawn| drawn.logits_checksum));
        (!checksums.is_empty()).then(|| hash(&checksums))
    }

    /// The position of the first token that a teacher-forced pass does not bear out. Such a pass
    /// knows no grammar, so under one only the logits count.
    pub fn first_unconfirmed(reply: &[Self], forced: &[Self], rules: &Rules) -> Option<usize> {
        let is_confirmed = |at: usize, drawn: &Self| {
            forced.get(at).is_some_and(|again| {
                again.logits_checksum == drawn.logits_checksum
                    && (again.token == drawn.token || rules.grammar.is_some())
            })
        };
        let mut drawn = reply.iter().enumerate().filter(|(_, own)| own.logits_checksum.is_some());
        drawn.find(|&(at, own)| !is_confirmed(at, own)).map(|(at, _)| at)
    }
}

impl From<&GenerateReply> for Drawn {
    fn from(&GenerateReply { token, logprob, logits_checksum, .. }: &GenerateReply) -> Self {
        Self { token, logprob, logits_checksum }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forced_pass_must_bear_out_every_drawn_token() {
        let drawn = |token, logits_checksum| Drawn { token, logprob: None, logits_checksum };
        let reply = [drawn(1, Some(10)), drawn(2, None), drawn(3, Some(30))];
        let free = Rules::default();
        let constrained = Rules { grammar: Some(Grammar::default()), ..Rules::default() };
        let first = |last: &[Drawn], rules| {
            let forced = [&[reply[0], drawn(9, Some(20))], last].concat();
            Drawn::first_unconfirmed(&reply, &forced, rules)
        };
        assert_eq!(first(&[reply[2]], &free), None);
        assert_eq!(first(&[], &free), Some(2));
        assert_eq!(first(&[drawn(3, Some(31))], &constrained), Some(2));
        assert_eq!(first(&[drawn(4, Some(30))], &free), Some(2));
        assert_eq!(first(&[drawn(4, Some(30))], &constrained), None);
    }

    #[test]
    fn the_hashes_are_those_that_logs_hold() {
        assert_eq!(hash(&[1, 2]), "7ba5b071a43fd516032da086a85f651c");
        assert_eq!(Rules::default().hash(), "0299d4d6986e4e1543315d4ff58c28fe");
    }
}
