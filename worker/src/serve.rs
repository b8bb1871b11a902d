//! A worker's `main`.

use std::{process::ExitCode, sync::Arc, time::Duration};

use baton_proto::{MESSAGE_BYTES, Role, check_server::CheckServer, worker_server::WorkerServer};
use baton_service::{DECODE_PORT, PREFILL_PORT, ServiceError, Sourced, SpanExport, systemd};
use tonic::{
    service::{InterceptorLayer, Routes},
    transport::server::TcpIncoming,
};

use crate::{FLUSH_PATIENCE, Worker, WorkerError, check::Checks, peers::serve_rooms};

/// The model has its own threads, so these only move messages and check pages.
const SERVER_THREADS: usize = 2;
/// A reply's last tokens may still be in a buffer when it has ended.
const LAST_MESSAGES: Duration = Duration::from_millis(50);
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
) -> Result<(), WorkerError> {
    let default_port = if role == Role::Prefill { PREFILL_PORT } else { DECODE_PORT };
    let secret = ("cluster-token", settings.security.cluster_token.is_some());
    let listener = baton_service::listen(&settings, default_port, secret)?;
    let address = listener.local_addr().map_err(ServiceError::from)?;
    let (worker, tasks) = Worker::start(settings, role, address)?;
    let worker = Arc::new(worker);

    baton_service::runtime(SERVER_THREADS)?.block_on(async {
        let _export =
            SpanExport::start(&worker.settings, role.name(), &worker.local.identity.name)?;
        tokio::spawn(tasks.delivery.run());
        let listener = tokio::net::TcpListener::from_std(listener).map_err(ServiceError::from)?;
        let incoming =
            TcpIncoming::from(listener).with_nodelay(Some(true)).with_keepalive(Some(KEEPALIVE));
        let routes = routes(worker.clone()).add_service(WorkerServer::from_arc(worker.clone()));
        let checks = CheckServer::new(Checks(worker.clone()));
        let routes = routes.add_service(checks.max_decoding_message_size(MESSAGE_BYTES));
        let server = worker
            .credentials
            .server()?
            // Clients that hang up are ordinary here, and HTTP/2 would take many for an attack.
            .http2_max_pending_accept_reset_streams(Some(1 << 16))
            .layer(InterceptorLayer::new(worker.credentials.token.guard()))
            .add_routes(routes)
            .serve_with_incoming(incoming);
        if let Some(data_plane) = worker.data_plane.clone().filter(|_| role == Role::Decode) {
            serve_rooms(worker.clone(), data_plane, tasks.transfers);
        }
        tokio::spawn(worker.metrics.clone().keep_up());
        let termination = baton_service::termination()?;
        let watched = worker.clone();
        tokio::spawn(systemd::feed_watchdog(move || {
            watched.fault().map_or_else(|| Ok(watched.summary()), Err)
        }));
        systemd::ready();
        tokio::select! {
            served = server => Ok(served?),
            () = drain_after(termination, &worker) => Ok(()),
            cause = death_of(&worker) => Err(cause),
        }
    })?;
    if !worker.engine.cache().write_through(FLUSH_PATIENCE) {
        tracing::warn!("the disk cache was not written in time, and lacks some pages");
    }
    Ok(())
}

async fn death_of(worker: &Worker) -> WorkerError {
    while worker.engine.silence().is_some() {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    worker.doctor.finish().await;
    tokio::time::sleep(LAST_MESSAGES).await;
    worker.doctor.fault().map_or(WorkerError::EngineDied, |fault| WorkerError::Faulty(fault.into()))
}

/// Routers move a draining worker's replies to others, or let them finish if there is none.
async fn drain_after(termination: impl Future<Output = ()>, worker: &Worker) {
    termination.await;
    systemd::stopping();
    worker.drain.set(true);
    if tokio::time::timeout(worker.settings.process.drain_time(), worker.drain.idle())
        .await
        .is_err()
    {
        tracing::warn!("the worker is stopping with replies unfinished");
    }
    tokio::time::sleep(LAST_MESSAGES).await;
}
