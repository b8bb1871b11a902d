//! Drafts by prompt lookup, and when drafts of any kind are worth making.

/// With the known token that makes eight rows, which the kernels take in one pass.
const MOST_DRAFTED: usize = 7;
const SHORTEST_MATCH: usize = 3;
/// A match of this length ends the search.
const LONGEST_MATCH: usize = 16;
const LONGEST_REST: u32 = 64;
/// The weight of each draft's outcome, relative to that of the draft after it.
const FADING: f32 = 0.75;

#[derive(Default)]
pub struct Drafter {
    /// The recent draft tokens that were accepted, less a third of all of them.
    profit: f32,
    /// The steps to sit out, and how many that was after the last draft.
    resting: u32,
    rest: u32,
}

impl Drafter {
    /// Whether the reply goes without a draft in this step. It counts the step.
    pub fn rests(&mut self) -> bool {
        self.resting.checked_sub(1).map(|left| self.resting = left).is_some()
    }

    /// While drafts cost more than they save, each draft doubles the rest.
    pub fn learn(&mut self, drafted: usize, accepted: usize) {
        metrics::counter!("baton_draft_tokens_total").increment(drafted as u64);
        metrics::counter!("baton_draft_tokens_accepted_total").increment(accepted as u64);
        self.profit = FADING * self.profit + accepted as f32 - drafted as f32 / 3.0;
        let pays = self.profit >= 0.0 || accepted == drafted;
        self.rest = if pays { 0 } else { (2 * self.rest).clamp(1, LONGEST_REST) };
        self.resting = self.rest;
    }
}

/// What followed the longest earlier match of the end of `tokens`. A longer match gives more.
pub fn propose_ngram_draft(tokens: &[u32]) -> impl Iterator<Item = u32> {
    let (end, length) = longest_match(tokens).unwrap_or_default();
    tokens[end..].iter().copied().cycle().take(length.min(MOST_DRAFTED))
}

/// Where that match ends, and its length. Of equal ones, it is the latest.
fn longest_match(tokens: &[u32]) -> Option<(usize, usize)> {
    let mut best = None;
    let mut needed = SHORTEST_MATCH;
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        let length = pairs.take_while(|(then, now)| then == now).count();
        if length >= needed {
            best = Some((end, length));
            needed = length + 1;
        }
        if length == LONGEST_MATCH {
            break;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_proposes_the_longest_match_and_then_the_latest() {
        let draft = |text: &str| {
            let tokens = Vec::from_iter(text.chars().map(u32::from));
            String::from_iter(propose_ngram_draft(&tokens).filter_map(char::from_u32))
        };
        let texts = ["", "ab1ab", "abc123abc456abc", "xabc1234abc5678xabc", "ababababababab"];
        assert_eq!(texts.map(draft), ["", "", "456", "1234", "abababa"]);
    }

    #[test]
    fn it_rests_longer_while_it_misses_and_forgives_a_miss_among_hits() {
        let mut drafter = Drafter::default();
        let rests = [0, 0, 2, 0, 0, 0, 0, 0, 7, 7, 7, 0, 7].map(|accepted| {
            drafter.learn(7, accepted);
            (0..).take_while(|_| drafter.rests()).count()
        });
        assert_eq!(rests, [1, 2, 4, 8, 16, 32, 64, 64, 0, 0, 0, 0, 0]);
    }
}
