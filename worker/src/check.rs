//! The gRPC service with which a router scores tokens and examines a worker.

use std::sync::Arc;

use baton_engine::Scores;
use baton_proto::{DiagnoseRequest, Diagnosis, ScoreReply, ScoreRequest, check_server::Check};
use futures::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Result, Status};

use crate::{Worker, status_of, wire};

pub struct Checks(pub Arc<Worker>);

#[tonic::async_trait]
impl Check for Checks {
    type ScoreStream = BoxStream<'static, Result<ScoreReply>>;

    async fn score(&self, request: Request<ScoreRequest>) -> Result<Response<Self::ScoreStream>> {
        let mut request = request.into_inner();
        let request_id = std::mem::take(&mut request.request_id);
        let span = wire::span("score", &mut request.claim, &request_id);
        // A worker that is told to stop does not wait for background work.
        let call = Some(self.0.drain.admit()?).filter(|_| !request.background);
        let scores = self.0.engine.intake().score(&request_id, wire::scoring(request)?);
        let replies = scores.map_err(status_of)?.map(move |scores| {
            let _held = (&call, &span);
            let Scores { scores, .. } = scores.map_err(status_of)?;
            Ok(ScoreReply { tokens: scores.into_iter().map(wire::token).collect() })
        });
        Ok(Response::new(replies.boxed()))
    }

    async fn diagnose(&self, _: Request<DiagnoseRequest>) -> Result<Response<Diagnosis>> {
        // In a task of its own, a faulty worker empties its cache even if the router hangs up.
        let worker = self.0.clone();
        let diagnosis = tokio::spawn(async move { worker.diagnose().await }).await;
        diagnosis.map(Response::new).map_err(|error| Status::internal(error.to_string()))
    }
}
