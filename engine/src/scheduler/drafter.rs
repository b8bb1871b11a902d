//! Guesses that a reply goes on as its context did after the same few tokens.

/// With its own token, a reply then feeds eight, which the kernels take in one pass.
const MOST_DRAFTED: usize = 7;
const SHORTEST_MATCH: usize = 3;
/// A match of this length ends the search.
const LONGEST_MATCH: usize = 16;
const LONGEST_REST: u32 = 64;

#[derive(Default)]
pub struct Drafter {
    /// The steps to sit out, and how many that was after the last draft.
    resting: u32,
    rest: u32,
}

impl Drafter {
    /// What followed the longest earlier match of the end of `tokens`. A longer match gives more.
    pub fn draft<'a>(&mut self, tokens: &'a [u32]) -> impl Iterator<Item = u32> + use<'a> {
        let found = if self.resting == 0 { longest_match(tokens) } else { None };
        self.resting = self.resting.saturating_sub(1);
        let (end, length) = found.unwrap_or_default();
        tokens[end..].iter().copied().cycle().take(length.min(MOST_DRAFTED))
    }

    /// A draft that was mostly wrong cost more than it saved, so each in a row doubles the rest.
    pub fn learn(&mut self, drafted: usize, accepted: usize) {
        metrics::counter!("baton_draft_tokens_total").increment(drafted as u64);
        metrics::counter!("baton_draft_tokens_accepted_total").increment(accepted as u64);
        self.rest = if 3 * accepted < drafted { (2 * self.rest).clamp(1, LONGEST_REST) } else { 0 };
        self.resting = self.rest;
    }
}

/// Where it ends and its length. Of equals, it is the latest.
fn longest_match(tokens: &[u32]) -> Option<(usize, usize)> {
    let (mut best, mut needed) = (None, SHORTEST_MATCH);
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        let length = pairs.take_while(|(then, now)| then == now).count();
        if length >= needed {
            (best, needed) = (Some((end, length)), length + 1);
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
    fn it_quotes_the_longest_match_and_then_the_latest() {
        let draft = |text: &str| {
            let tokens = Vec::from_iter(text.chars().map(u32::from));
            String::from_iter(Drafter::default().draft(&tokens).filter_map(char::from_u32))
        };
        let texts = ["", "ab1ab", "abc123abc456abc", "xabc1234abc5678xabc", "ababababababab"];
        assert_eq!(texts.map(draft), ["", "", "456", "1234", "abababa"]);
    }

    #[test]
    fn it_rests_longer_after_each_miss_and_not_after_a_hit() {
        let mut drafter = Drafter::default();
        let rests = [0, 0, 2, 0, 0, 0, 0, 0, 3, 0].map(|accepted| {
            drafter.learn(7, accepted);
            (0..).take_while(|_| drafter.draft(&[1; 9]).count() == 0).count()
        });
        assert_eq!(rests, [1, 2, 4, 8, 16, 32, 64, 64, 0, 1]);
    }
}
