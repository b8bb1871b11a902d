//! `POST /replay`: computes a reply again from its order, with no page from any cache.

use std::{convert::Infallible, sync::Arc};

use axum::response::{
    IntoResponse, Response, Sse,
    sse::{Event, KeepAlive},
};
use baton_proto::{
    Finish, GenerateReply, Sampling, ScoreRequest, WorkerStatus, score_request::Kind,
};
use baton_records::{Drawn, Order, Replay, ReplayEvent};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde_json::json;

use super::{body::Admitted, error_body, respond::KEEP_ALIVE};
use crate::{
    cluster::{Cluster, Job, TokenStream},
    error::ApiError,
};

type Tokens = BoxStream<'static, Result<(GenerateReply, Arc<WorkerStatus>), ApiError>>;

pub async fn replay(mut request: Admitted) -> Result<Response, ApiError> {
    let mut replay: Replay = request.parse()?;
    let cluster = request.router.cluster.clone();
    cluster.limits()?.check_prompt("order", replay.order.prompt.len())?;
    let job = Job {
        request_id: request.trail.request_id(),
        max_tokens: replay.max_tokens,
        logprobs: Some(0),
        cache_salt: format!("{:032x}", rand::random::<u128>()),
        session: None,
        avoid: std::mem::take(&mut replay.avoid),
        claim: None,
    };
    let tokens = match replay.forced {
        Some(reply) => forced(cluster, replay.order, reply, job),
        None => generated(&cluster, replay, job).await?,
    };
    let data = tokens.map(move |token| {
        let _admitted = &request;
        token.map_or_else(
            |error| error_body(&error),
            |(token, worker)| {
                let system_fingerprint = worker.system_fingerprint();
                json!(ReplayEvent {
                    drawn: Drawn::from(&token),
                    worker: worker.id.clone(),
                    system_fingerprint
                })
            },
        )
    });
    let data = data.map(|data| data.to_string()).chain(stream::iter(["[DONE]".into()]));
    let events = data.map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    Ok(Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE)).into_response())
}

async fn generated(cluster: &Cluster, replay: Replay, job: Job) -> Result<Tokens, ApiError> {
    let tokens = TokenStream::place(cluster, replay.order, job).await?;
    let interjection = Arc::new(replay.interjection);
    let step = move |state: Option<(TokenStream, usize)>| {
        let interjection = interjection.clone();
        async move {
            let Some((mut tokens, given)) = state else { return Ok(None) };
            if let Some(due) = interjection.iter().find(|own| own.after_tokens == given) {
                tokens.interject(&due.tokens);
            }
            let token = tokens.next().await?;
            let goes_on = token.finish() == Finish::Unspecified;
            Ok(Some(((token, tokens.worker()), goes_on.then_some((tokens, given + 1)))))
        }
    };
    Ok(stream::try_unfold(Some((tokens, 0)), step).boxed())
}

/// It has no tokens if every worker that is ready is to be avoided.
fn forced(
    cluster: Cluster,
    Order { prompt, seed, rules }: Order,
    reply: Vec<u32>,
    job: Job,
) -> Tokens {
    let pass = ScoreRequest {
        request_id: job.request_id,
        first: prompt.len() as u64,
        tokens: [prompt, reply].concat(),
        cache_salt: job.cache_salt,
        kind: Some(Kind::Sampling(Sampling { seed, logprobs: job.logprobs, ..rules.sampling })),
        background: false,
        claim: None,
    };
    let scored = async move {
        let is_other = |worker: &WorkerStatus| !job.avoid.contains(&worker.id);
        if cluster.scorer(&pass, is_other).is_none() {
            return Ok(stream::empty().boxed());
        }
        let (tokens, worker) = cluster.score(&pass, is_other).await?;
        Ok::<_, ApiError>(stream::iter(tokens).map(move |own| Ok((own, worker.clone()))).boxed())
    };
    stream::once(scored).try_flatten().boxed()
}
