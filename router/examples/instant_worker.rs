//! A decode worker with no model, which answers at once, so that the router alone can be timed.
//! It takes the settings of `baton-decode`.

use std::{error::Error, process::ExitCode};

use baton_proto::{
    decode_server::{Decode, DecodeServer},
    worker_server::{Worker, WorkerServer},
    *,
};
use baton_service::{DECODE_PORT, Files, Sourced};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tonic::{Request, Response, Result, Status, transport::server::TcpIncoming};

#[derive(Clone)]
struct Instant(WorkerStatus);

fn main() -> ExitCode {
    baton_service::run(clap::Command::new("instant_worker"), 0, serve)
}

fn serve(settings: Sourced) -> Result<(), Box<dyn Error>> {
    let listener = baton_service::listen(&settings, DECODE_PORT, ("cluster-token", false))?;
    let worker = Instant(WorkerStatus {
        id: "instant".into(),
        role: Role::Decode.into(),
        max_context: 1 << 20,
        vocabulary: u32::MAX,
        page_tokens: 128,
        model_digest: settings.model.find(Files::WithoutWeights)?.digest().into(),
        ..WorkerStatus::default()
    });
    baton_service::runtime(1)?.block_on(async {
        let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?);
        let routes = (tonic::transport::Server::builder())
            .add_service(WorkerServer::new(worker.clone()))
            .add_service(DecodeServer::new(worker));
        Ok(routes.serve_with_incoming(incoming.with_nodelay(Some(true))).await?)
    })
}

#[tonic::async_trait]
impl Decode for Instant {
    type GenerateStream = BoxStream<'static, Result<GenerateReply>>;

    /// It repeats the token in the middle of the prompt.
    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>> {
        let GenerateRequest { prompt, max_tokens, sampling, .. } = request.into_inner();
        let token = prompt.get(prompt.len() / 2).copied().unwrap_or_default();
        let alternatives = sampling.and_then(|sampling| sampling.logprobs);
        let reply = move |count| {
            let finish = if count == max_tokens { Finish::Length } else { Finish::Unspecified };
            let logprob = alternatives.map(|_| -1.234_567);
            let alternative = |token| Alternative { token, logprob: -2.345_678 };
            let top = (0..alternatives.unwrap_or(0)).map(alternative).collect();
            Ok(GenerateReply { token, logprob, top, finish: finish.into(), ..Default::default() })
        };
        Ok(Response::new(stream::iter((1..=max_tokens).map(reply)).boxed()))
    }
}

#[tonic::async_trait]
impl Worker for Instant {
    type WatchCacheStream = BoxStream<'static, Result<CacheChanges>>;

    async fn get_status(&self, _: Request<StatusRequest>) -> Result<Response<WorkerStatus>> {
        Ok(Response::new(self.0.clone()))
    }

    async fn watch_cache(
        &self,
        _: Request<WatchCacheRequest>,
    ) -> Result<Response<Self::WatchCacheStream>> {
        let nothing = stream::iter([Ok(CacheChanges::default())]);
        Ok(Response::new(nothing.chain(stream::pending()).boxed()))
    }

    async fn get_metrics(&self, _: Request<MetricsRequest>) -> Result<Response<MetricsReply>> {
        Ok(Response::new(MetricsReply::default()))
    }

    async fn flush_cache(
        &self,
        _: Request<FlushCacheRequest>,
    ) -> Result<Response<FlushCacheReply>> {
        Ok(Response::new(FlushCacheReply {}))
    }

    async fn adjust(&self, _: Request<AdjustRequest>) -> Result<Response<AdjustReply>> {
        Err(Status::unimplemented("there is nothing to adjust"))
    }
}
