//! A reply's constraint, with what it allows next.

use std::sync::Arc;

use crate::Constraint;

pub struct Guide {
    constraint: Box<dyn Constraint>,
    pub allowed: Arc<[u32]>,
}

impl Guide {
    pub fn new(mut constraint: Box<dyn Constraint>) -> Result<Self, String> {
        Ok(Self { allowed: constraint.allowed()?.into(), constraint })
    }

    pub fn observe(&mut self, token: u32) -> Result<(), String> {
        self.constraint.observe(token)?;
        self.allowed = self.constraint.allowed()?.into();
        Ok(())
    }

    /// What would be allowed after each of `guesses`, up to the first that cannot be right.
    pub fn look_ahead(&self, guesses: &[u32]) -> Vec<Arc<[u32]>> {
        let mut ahead = Self { constraint: self.constraint.fork(), allowed: self.allowed.clone() };
        let after = |&guess: &u32| {
            let is_allowed = ahead.allowed.get(guess as usize / 32)? >> (guess % 32) & 1 == 1;
            (is_allowed && ahead.observe(guess).is_ok()).then(|| ahead.allowed.clone())
        };
        guesses.iter().map_while(after).collect()
    }
}
