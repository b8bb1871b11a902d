//! The sizes of decode step that have a CUDA graph each. A step is padded to the next of them.

use std::iter::successors;

const LEAST_CONTEXT: usize = 2048;
/// A graph takes about 20 MB, and a block beyond a sequence's end only starts and returns.
const CONTEXT_FACTOR: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub rows: usize,
    /// No sequence is longer.
    pub context: usize,
}

impl Bucket {
    /// A larger step is long enough to hide its launches, and runs without a graph.
    pub const MOST_ROWS: usize = 512;

    /// The most rows that a step of `tokens` has, with its idle ones: 1, 2, 4, multiples of 4 up to
    /// 32, and then four sizes to each doubling.
    pub fn rows_for(tokens: usize) -> usize {
        match tokens {
            ..=8 => tokens.next_power_of_two(),
            9..=Self::MOST_ROWS => tokens.next_multiple_of((tokens.next_power_of_two() / 8).max(4)),
            _ => tokens,
        }
    }

    pub(super) fn of(rows: usize, longest: usize) -> Option<Self> {
        let context = contexts().find(|&context| context >= longest)?;
        (rows <= Self::MOST_ROWS).then(|| Self { rows: Self::rows_for(rows), context })
    }

    /// All that a step of at most so many rows and so long a context can fall into.
    pub fn up_to(most_rows: usize, longest: usize) -> Vec<Self> {
        let mut rows = Vec::from_iter((1..=most_rows.min(Self::MOST_ROWS)).map(Self::rows_for));
        rows.dedup();
        let contexts =
            contexts().take_while(|&c| c == LEAST_CONTEXT || c / CONTEXT_FACTOR < longest);
        contexts.flat_map(|context| rows.iter().map(move |&rows| Self { rows, context })).collect()
    }
}

fn contexts() -> impl Iterator<Item = usize> {
    successors(Some(LEAST_CONTEXT), |context| context.checked_mul(CONTEXT_FACTOR))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_listed_buckets_are_exactly_those_that_steps_fall_into() {
        for (most_rows, longest) in [(1, 1), (3, 2048), (128, 2049), (600, 9000)] {
            let steps = (1..=most_rows).flat_map(|rows| (1..=longest).map(move |at| (rows, at)));
            let reached: std::collections::HashSet<_> =
                steps.filter_map(|(rows, at)| Bucket::of(rows, at)).collect();
            assert_eq!(reached, Bucket::up_to(most_rows, longest).into_iter().collect());
        }
        assert_eq!(Bucket::up_to(128, 1 << 20).len(), 108);
        assert_eq!([65, 80, 81, 320].map(Bucket::rows_for), [80, 80, 96, 320]);
    }
}
