//! A drafter's latest guess for one reply, and how far that drafter is to be believed.

use std::mem;

use baton_kernels::Drafted;

/// How far one surprising token moves the logits of later ones.
const LEARNING_RATE: f32 = 0.4;
/// So that a long run of one outcome is soon forgotten.
const LARGEST_CORRECTION: f32 = 6.0;

#[derive(Default)]
pub struct Guess {
    pub tokens: Vec<Drafted>,
    /// What the reply's recent tokens add to each confidence.
    correction: f32,
}

impl Guess {
    /// For each token, the chance that it and all before it are accepted.
    pub fn survival(&self) -> impl Iterator<Item = f32> {
        self.tokens.iter().scan(1.0, |survival, drafted| {
            *survival *= self.chance(drafted);
            Some(*survival)
        })
    }

    pub fn expected_tokens(&self) -> f32 {
        self.survival().sum()
    }

    /// Learns from the tokens that came, whether or not the guess was fed, and ends the guess.
    pub fn judge(&mut self, came: &[u32]) {
        for (drafted, &token) in mem::take(&mut self.tokens).iter().zip(came) {
            let is_right = drafted.token == token;
            let surprise = f32::from(is_right) - self.chance(drafted);
            self.correction = (self.correction + LEARNING_RATE * surprise)
                .clamp(-LARGEST_CORRECTION, LARGEST_CORRECTION);
            if !is_right {
                break;
            }
        }
    }

    fn chance(&self, drafted: &Drafted) -> f32 {
        let chance = 1.0 / (1.0 + (-drafted.confidence - self.correction).exp());
        if chance.is_nan() { 0.0 } else { chance }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_chances_approach_the_share_that_is_right_whatever_the_drafter_claims() {
        for (confidence, right_in_four) in [(2.0, 1), (-2.0, 3), (f32::NAN, 0)] {
            let mut guess = Guess::default();
            for step in 0..=200 {
                guess.judge(&[u32::from(step % 4 < right_in_four)]);
                guess.tokens = vec![Drafted { token: 1, confidence }];
            }
            assert!((guess.expected_tokens() - right_in_four as f32 / 4.0).abs() < 0.07);
        }
    }
}
