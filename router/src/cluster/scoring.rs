//! Teacher-forced passes, for prompt logprobs, spot checks and replays.

use std::sync::Arc;

use baton_proto::{
    GenerateReply, Role, ScoreRequest, WorkerStatus, check_client::CheckClient, describe,
};
use tonic::{Code, Status};

use super::{Assignment, Candidate, Cluster, JOB_TOKENS, Prompt};
use crate::error::ApiError;

const MOST_ATTEMPTS: usize = 4;

/// A worker that has been chosen for a pass.
pub struct Scorer(Assignment);

impl Cluster {
    /// Of the ready workers that fit, the one with the least to do. Prefill workers come first,
    /// since a pass would slow a decode worker's streams.
    pub fn scorer(
        &self,
        request: &ScoreRequest,
        fits: impl Fn(&WorkerStatus) -> bool,
    ) -> Option<Scorer> {
        let ScoreRequest { tokens, first, cache_salt, background, .. } = request;
        let known = tokens.iter().take(*first as usize).copied().collect();
        let mut prompt = Prompt::of(known, cache_salt, None);
        let workers = self.workers();
        let ready = workers.iter().filter_map(|worker| worker.assign());
        let with_work = ready.filter(|own| fits(&own.status)).map(|own| {
            let keys = prompt.keys(&own.status);
            let cached = Candidate::new(&own.status, &own.worker.cache_index.lock(), &keys, 0);
            (tokens.len() - cached.resumable_tokens, own)
        });
        let (work, mut chosen) = with_work.min_by_key(|(work, Assignment { worker, .. })| {
            (worker.role != Role::Prefill, worker.load().saturating_add(*work))
        })?;
        chosen.set_load(JOB_TOKENS + if *background { 0 } else { work });
        Some(Scorer(chosen))
    }

    /// Runs a pass that a client waits for, on further workers if one fails. Also gives the worker.
    pub async fn score(
        &self,
        request: &ScoreRequest,
        fits: impl Fn(&WorkerStatus) -> bool,
    ) -> Result<(Vec<GenerateReply>, Arc<WorkerStatus>), ApiError> {
        let mut last_failure = String::new();
        for _ in 0..MOST_ATTEMPTS {
            let scorer = self.when_ready(|| self.scorer(request, &fits)).await?;
            let failure = match scorer.score(request.clone()).await {
                Ok(scores) => return Ok((scores, scorer.status().clone())),
                Err(failure) => failure,
            };
            let why = describe(&failure);
            match failure.code() {
                Code::InvalidArgument | Code::OutOfRange => {
                    return Err(ApiError::field("prompt", why));
                }
                Code::ResourceExhausted => return Err(ApiError::Overloaded(why)),
                Code::DataLoss => return Err(ApiError::Failed(why)),
                _ => scorer.0.worker.suspect(),
            }
            last_failure = format!("{} was the last to fail: {why}", scorer.status().id);
        }
        Err(ApiError::Unavailable(last_failure))
    }
}

impl Scorer {
    pub fn status(&self) -> &Arc<WorkerStatus> {
        &self.0.status
    }

    /// Gives exactly one result for each token from `first` on.
    pub async fn score(&self, request: ScoreRequest) -> Result<Vec<GenerateReply>, Status> {
        let wanted = request.tokens.len().saturating_sub(request.first as usize);
        let pass = async {
            let mut client = CheckClient::new(self.0.worker.connection());
            let mut replies = client.score(request).await?.into_inner();
            let mut scores = Vec::with_capacity(wanted);
            while let Some(reply) = replies.message().await?.filter(|_| scores.len() <= wanted) {
                scores.extend(reply.tokens);
            }
            Some(scores)
                .filter(|scores| scores.len() == wanted)
                .ok_or_else(|| Status::unavailable("the pass gave too few or too many tokens"))
        };
        self.0.while_up(pass).await
    }
}
