//! How many of its guessed tokens each reply feeds.

pub struct Depths {
    /// One for each reply.
    pub tokens: Vec<usize>,
    /// The least chance of survival that would pay for one more row.
    pub price: f32,
}

/// Feeds the likeliest tokens of all, as many as give the most tokens in a given time.
///
/// Each reply has the falling chances that its tokens survive. The step has `known_rows` already,
/// may take `spare_rows` more, and lasts as its rows to the power of `exponent`.
pub fn choose(
    survival: &[Vec<f32>],
    known_rows: usize,
    spare_rows: usize,
    exponent: f32,
) -> Depths {
    let of_reply = survival.iter().enumerate();
    let mut rows = Vec::from_iter(
        of_reply.flat_map(|(reply, own)| own.iter().map(move |&chance| (chance, reply))),
    );
    rows.sort_by(|a, b| b.0.total_cmp(&a.0));

    let rate = |(fed, tokens): (usize, f32)| tokens / ((known_rows + fed) as f32).powf(exponent);
    let mut step = (0, known_rows as f32);
    let mut best = step;
    for (chance, _) in rows.iter().take(spare_rows) {
        step = (step.0 + 1, step.1 + chance);
        if rate(step) > rate(best) {
            best = step;
        }
    }
    let (fed, expected) = best;
    let mut tokens = vec![0; survival.len()];
    rows[..fed].iter().for_each(|&(_, reply)| tokens[reply] += 1);
    Depths { tokens, price: exponent * expected / (known_rows + fed) as f32 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_falls_as_rows_grow_dear_and_scarce_rows_go_to_the_likeliest() {
        let survival = [vec![0.5, 0.25, 0.12], vec![0.95, 0.9, 0.3], vec![]];
        let depths = |spare_rows, exponent| choose(&survival, 3, spare_rows, exponent).tokens;
        assert_eq!(depths(9, 0.05), [3, 3, 0]);
        assert_eq!(depths(9, 0.5), [1, 2, 0]);
        assert_eq!(depths(9, 1.0), [0, 0, 0]);
        assert_eq!(depths(2, 0.05), [0, 2, 0]);
    }
}
