//! Guesses by prompt lookup: what followed the last time that the sequence ended as it does now.

use std::iter::successors;

use baton_kernels::Drafted;

use crate::drafter::LONGEST_DRAFT;

const SHORTEST_MATCH: usize = 3;
/// A match of this length ends the search.
const LONGEST_MATCH: usize = 256;
/// How many earlier places are tried, so that a guess costs the same at any length.
const MOST_CANDIDATES: usize = 32;
/// A match of this length is taken to go on as often as not.
const EVEN_MATCH: f32 = 4.0;

/// The places of a growing sequence, chained by the hash of the tokens that end there.
#[derive(Default)]
pub struct NgramIndex {
    /// The latest place with each hash, and for each place the one before it. 0 ends a chain.
    latest: Vec<u32>,
    earlier: Vec<u32>,
    /// How far back the last match lay. It is tried first, since a copy tends to go on.
    distance: usize,
}

impl NgramIndex {
    /// `tokens` must begin with those of every earlier call.
    pub fn guess(&mut self, tokens: &[u32]) -> Vec<Drafted> {
        let Some((end, length)) = self.longest_match(tokens) else { return Vec::new() };
        self.distance = tokens.len() - end;
        let drafted = |(&token, length): (&u32, usize)| Drafted {
            token,
            confidence: (length as f32 / EVEN_MATCH).ln(),
        };
        tokens[end..].iter().cycle().zip(length..).take(LONGEST_DRAFT).map(drafted).collect()
    }

    /// Where that match ends, and its length. Of equal ones, it is the first that was tried.
    fn longest_match(&mut self, tokens: &[u32]) -> Option<(usize, usize)> {
        self.extend(tokens);
        let before = |&end: &usize| Some(self.earlier[end] as usize).filter(|&end| end > 0);
        let followed = (self.distance > 0).then(|| tokens.len() - self.distance);
        let chain = successors(before(&tokens.len()), before).take(MOST_CANDIDATES);
        let mut best = None;
        let mut needed = SHORTEST_MATCH;
        for end in followed.into_iter().chain(chain) {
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

    fn extend(&mut self, tokens: &[u32]) {
        if self.latest.len() <= tokens.len() {
            self.latest = vec![0; 2 * tokens.len().next_power_of_two()];
            self.earlier = vec![0; SHORTEST_MATCH];
        }
        for end in self.earlier.len()..=tokens.len() {
            let mix =
                |hash: u64, &token| (hash ^ u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            let hash = tokens[end - SHORTEST_MATCH..end].iter().fold(0, mix) >> 32;
            let bucket = hash as usize & (self.latest.len() - 1);
            self.earlier.push(std::mem::replace(&mut self.latest[bucket], end as u32));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(index: &mut NgramIndex, text: &str) -> String {
        let guess = index.guess(&Vec::from_iter(text.chars().map(u32::from)));
        guess.iter().take(4).filter_map(|own| char::from_u32(own.token)).collect()
    }

    #[test]
    fn it_follows_the_longest_match_and_then_the_latest() {
        let texts = ["", "ab1ab", "abc123abc456abc", "xabc1234abc5678xabc", "ababababababab"];
        let guesses = texts.map(|text| guess(&mut NgramIndex::default(), text));
        assert_eq!(guesses, ["", "", "456a", "1234", "abab"]);
    }

    #[test]
    fn a_copy_is_followed_through_a_stretch_that_many_later_places_share() {
        let passage = "a title ------- and its text. ";
        let text = format!("{passage}{}{passage}", "-".repeat(99));
        let mut index = NgramIndex::default();
        let stop = text.rfind(" and").unwrap();
        let last = (0..=stop).map(|end| guess(&mut index, &text[..end])).reduce(|_, last| last);
        assert_eq!(last.unwrap(), " and");
    }
}
