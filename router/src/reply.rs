//! The validated request that every API produces, and the stream of deltas that answers it.

use std::{collections::HashSet, sync::Arc, task::Poll, time::Instant};

use baton_parse::ParseEvent;
use baton_proto::{Finish, GenerateReply, Sampling, WorkerStatus};
use baton_records::{Order, Rules};
use futures::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};

use crate::{
    Router,
    admission::AdmissionPermit,
    chat::Constraint,
    cluster::{Job, TokenStream},
    error::ApiError,
    keys::Key,
    latency::Latency,
    output::{OutputProcessor, OutputRules},
    proof::{EndedChoice, Trail},
    text::Utf8Decoder,
};

/// A request whose token ids are all in the vocabulary, and whose prompts each leave space in the
/// context for a token.
pub struct ValidRequest {
    pub prompts: Vec<Vec<u32>>,
    pub choices_per_prompt: usize,
    pub max_tokens: usize,
    pub context: usize,
    pub sampling: Sampling,
    pub stop_tokens: Vec<u32>,
    pub constraint: Option<Constraint>,
    /// `off` if the model is not to think, and `None` if the prompt is no conversation.
    pub reasoning_effort: Option<String>,
    pub thinking_budget: Option<ThinkingBudget>,
    /// The tools whose calls the client wants as free text.
    pub custom_tools: HashSet<String>,
    pub tools_in_namespaces: HashSet<String>,
    pub rules: OutputRules,
    pub skips_special_tokens: bool,
    /// The reply is a new text rather than the rest of its prompt, so a leading SentencePiece space
    /// is dropped.
    pub starts_text: bool,
}

#[derive(Clone)]
pub struct ThinkingBudget {
    pub tokens: usize,
    /// The tokens that end the reasoning.
    pub closing: Vec<u32>,
}

/// The fields of a request that affect prefix caching, placement and order, but never the reply.
#[derive(Default)]
pub struct Affinity {
    pub cache_salt: String,
    /// A hash of the name of its session, which is a hint for placement and nothing more.
    pub session: Option<u64>,
    pub priority: Option<i32>,
}

/// One token of one choice.
pub struct Delta {
    pub choice: usize,
    pub token: GenerateReply,
    /// What the parser made of the token. It is empty while text is held back.
    pub events: Vec<ParseEvent>,
    pub is_reasoning: bool,
    pub finish_reason: Option<FinishReason>,
    pub worker: Arc<WorkerStatus>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum FinishReason {
    Stop,
    StopString(String),
    Length,
    /// The model stopped after complete tool calls.
    Calls,
}

impl FinishReason {
    /// As OpenAI's API spells it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Stop | Self::StopString(_) => "stop",
            Self::Length => "length",
            Self::Calls => "tool_calls",
        }
    }
}

pub struct Reply {
    /// The decode worker on which the first choice was placed.
    pub worker: Option<Arc<WorkerStatus>>,
    /// The tokens of all choices, as they come. Dropping the stream cancels their work.
    pub deltas: BoxStream<'static, Result<Delta, ApiError>>,
}

struct Choice {
    router: Arc<Router>,
    key: Arc<Key>,
    trail: Trail,
    index: usize,
    /// Usage counts each prompt once.
    is_first_of_prompt: bool,
    tokens: TokenStream,
    utf8: Utf8Decoder,
    processor: OutputProcessor,
    grammar_field: &'static str,
    /// Its `tokens` count down as the model reasons.
    thinking_budget: Option<ThinkingBudget>,
    skips_special_tokens: bool,
    /// A capture has logprobs even if the client wants none.
    shows_logprobs: bool,
    at_start_of_text: bool,
    finish_reason: Option<FinishReason>,
    began: Instant,
    last_token: Option<Instant>,
    _permit: AdmissionPermit,
}

impl ValidRequest {
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(Vec::len).sum()
    }

    /// About the memory that its choices take: each has a copy of its prompt and its grammars, and
    /// a message that is made of them.
    pub fn held_bytes(&self) -> usize {
        let prompts: usize = self.prompts.iter().map(|prompt| size_of_val(&prompt[..])).sum();
        let grammar =
            self.constraint.as_ref().map_or(0, |Constraint { grammar, loose, .. }| {
                2 * grammar.lark.len() + loose.as_ref().map_or(0, String::len)
            });
        prompts
            + self.rules.parser.tools.values().map(|tool| tool.footprint()).sum::<usize>()
            + 2 * prompts * self.choices_per_prompt
            + grammar * self.choices()
    }

    /// Places each choice on a decode worker. The RPCs are sent when the reply is first polled.
    /// `permit` covers the first choice, and each further one must be admitted too.
    pub async fn start(
        &self,
        router: &Arc<Router>,
        trail: &Trail,
        key: &Arc<Key>,
        Affinity { cache_salt, session, priority }: Affinity,
        permit: AdmissionPermit,
    ) -> Result<Reply, ApiError> {
        let (most, choices) = (router.places_for_one_key(), self.choices());
        if choices > most {
            let rule =
                format!("may give at most {most} choices on this cluster, and gives {choices}");
            return Err(ApiError::field("n", rule));
        }
        let request = permit.request.clone();
        let more = (1..self.choices()).map(|_| router.admit(key, request.clone()));
        let permits = [Ok(permit)].into_iter().chain(more).collect::<Result<Vec<_>, _>>()?;
        let request_id = trail.request_id();
        let captured_logprobs = router.cluster.recorder().keeps_captures().then_some(0);
        let mut choices = Vec::new();
        for (index, permit) in permits.into_iter().enumerate() {
            // Placing hashes the whole prompt, so other requests get their turns in between.
            if index > 0 {
                tokio::task::yield_now().await;
            }
            let order = self.order(index);
            let job = Job {
                request_id: request_id.clone(),
                max_tokens: self.max_tokens.min(self.context - order.prompt.len()),
                logprobs: self.sampling.logprobs.or(captured_logprobs),
                cache_salt: cache_salt.clone(),
                session,
                avoid: Vec::new(),
                claim: Some(key.claim(priority, trail.traceparent())),
            };
            choices.push(Choice {
                is_first_of_prompt: index.is_multiple_of(self.choices_per_prompt),
                router: router.clone(),
                key: key.clone(),
                trail: trail.clone(),
                index,
                began: Instant::now(),
                tokens: TokenStream::place(&router.cluster, order, job).await?,
                utf8: Utf8Decoder::default(),
                processor: OutputProcessor::new(self.rules.clone()),
                grammar_field: self.constraint.as_ref().map_or("", |constraint| constraint.field),
                thinking_budget: self.thinking_budget.clone(),
                skips_special_tokens: self.skips_special_tokens,
                at_start_of_text: self.starts_text,
                shows_logprobs: self.sampling.logprobs.is_some(),
                finish_reason: None,
                last_token: None,
                _permit: permit,
            });
        }
        let tokens = self.prompt_tokens() as u64;
        metrics::counter!("baton_prompt_tokens_total").increment(tokens);
        key.spend(tokens as f64);
        let worker = choices.first().map(|choice| choice.tokens.worker());
        let decode = worker.as_ref().map(|worker| &worker.id);
        tracing::info!(
            request_id,
            prompt_tokens = tokens,
            choices = choices.len(),
            decode,
            "placed"
        );
        let mut deltas = stream::select_all(choices.into_iter().map(deltas));
        let mut cancelled = Box::pin(trail.cancelled().fuse());
        let deltas = stream::poll_fn(move |context| match deltas.poll_next_unpin(context) {
            Poll::Ready(None) => Poll::Ready(None),
            delta => match cancelled.poll_unpin(context) {
                Poll::Ready(error) => Poll::Ready(Some(Err(error))),
                Poll::Pending => delta,
            },
        });
        Ok(Reply { worker, deltas: deltas.boxed() })
    }

    pub fn order(&self, choice: usize) -> Order {
        let prompt = self.prompts[choice / self.choices_per_prompt].clone();
        // Each choice has a seed of its own. With a stride of 1, the second choice of seed n would
        // be the first choice of seed n + 1.
        let offset =
            ((choice % self.choices_per_prompt) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let rules = Rules {
            sampling: Sampling { seed: 0, logprobs: None, ..self.sampling.clone() },
            stop_tokens: self.stop_tokens.clone(),
            grammar: self.constraint.as_ref().map(|own| own.grammar.clone()),
            loose_grammar: self.constraint.as_ref().and_then(|own| own.loose.clone()),
        };
        Order { prompt, seed: self.sampling.seed.wrapping_add(offset), rules }
    }
}

fn deltas(choice: Choice) -> BoxStream<'static, Result<Delta, ApiError>> {
    let step = |choice: Option<Choice>| async move {
        let mut choice = choice?;
        let delta = choice.tokens.next().await.map(|token| choice.read(token));
        let delta = delta.map_err(|error| match error {
            ApiError::Grammar(why) => {
                ApiError::field(choice.grammar_field, format!("cannot be enforced: {why}"))
            }
            other => other,
        });
        let goes_on = delta.as_ref().is_ok_and(|delta| delta.finish_reason.is_none());
        Some((delta, goes_on.then_some(choice)))
    };
    stream::unfold(Some(choice), step).boxed()
}

impl Choice {
    fn read(&mut self, mut token: GenerateReply) -> Delta {
        token.cached_tokens *= u64::from(self.is_first_of_prompt);
        token.logprob = token.logprob.filter(|_| self.shows_logprobs);
        self.measure(token.cached_tokens);
        let vocabulary = &self.router.model.vocabulary;
        let finish = token.finish();
        let hidden = self.skips_special_tokens && vocabulary.tokens.is_special(token.token);
        let mut decoded = self.utf8.push(if finish == Finish::Stop || hidden {
            &[]
        } else if std::mem::take(&mut self.at_start_of_text) {
            vocabulary.tokens.first_bytes(token.token)
        } else {
            vocabulary.tokens.bytes(token.token)
        });
        if finish != Finish::Unspecified {
            decoded += &self.utf8.finish();
        }

        let is_reasoning = self.processor.is_reasoning();
        let (events, finish_reason) = self.processor.read(
            &decoded,
            match finish {
                Finish::Stop => Some(FinishReason::Stop),
                Finish::Length => Some(FinishReason::Length),
                Finish::Unspecified => None,
            },
        );
        if is_reasoning && finish_reason.is_none() {
            self.spend_thinking_budget();
        }
        self.finish_reason.clone_from(&finish_reason);
        Delta {
            choice: self.index,
            token,
            events,
            is_reasoning,
            finish_reason,
            worker: self.tokens.worker(),
        }
    }

    fn spend_thinking_budget(&mut self) {
        let Some(budget) = &mut self.thinking_budget else { return };
        budget.tokens = budget.tokens.saturating_sub(1);
        if budget.tokens == 0
            && self.processor.can_end_reasoning()
            && self.utf8.is_between_characters()
        {
            self.tokens.interject(&budget.closing);
            self.thinking_budget = None;
        }
    }

    fn measure(&mut self, cached_tokens: u64) {
        if self.last_token.is_none() {
            self.trail.note_first_token(cached_tokens as usize, self.tokens.has_room_failed());
            self.key.spend(-(cached_tokens as f64));
            metrics::counter!("baton_cached_prompt_tokens_total").increment(cached_tokens);
        }
        let (name, kind, since) = match self.last_token.replace(Instant::now()) {
            Some(last) => ("baton_inter_token_seconds", Latency::TokenGap, last),
            None => ("baton_time_to_first_token_seconds", Latency::FirstToken, self.began),
        };
        metrics::histogram!(name).record(since.elapsed());
        self.router.latencies.record(kind, since.elapsed());
        metrics::counter!("baton_generated_tokens_total").increment(1);
        self.trail.note_token();
        self.key.spend(1.0);
    }
}

impl Drop for Choice {
    fn drop(&mut self) {
        self.trail.note_choice(EndedChoice {
            index: self.index,
            finish_reason: self.finish_reason.take(),
            slips: std::mem::take(&mut self.processor.slips),
            course: self.tokens.take_course(),
        });
    }
}
