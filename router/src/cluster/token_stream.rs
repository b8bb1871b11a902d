//! One reply's tokens, from whichever decode workers it takes to finish it.

use std::{collections::VecDeque, sync::Arc};

use baton_proto::{
    Claim, Dispute, Finish, GenerateReply, GenerateRequest, Sampling, WorkerStatus,
    decode_client::DecodeClient, describe,
};
use baton_records::{Capture, CheckKind, Drawn, Interjection, Order};
use tonic::{Code, Status, Streaming};

use super::{Assignment, Cluster, Course, JOB_TOKENS, Prompt};
use crate::{chat::note_loosened, error::ApiError};

/// How many attempts in a row may fail without a token. More would let one request kill every
/// worker again and again.
const MOST_FAILED_ATTEMPTS: u32 = 8;

/// What a reply needs besides its order. None of it changes a token.
#[derive(Clone, Default)]
pub struct Job {
    pub request_id: String,
    pub max_tokens: usize,
    pub logprobs: Option<u32>,
    pub cache_salt: String,
    pub session: Option<u64>,
    /// The ids of workers to keep off, if any other of their role is ready.
    pub avoid: Vec<String>,
    pub claim: Option<Claim>,
}

pub struct TokenStream {
    cluster: Cluster,
    job: Job,
    course: Course,
    /// Tokens that come next, whatever the model would have said.
    interjected: VecDeque<u32>,
    attempt: Attempt,
    failed_attempts: u32,
}

/// One `Generate` RPC to one decode worker.
struct Attempt {
    decode: Assignment,
    /// The prompt counts towards the prefill worker's load until the first token has come.
    prefill: Option<Assignment>,
    prefill_workers: Vec<String>,
    replies: Option<Streaming<GenerateReply>>,
}

impl Job {
    /// The request that continues `course`.
    fn request(&self, course: &Course, prefill_workers: Vec<String>) -> GenerateRequest {
        let Capture { order: Order { prompt, seed, rules }, reply } = &course.capture;
        let logprobs = self.logprobs;
        GenerateRequest {
            request_id: self.request_id.clone(),
            prompt: prompt.clone(),
            generated: Drawn::tokens(reply),
            max_tokens: self.max_tokens as u64,
            stop_tokens: rules.stop_tokens.clone(),
            sampling: Some(Sampling { seed: *seed, logprobs, ..rules.sampling.clone() }),
            prefill_workers,
            grammar: rules.grammar(course.is_grammar_loosened),
            cache_salt: self.cache_salt.clone(),
            claim: self.claim.clone(),
        }
    }
}

impl Attempt {
    async fn place(cluster: &Cluster, job: &Job, course: &Course) -> Result<Self, ApiError> {
        let Capture { order, reply } = &course.capture;
        let tokens = [&order.prompt[..], &Drawn::tokens(reply)].concat();
        let mut prompt = Prompt::of(tokens, &job.cache_salt, job.session);
        prompt.avoid.clone_from(&job.avoid);
        // Only a worker with the first one's fingerprint can continue a reply to the same bits.
        let fingerprint = course.authors.first().map(|first| &first.fingerprint);
        let mut decode = cluster.decode(&mut prompt, fingerprint).await?;
        let (prefill, prefill_workers) = cluster.prefill(&mut prompt, &mut decode);
        Ok(Self { decode: decode.assignment, prefill, prefill_workers, replies: None })
    }
}

impl TokenStream {
    /// Picks a worker. The work starts with the first call to [`Self::next`].
    pub async fn place(cluster: &Cluster, order: Order, job: Job) -> Result<Self, ApiError> {
        let capture = Capture { order, reply: Vec::new() };
        let mut course =
            Course { capture, cache_salt: job.cache_salt.clone(), ..Course::default() };
        let attempt = Attempt::place(cluster, &job, &course).await?;
        course.begin_leg(&attempt.decode.status);
        let interjected = VecDeque::new();
        Ok(Self { cluster: cluster.clone(), job, course, interjected, attempt, failed_attempts: 0 })
    }

    /// The worker that has the reply now.
    pub fn worker(&self) -> Arc<WorkerStatus> {
        self.attempt.decode.status.clone()
    }

    pub fn has_room_failed(&self) -> bool {
        self.course.legs.iter().any(|leg| leg.local_reason.as_deref() == Some("room_failed"))
    }

    /// For when the reply has ended, in whatever way.
    pub fn take_course(&mut self) -> Course {
        std::mem::take(&mut self.course)
    }

    /// Puts `tokens` next in the reply. The worker then goes on after them, from its cache.
    pub fn interject(&mut self, tokens: &[u32]) {
        let after_tokens = self.course.capture.reply.len();
        self.course.interjection = Some(Interjection { after_tokens, tokens: tokens.into() });
        self.attempt.replies = None;
        self.interjected.extend(tokens);
    }

    /// Must not be called after a token that finishes the reply, nor after an error.
    pub async fn next(&mut self) -> Result<GenerateReply, ApiError> {
        if let Some(token) = self.interjected.pop_front() {
            let reply = &mut self.course.capture.reply;
            reply.push(Drawn { token, ..Drawn::default() });
            let is_last = reply.len() >= self.job.max_tokens;
            let finish = if is_last { Finish::Length } else { Finish::Unspecified };
            return Ok(GenerateReply { token, finish: finish.into(), ..GenerateReply::default() });
        }
        loop {
            match self.next_from_this_worker().await {
                Ok(Some(token)) => return Ok(self.accept(token)),
                Ok(None) => {
                    metrics::counter!("baton_handovers_total").increment(1);
                    self.move_on("its worker is leaving".into()).await?;
                }
                Err(status) => self.fail_over(&status).await?,
            }
        }
    }

    fn accept(&mut self, mut token: GenerateReply) -> GenerateReply {
        // Cached tokens count only on the first token. After a failover they would include
        // generated ones.
        let Capture { order, reply } = &self.course.capture;
        let prompt_tokens = if reply.is_empty() { order.prompt.len() } else { 0 };
        token.cached_tokens = token.cached_tokens.min(prompt_tokens as u64);
        if let Some(origin) = token.origin.take() {
            let prefill = self.cluster.status_at(origin.prefill()).map(|own| own.id.clone());
            self.course.note_origin(*origin, prefill);
        }
        self.course.add(&token, &self.attempt.decode.status);
        self.attempt.decode.set_load(JOB_TOKENS);
        self.attempt.prefill = None;
        self.failed_attempts = 0;
        if token.finish() != Finish::Unspecified {
            self.attempt.replies = None;
        }
        token
    }

    /// `None` if the worker is leaving, and the reply is to move to another.
    async fn next_from_this_worker(&mut self) -> Result<Option<GenerateReply>, Status> {
        let Attempt { decode, prefill_workers, replies, .. } = &mut self.attempt;
        let replies = match replies {
            Some(replies) => replies,
            None => {
                let request = self.job.request(&self.course, std::mem::take(prefill_workers));
                let mut client = DecodeClient::new(decode.worker.connection());
                replies.insert(decode.while_up(client.generate(request)).await?.into_inner())
            }
        };
        tokio::select! {
            // The handover is checked first, since a worker that is ahead of its client always has
            // a token ready.
            biased;
            () = self.cluster.wait_for_replacement(decode) => Ok(None),
            reply = decode.while_up(replies.message()) => {
                reply?.map(Some).ok_or_else(|| Status::unavailable("the reply ended early"))
            }
        }
    }

    /// Moves the reply to another worker, unless `failure` would recur there.
    async fn fail_over(&mut self, failure: &Status) -> Result<(), ApiError> {
        let id = self.worker().id.clone();
        let why = describe(failure);
        match failure.code() {
            Code::InvalidArgument | Code::OutOfRange => return Err(ApiError::field("prompt", why)),
            Code::FailedPrecondition => return self.loosen_grammar(why).await,
            Code::ResourceExhausted => return Err(ApiError::Overloaded(why)),
            Code::DataLoss if self.cluster.finds_fault(self.worker()).await => {}
            Code::DataLoss => return Err(ApiError::Failed(why)),
            // The worker gave up on a reply that its client was slow to read.
            Code::Aborted => {}
            _ => match Dispute::of(failure) {
                Some(dispute) => self.settle(dispute).await,
                None => self.attempt.decode.worker.suspect(),
            },
        }
        self.failed_attempts += 1;
        if self.failed_attempts >= MOST_FAILED_ATTEMPTS {
            return Err(ApiError::Unavailable(format!("{id} was the last to fail: {why}")));
        }
        let is_refusal =
            failure.code() == Code::Unavailable && failure.message() == baton_proto::DRAINING;
        metrics::counter!(if is_refusal {
            "baton_handovers_total"
        } else {
            "baton_failovers_total"
        })
        .increment(1);
        self.course.failovers += usize::from(!is_refusal);
        self.move_on(why).await
    }

    async fn settle(&mut self, Dispute { prefill, page }: Dispute) {
        self.attempt.prefill = None;
        let workers = [self.worker()].into_iter().chain(self.cluster.status_at(&prefill)).collect();
        let detail = format!("they have page {page} of the prompt with different CRCs");
        self.cluster.investigate(&self.job.request_id, CheckKind::Pages, workers, detail).await;
    }

    /// A schema that is not strict must not fail its request, so it is held only to its types.
    async fn loosen_grammar(&mut self, why: String) -> Result<(), ApiError> {
        let Course { capture: Capture { order, reply }, is_grammar_loosened, .. } = &self.course;
        if *is_grammar_loosened || !reply.is_empty() || !order.rules.can_be_loosened() {
            return Err(ApiError::Grammar(why));
        }
        note_loosened(&why);
        self.course.is_grammar_loosened = true;
        // The worker's words may quote the schema, which the request log must not have.
        self.place_again("its grammar was refused".into()).await
    }

    async fn move_on(&mut self, why: String) -> Result<(), ApiError> {
        let from = self.worker().id.clone();
        self.place_again(why.clone()).await?;
        let to = &self.attempt.decode.status.id;
        tracing::warn!(request_id = self.job.request_id, from, to, why, "a reply moves");
        Ok(())
    }

    async fn place_again(&mut self, why: String) -> Result<(), ApiError> {
        self.attempt.prefill = None;
        self.attempt.replies = None;
        self.course.end_leg(why);
        self.attempt = Attempt::place(&self.cluster, &self.job, &self.course).await?;
        self.course.begin_leg(&self.attempt.decode.status);
        Ok(())
    }
}
