//! One reply's tokens, from whichever decode workers it takes to finish it.

use std::sync::Arc;

use baton_proto::{Finish, GenerateReply, GenerateRequest, decode_client::DecodeClient, describe};
use tonic::{Code, Status, Streaming};

use super::{Cluster, Fingerprint, JOB_TOKENS, Lease, Prompt};
use crate::error::ApiError;

/// Calls in a row that may fail without a token. More would let one request kill every worker
/// again and again.
const MOST_FRUITLESS_CALLS: u32 = 8;

pub struct Generation {
    cluster: Cluster,
    /// `generated` grows, so this is always the request that continues the reply.
    request: GenerateRequest,
    /// That of the worker that gave the first token. Only its like gives the same reply.
    fingerprint: Option<Fingerprint>,
    session: Option<u64>,
    call: Call,
    fruitless_calls: u32,
}

struct Call {
    decode: Lease,
    /// Held until the first token.
    prefill: Option<Lease>,
    prefill_workers: Vec<String>,
    replies: Option<Streaming<GenerateReply>>,
}

impl Call {
    async fn place(
        cluster: &Cluster,
        mut prompt: Prompt,
        fingerprint: Option<&Fingerprint>,
    ) -> Result<Self, ApiError> {
        let decode = cluster.decode(&mut prompt, fingerprint).await?;
        let (prefill, prefill_workers) = cluster.prefill(&mut prompt, &decode);
        Ok(Self { decode: decode.lease, prefill, prefill_workers, replies: None })
    }
}

impl Generation {
    /// Picks a worker. The work starts with the first call to [`Self::next`].
    pub async fn place(
        cluster: &Cluster,
        request: GenerateRequest,
        session: Option<u64>,
    ) -> Result<Self, ApiError> {
        let call = Call::place(cluster, Prompt::new(&request, session), None).await?;
        Ok(Self {
            cluster: cluster.clone(),
            request,
            fingerprint: None,
            session,
            call,
            fruitless_calls: 0,
        })
    }

    /// The worker that has the reply now.
    pub fn worker(&self) -> Arc<baton_proto::WorkerStatus> {
        self.call.decode.status.clone()
    }

    /// Must not be called after a token that finishes the reply, nor after an error.
    pub async fn next(&mut self) -> Result<GenerateReply, ApiError> {
        loop {
            let Some(result) = self.next_from_this_worker().await.transpose() else {
                metrics::counter!("baton_handovers_total").increment(1);
                self.place_again("its worker is leaving").await?;
                continue;
            };
            match result {
                Ok(mut reply) => {
                    // Only the first token tells of the prompt alone.
                    let told = if self.request.generated.is_empty() {
                        self.request.prompt.len()
                    } else {
                        0
                    };
                    reply.cached_tokens = reply.cached_tokens.min(told as u64);
                    self.call.decode.set_load(JOB_TOKENS);
                    let status = &self.call.decode.status;
                    self.fingerprint.get_or_insert_with(|| status.fingerprint.clone());
                    (self.call.prefill, self.fruitless_calls) = (None, 0);
                    self.request.generated.push(reply.token);
                    if reply.finish() != Finish::Unspecified {
                        self.call.replies = None;
                    }
                    return Ok(reply);
                }
                Err(status) => self.move_on(&status).await?,
            }
        }
    }

    /// `None` if the reply is to move.
    async fn next_from_this_worker(&mut self) -> Result<Option<GenerateReply>, Status> {
        let Call { decode, prefill_workers, replies, .. } = &mut self.call;
        let replies = match replies {
            Some(replies) => replies,
            None => {
                let request = GenerateRequest {
                    prefill_workers: std::mem::take(prefill_workers),
                    ..self.request.clone()
                };
                let mut client = DecodeClient::new(decode.member.connection());
                replies.insert(decode.while_up(client.generate(request)).await?.into_inner())
            }
        };
        tokio::select! {
            // A worker that is ahead of its client always has a token ready.
            biased;
            () = self.cluster.relief(decode) => Ok(None),
            reply = decode.while_up(replies.message()) => {
                reply?.map(Some).ok_or_else(|| Status::unavailable("the reply ended early"))
            }
        }
    }

    /// Finds a worker to go on with, unless `failure` would only come again.
    async fn move_on(&mut self, failure: &Status) -> Result<(), ApiError> {
        let (worker, why) = (self.worker().id.clone(), describe(failure));
        match failure.code() {
            Code::InvalidArgument | Code::OutOfRange => return Err(ApiError::field("prompt", why)),
            Code::FailedPrecondition => return Err(ApiError::Grammar(why)),
            Code::ResourceExhausted => return Err(ApiError::Overloaded(why)),
            Code::DataLoss => return Err(ApiError::Failed(why)),
            // The worker gave up on a reply that its client was slow to read.
            Code::Aborted => {}
            _ => self.call.decode.member.suspect(),
        }
        self.fruitless_calls += 1;
        if self.fruitless_calls >= MOST_FRUITLESS_CALLS {
            return Err(ApiError::Unavailable(format!("{worker} was the last to fail: {why}")));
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

    async fn place_again(&mut self, why: &str) -> Result<(), ApiError> {
        (self.call.prefill, self.call.replies) = (None, None);
        let (from, prompt) = (self.worker().id.clone(), Prompt::new(&self.request, self.session));
        self.call = Call::place(&self.cluster, prompt, self.fingerprint.as_ref()).await?;
        let (request_id, to) = (&self.request.request_id, &self.call.decode.status.id);
        tracing::warn!(request_id, from, to, why, "a reply moves");
        Ok(())
    }
}
