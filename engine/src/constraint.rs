//! What narrows a reply's choice of tokens, such as a grammar.

use std::sync::Arc;

/// An error says why the reply cannot go on.
pub trait Constraint: Send {
    /// One bit for each token that may come next, the lowest bit first. At least one must be set.
    fn allowed(&mut self) -> Result<Vec<u32>, String>;

    fn observe(&mut self, token: u32) -> Result<(), String>;

    /// A copy that a draft can be tried on.
    fn fork(&self) -> Box<dyn Constraint>;
}

/// A constraint, with the mask of the tokens that it allows next.
pub struct TokenMask {
    constraint: Box<dyn Constraint>,
    pub(crate) allowed: Arc<[u32]>,
}

impl TokenMask {
    /// Computes the first mask, which may take long and recurse deeply.
    pub fn new(mut constraint: Box<dyn Constraint>) -> Result<Self, String> {
        Ok(Self { allowed: constraint.allowed()?.into(), constraint })
    }

    pub(crate) fn observe(&mut self, token: u32) -> Result<(), String> {
        self.constraint.observe(token)?;
        self.allowed = self.constraint.allowed()?.into();
        Ok(())
    }

    pub(crate) fn allows(&self, token: u32) -> bool {
        self.allowed.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }

    /// The mask after each token of `draft`, up to the first token that is not allowed.
    pub(crate) fn look_ahead(&self, draft: &[u32]) -> Vec<Arc<[u32]>> {
        let mut ahead = Self { constraint: self.constraint.fork(), allowed: self.allowed.clone() };
        let after = |&token: &u32| {
            (ahead.allows(token) && ahead.observe(token).is_ok()).then(|| ahead.allowed.clone())
        };
        draft.iter().map_while(after).collect()
    }
}
