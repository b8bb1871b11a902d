//! Compiles each grammar once, within limits, however many requests and choices have it.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    time::Duration,
};

use baton_engine::{Generation, TokenMask};
use baton_proto::Grammar;
use baton_worker::Worker;
use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, OwnedSemaphorePermit, Semaphore, oneshot},
    time::timeout,
};
use tonic::{Result, Status};

use crate::{grammar::GrammarMatcher, trial};

/// Trials run at a low priority, so several slow ones leave the processor to a quick one.
const MOST_TRIALS: usize = 8;
/// Threads that compile or compute first masks, beside the model's own.
const MOST_THREADS: usize = 4;
const TURN_PATIENCE: Duration = Duration::from_secs(30);
/// An agent sends the same tools with each turn.
const KEPT_GRAMMARS: usize = 16;

/// A matcher that has seen no token, or why there is none.
type Compiled = Arc<OnceCell<Result<Mutex<Matcher>, String>>>;

pub struct Compiler {
    worker: Arc<Worker>,
    /// Built at the first request that needs it, since that takes a while for a large vocabulary.
    factory: OnceLock<Result<ParserFactory, String>>,
    /// The latest first.
    kept: Mutex<VecDeque<(blake3::Hash, Compiled)>>,
    trials: Arc<Semaphore>,
    threads: Arc<Semaphore>,
}

impl Compiler {
    pub fn new(worker: Arc<Worker>) -> Arc<Self> {
        let [trials, threads] =
            [MOST_TRIALS, MOST_THREADS].map(|most| Arc::new(Semaphore::new(most)));
        Arc::new(Self { worker, factory: OnceLock::new(), kept: Mutex::default(), trials, threads })
    }

    pub async fn first_mask(
        self: &Arc<Self>,
        grammar: Grammar,
        generation: Generation,
    ) -> Result<TokenMask> {
        let compiled = self.entry(&grammar.lark, &generation.cache_salt);
        compiled.get_or_try_init(|| self.compile(grammar.lark.clone())).await?;
        self.on_a_thread(move || {
            let matcher = compiled.get().ok_or_else(|| Status::internal("the grammar is lost"))?;
            let matcher =
                matcher.as_ref().map_err(Status::failed_precondition)?.lock().deep_clone();
            let constraint = GrammarMatcher::new(matcher, grammar, &generation);
            constraint
                .and_then(|constraint| TokenMask::new(Box::new(constraint)))
                .map_err(Status::failed_precondition)
        })
        .await
    }

    /// Grammars are shared only within one `salt`, so that timing reveals nothing of another
    /// client's.
    fn entry(&self, lark: &str, salt: &str) -> Compiled {
        let key = blake3::keyed_hash(blake3::hash(salt.as_bytes()).as_bytes(), lark.as_bytes());
        let mut kept = self.kept.lock();
        let known = kept.iter().position(|(own, _)| *own == key).and_then(|at| kept.remove(at));
        let (_, compiled) = known.unwrap_or((key, Compiled::default()));
        kept.push_front((key, compiled.clone()));
        kept.truncate(KEPT_GRAMMARS);
        compiled
    }

    /// The outer error is the worker's, and the inner one the grammar's.
    async fn compile(self: &Arc<Self>, lark: String) -> Result<Result<Mutex<Matcher>, String>> {
        let turn = turn(&self.trials).await?;
        match trial::pass(&lark).await {
            Err(refusal) if refusal.code() == tonic::Code::FailedPrecondition => {
                return Ok(Err(refusal.message().into()));
            }
            other => other?,
        }
        drop(turn);
        let compiler = self.clone();
        self.on_a_thread(move || {
            let factory = compiler.factory.get_or_init(|| factory(&compiler.worker));
            let factory = factory.as_ref().map_err(Status::data_loss)?;
            let matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
            Ok(matcher.get_error().map_or(Ok(matcher.into()), |error| Err(explain(&error))))
        })
        .await
    }

    async fn on_a_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = turn(&self.threads).await?;
        let (answer, answered) = oneshot::channel();
        let thread =
            std::thread::Builder::new().name("grammar".into()).stack_size(trial::STACK_BYTES);
        let run = move || {
            let _turn = turn;
            let _ = answer.send(work());
        };
        thread.spawn(run).map_err(|error| Status::resource_exhausted(error.to_string()))?;
        answered.await.unwrap_or_else(|_| Err(Status::failed_precondition("the compiler failed")))
    }
}

async fn turn(turns: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit> {
    let turn =
        timeout(TURN_PATIENCE, turns.clone().acquire_owned()).await.ok().and_then(Result::ok);
    turn.ok_or_else(|| Status::resource_exhausted("too many grammars are being compiled"))
}

/// The grammar's own end token is one past the vocabulary, and stands for each request's.
fn factory(worker: &Worker) -> Result<ParserFactory, String> {
    let tokenizer = worker.model.tokenizer().ok_or("the model has no tokenizer")?;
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
    Ok(factory)
}

/// One of llguidance's errors, in one line that its client can act on.
pub fn explain(error: &str) -> String {
    let mut lines = error.lines().map(str::trim);
    let first = lines.next().unwrap_or_default();
    if first.contains("NoExtensionBias") {
        "no text can satisfy it, as when a schema only refers to itself".into()
    } else if first.contains("panic") {
        "it is too large for the grammar's compiler".into()
    } else if first.ends_with(':') {
        let cause = lines.find_map(|line| line.strip_prefix("error:"));
        format!("{first}{}", cause.unwrap_or_default())
    } else {
        first.into()
    }
}
