//! One reply's tokens, from whichever decode workers it takes to finish it.

use std::{collections::VecDeque, sync::Arc};

use baton_proto::{Finish, GenerateReply, GenerateRequest, decode_client::DecodeClient, describe};
use tonic::{Code, Status, Streaming};

use super::{Assignment, Cluster, Fingerprint, JOB_TOKENS, Prompt};
use crate::{chat::note_loosened, error::ApiError};

/// How many attempts in a row may fail without a token. More would let one request kill every
/// worker again and again.
const MOST_FAILED_ATTEMPTS: u32 = 8;

pub struct TokenStream {
    cluster: Cluster,
    /// `generated` grows, so this is always the request that continues the reply.
    request: GenerateRequest,
    /// The fingerprint of the worker that gave the first token. Only a worker with the same one can
    /// continue the reply to the same bits.
    fingerprint: Option<Fingerprint>,
    /// What stands in for the request's grammar if a worker refuses that.
    loose_grammar: Option<Arc<str>>,
    /// Tokens that come next, whatever the model would have said.
    interjected: VecDeque<u32>,
    session: Option<u64>,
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

impl Attempt {
    async fn place(
        cluster: &Cluster,
        mut prompt: Prompt,
        fingerprint: Option<&Fingerprint>,
    ) -> Result<Self, ApiError> {
        let decode = cluster.decode(&mut prompt, fingerprint).await?;
        let (prefill, prefill_workers) = cluster.prefill(&mut prompt, &decode);
        Ok(Self { decode: decode.assignment, prefill, prefill_workers, replies: None })
    }
}

impl TokenStream {
    /// Picks a worker. The work starts with the first call to [`Self::next`].
    pub async fn place(
        cluster: &Cluster,
        request: GenerateRequest,
        loose_grammar: Option<Arc<str>>,
        session: Option<u64>,
    ) -> Result<Self, ApiError> {
        let attempt = Attempt::place(cluster, Prompt::new(&request, session), None).await?;
        Ok(Self {
            cluster: cluster.clone(),
            request,
            fingerprint: None,
            loose_grammar,
            interjected: VecDeque::new(),
            session,
            attempt,
            failed_attempts: 0,
        })
    }

    /// The worker that has the reply now.
    pub fn worker(&self) -> Arc<baton_proto::WorkerStatus> {
        self.attempt.decode.status.clone()
    }

    /// Puts `tokens` next in the reply. The worker then goes on after them, from its cache.
    pub fn interject(&mut self, tokens: &[u32]) {
        self.attempt.replies = None;
        self.interjected.extend(tokens);
    }

    /// Must not be called after a token that finishes the reply, nor after an error.
    pub async fn next(&mut self) -> Result<GenerateReply, ApiError> {
        if let Some(token) = self.interjected.pop_front() {
            self.request.generated.push(token);
            let is_last = self.request.generated.len() as u64 >= self.request.max_tokens;
            let finish = if is_last { Finish::Length } else { Finish::Unspecified };
            return Ok(GenerateReply { token, finish: finish.into(), ..GenerateReply::default() });
        }
        loop {
            let Some(result) = self.next_from_this_worker().await.transpose() else {
                metrics::counter!("baton_handovers_total").increment(1);
                self.place_again("its worker is leaving").await?;
                continue;
            };
            match result {
                Ok(mut reply) => {
                    // Cached tokens count only on the first token. After a failover they would
                    // include generated ones.
                    let prompt_tokens = if self.request.generated.is_empty() {
                        self.request.prompt.len()
                    } else {
                        0
                    };
                    reply.cached_tokens = reply.cached_tokens.min(prompt_tokens as u64);
                    self.attempt.decode.set_load(JOB_TOKENS);
                    let status = &self.attempt.decode.status;
                    self.fingerprint.get_or_insert_with(|| status.fingerprint.clone());
                    self.attempt.prefill = None;
                    self.failed_attempts = 0;
                    self.request.generated.push(reply.token);
                    if reply.finish() != Finish::Unspecified {
                        self.attempt.replies = None;
                    }
                    return Ok(reply);
                }
                Err(status) => self.fail_over(&status).await?,
            }
        }
    }

    /// `None` if the worker is leaving, and the reply is to move to another.
    async fn next_from_this_worker(&mut self) -> Result<Option<GenerateReply>, Status> {
        let Attempt { decode, prefill_workers, replies, .. } = &mut self.attempt;
        let replies = match replies {
            Some(replies) => replies,
            None => {
                let request = GenerateRequest {
                    prefill_workers: std::mem::take(prefill_workers),
                    ..self.request.clone()
                };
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
            Code::DataLoss => return Err(ApiError::Failed(why)),
            // The worker gave up on a reply that its client was slow to read.
            Code::Aborted => {}
            _ => self.attempt.decode.worker.suspect(),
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
        self.place_again(&why).await
    }

    /// A schema that is not strict must not fail its request, so it is held only to its types.
    async fn loosen_grammar(&mut self, why: String) -> Result<(), ApiError> {
        let has_begun = !self.request.generated.is_empty();
        match (&mut self.request.grammar, self.loose_grammar.take()) {
            (Some(grammar), Some(loose)) if !has_begun && grammar.lark != *loose => {
                note_loosened(&why);
                grammar.lark = loose.to_string();
                self.attempt.replies = None;
                let prompt = Prompt::new(&self.request, self.session);
                self.attempt = Attempt::place(&self.cluster, prompt, None).await?;
                Ok(())
            }
            _ => Err(ApiError::Grammar(why)),
        }
    }

    async fn place_again(&mut self, why: &str) -> Result<(), ApiError> {
        self.attempt.prefill = None;
        self.attempt.replies = None;
        let from = self.worker().id.clone();
        let prompt = Prompt::new(&self.request, self.session);
        self.attempt = Attempt::place(&self.cluster, prompt, self.fingerprint.as_ref()).await?;
        let request_id = &self.request.request_id;
        let to = &self.attempt.decode.status.id;
        tracing::warn!(request_id, from, to, why, "a reply moves");
        Ok(())
    }
}
