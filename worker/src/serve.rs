//! A worker's `main`.

use std::{process::ExitCode, sync::Arc, time::Duration};

use baton_proto::{Role, worker_server::WorkerServer};
use baton_service::{ServiceError, Sourced};
use tonic::{
    service::{InterceptorLayer, Routes},
    transport::{Server, server::TcpIncoming},
};

use crate::{FLUSH_PATIENCE, Worker, start::StartError};

/// The model has its own threads, so these only move messages and check pages.
const SERVER_THREADS: usize = 2;
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Starts a worker, and serves `routes` and its status until it is told to stop.
pub fn run(role: Role, about: &'static str, routes: fn(Arc<Worker>) -> Routes) -> ExitCode {
    let command = clap::Command::new(format!("baton-{}", role.name()));
    let command = command.version(env!("CARGO_PKG_VERSION")).about(about);
    baton_service::run(command, 0, |settings| serve(settings, role, routes))
}

fn serve(
    settings: Sourced,
    role: Role,
    routes: fn(Arc<Worker>) -> Routes,
) -> Result<(), StartError> {
    let default_port = if role == Role::Prefill { 30002 } else { 30003 };
    let secret = ("cluster-token", &settings.cluster_token);
    let listener = baton_service::listen(&settings, default_port, secret)?;
    let address = listener.local_addr().map_err(ServiceError::from)?;
    let worker = Arc::new(Worker::start(settings, role, address)?);

    baton_service::runtime(SERVER_THREADS)?.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener).map_err(ServiceError::from)?;
        let incoming =
            TcpIncoming::from(listener).with_nodelay(Some(true)).with_keepalive(Some(KEEPALIVE));
        let routes = routes(worker.clone()).add_service(WorkerServer::from_arc(worker.clone()));
        let server = Server::builder()
            // Clients that hang up are ordinary here, and HTTP/2 would take many for an attack.
            .http2_max_pending_accept_reset_streams(Some(1 << 16))
            .layer(InterceptorLayer::new(worker.token.guard()))
            .add_routes(routes)
            .serve_with_incoming(incoming);
        tokio::spawn(worker.metrics.clone().keep_up());
        let termination = baton_service::termination()?;
        // Unfinished replies need no draining: the router continues them on another worker.
        tokio::select! {
            served = server => Ok(served?),
            () = termination => Ok(()),
            () = death_of(&worker) => Err(StartError::EngineDied),
        }
    })?;
    if !worker.engine.pool().write_through(FLUSH_PATIENCE) {
        tracing::warn!("the disk cache was not written in time, and lacks some pages");
    }
    Ok(())
}

async fn death_of(worker: &Worker) {
    while worker.engine.silence().is_some() {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
