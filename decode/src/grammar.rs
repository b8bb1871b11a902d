//! Holds a reply to its grammar. The state follows from the tokens alone, so any worker can go on.

use baton_engine::{Constraint, Generation};
use baton_proto::Grammar;
use llguidance::{Matcher, toktrie::TokEnv};

use crate::compiler::explain;

#[derive(Clone)]
pub struct GrammarMatcher {
    matcher: Matcher,
    tokens: TokEnv,
    stop_tokens: Vec<u32>,
    /// Until the text after which the grammar applies has come.
    reasoning: Option<Reasoning>,
}

/// The reasoning is free. Some models write their calls inside it and then stop, so calls that
/// begin there are followed, and the reply may end once they satisfy the grammar.
#[derive(Clone)]
struct Reasoning {
    end: Vec<u8>,
    early_start: String,
    latest: Vec<u8>,
    early_calls: Option<Matcher>,
}

impl GrammarMatcher {
    /// `matcher` must not have seen a token.
    pub fn new(
        matcher: Matcher,
        grammar: Grammar,
        generation: &Generation,
    ) -> Result<Self, String> {
        let reasoning = grammar.starts_after.filter(|text| !text.is_empty()).map(|end| Reasoning {
            end: end.into(),
            early_start: grammar.early_start.unwrap_or_default(),
            latest: Vec::new(),
            early_calls: None,
        });
        // A grammar that allows nothing is refused now, and not once the reasoning has ended.
        matcher.clone().compute_mask_or_eos().map_err(failure)?;
        let tokens = matcher.tok_env().map_err(failure)?;
        let mut own =
            Self { matcher, tokens, stop_tokens: generation.stop_tokens.clone(), reasoning };
        generation.generated.iter().try_for_each(|&token| own.observe(token))?;
        Ok(own)
    }
}

impl Constraint for GrammarMatcher {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        let trie = self.tokens.tok_trie();
        let (mut mask, may_stop) = match &mut self.reasoning {
            Some(Reasoning { early_calls, .. }) => {
                let is_complete =
                    early_calls.as_mut().is_some_and(|calls| calls.is_accepting().unwrap_or(false));
                (trie.alloc_token_set().negated(), is_complete)
            }
            None => {
                let mask = self.matcher.compute_mask_or_eos().map_err(failure)?;
                let may_stop = mask.is_allowed(trie.eos_token());
                (mask, may_stop)
            }
        };
        mask.disallow_token(trie.eos_token());
        for &token in self.stop_tokens.iter().filter(|&&token| token < trie.eos_token()) {
            mask.set(token as usize, may_stop);
        }
        if mask.is_zero() { Err("it allows no token".into()) } else { Ok(mask.as_slice().into()) }
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn observe(&mut self, token: u32) -> Result<(), String> {
        let Some(Reasoning { end, early_start, latest, early_calls }) = &mut self.reasoning else {
            return self.matcher.consume_token(token).map_err(failure);
        };
        let trie = self.tokens.tok_trie();
        let opening = early_start.trim_start().as_bytes();
        latest.drain(..latest.len().saturating_sub(end.len().max(opening.len())));
        let before = latest.len();
        latest.extend(trie.token(token));
        // The end of the first `text` that this token completes.
        let end_of = |text: &[u8]| {
            (before + 1..=latest.len()).find(|&at| !text.is_empty() && latest[..at].ends_with(text))
        };

        let takes = |calls: &mut Matcher, tokens: &[u32]| {
            calls.try_consume_tokens(tokens).is_ok_and(|taken| taken == tokens.len())
        };
        early_calls.take_if(|calls| !takes(calls, &[token]));
        if let Some(at) = end_of(opening).filter(|_| early_calls.is_none()) {
            let tokens = trie.greedy_tokenize(&[early_start.as_bytes(), &latest[at..]].concat());
            let mut calls = self.matcher.clone();
            *early_calls = takes(&mut calls, &tokens).then_some(calls);
        }
        if end_of(end).is_some() {
            self.reasoning = None;
        }
        Ok(())
    }
}

fn failure(error: impl ToString) -> String {
    explain(&error.to_string())
}
