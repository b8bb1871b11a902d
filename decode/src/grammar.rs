//! Holds a reply to its grammar. The state follows from the tokens alone, so any worker can go on.

use std::sync::{Arc, OnceLock};

use baton_engine::{Constraint, Generation, TokenMask};
use baton_proto::Grammar;
use baton_worker::Worker;
use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use tonic::{Result, Status};

/// Built at the first request that needs it, since that takes a while for a large vocabulary.
#[derive(Default)]
pub struct Compiler(OnceLock<Result<(ParserFactory, TokEnv), String>>);

#[derive(Clone)]
struct GrammarMatcher {
    matcher: Matcher,
    tokens: TokEnv,
    stop_tokens: Vec<u32>,
    /// Until it has come: the text after which the grammar applies, and the latest bytes.
    awaited: Option<(Vec<u8>, Vec<u8>)>,
}

impl Compiler {
    /// Compiles `grammar`. This may take long, and should have a thread of its own.
    pub fn first_mask(
        &self,
        worker: &Worker,
        grammar: Grammar,
        generation: &Generation,
    ) -> Result<TokenMask> {
        let (factory, tokens) =
            self.0.get_or_init(|| prepare(worker)).as_ref().map_err(Status::data_loss)?;
        let matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar.lark)));
        let awaited = grammar
            .starts_after
            .filter(|text| !text.is_empty())
            .map(|text| (text.into(), Vec::new()));
        let mut constraint = GrammarMatcher {
            matcher,
            tokens: tokens.clone(),
            stop_tokens: generation.stop_tokens.clone(),
            awaited,
        };
        let refused = |problem: String| {
            Status::failed_precondition(problem.lines().next().unwrap_or_default())
        };
        constraint.matcher.get_error().map_or(Ok(()), Err).map_err(refused)?;
        generation
            .generated
            .iter()
            .try_for_each(|&token| constraint.observe(token))
            .map_err(refused)?;
        TokenMask::new(Box::new(constraint)).map_err(Status::failed_precondition)
    }
}

/// The grammar's own end token is one past the vocabulary, and stands for each request's.
fn prepare(worker: &Worker) -> Result<(ParserFactory, TokEnv), String> {
    let tokenizer = worker.model.read("tokenizer.json").map_err(|error| error.to_string())?;
    let tokenizer = tokenizer.parse().map_err(|error| format!("tokenizer.json: {error}"))?;
    let mut words = llguidance::token_bytes_from_tokenizer_json(&tokenizer)
        .map_err(|error| error.to_string())?;
    let end = worker.engine.bounds().vocabulary;
    words.resize(end, Vec::new());
    words.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<end>"].concat());
    let trie = TokTrie::from(&TokRxInfo::new(end as u32 + 1, end as u32), &words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok((factory, tokens))
}

impl Constraint for GrammarMatcher {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        let trie = self.tokens.tok_trie();
        let (mut mask, may_stop) = if self.awaited.is_some() {
            (trie.alloc_token_set().negated(), false)
        } else {
            let mask = self.matcher.compute_mask_or_eos().map_err(|error| error.to_string())?;
            let may_stop = mask.is_allowed(trie.eos_token());
            (mask, may_stop)
        };
        mask.disallow_token(trie.eos_token());
        self.stop_tokens
            .iter()
            .filter(|&&token| token < trie.eos_token())
            .for_each(|&token| mask.set(token as usize, may_stop));
        if mask.is_zero() { Err("it allows no token".into()) } else { Ok(mask.as_slice().into()) }
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn observe(&mut self, token: u32) -> Result<(), String> {
        let Some((awaited, latest)) = &mut self.awaited else {
            return self.matcher.consume_token(token).map_err(|error| error.to_string());
        };
        latest.drain(..latest.len().saturating_sub(awaited.len()));
        latest.extend(self.tokens.tok_trie().token(token));
        if latest.windows(awaited.len()).any(|window| window == awaited) {
            self.awaited = None;
        }
        Ok(())
    }
}
