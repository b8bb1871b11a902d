//! The HTTP front end, for OpenAI's, Anthropic's and SGLang's APIs. It turns text into tokens and
//! back, and picks the workers.

mod activity;
mod admission;
mod api;
mod chat;
mod cluster;
mod deadline;
mod error;
mod http;
mod keys;
mod latency;
mod memory;
mod model;
mod output;
mod proof;
mod reply;
mod text;
mod timeline;

use std::{io::Write, net::SocketAddr, process::ExitCode, sync::Arc, time::Duration};

use baton_service::{
    Files, Metrics, ROUTER_PORT, SERVING, ServiceError, Sourced, SpanExport, systemd,
};
use cluster::Cluster;
use error::StartError;
use keys::Keyring;
use model::Model;
use proof::{Recorder, SpotChecks};

/// More threads than this only take cores from the workers.
const MOST_THREADS: usize = 8;
/// Replies that are cut off at the end have this long to be dropped, which sends their lines.
const LAST_LINES: Duration = Duration::from_secs(1);

/// The state that all HTTP handlers share.
pub struct Router {
    settings: Sourced,
    address: SocketAddr,
    model: Model,
    cluster: Cluster,
    metrics: Metrics,
    latencies: latency::LatencyHistory,
    keys: Arc<Keyring>,
    admission: admission::Admission,
    probe: api::Probe,
    memory: memory::MemoryBudget,
    lanes: api::Lanes,
}

fn main() -> ExitCode {
    let command = clap::Command::new("baton-router").version(env!("CARGO_PKG_VERSION"));
    baton_service::run(command.about("Serves Baton's HTTP API"), 0, serve)
}

fn serve(settings: Sourced) -> Result<(), StartError> {
    let keys = Arc::new(Keyring::load(&settings)?);
    let tls = settings.security.public_tls()?.map(http::acceptor).transpose()?;
    if settings.router.only_check {
        return Model::load(&settings.model.find(Files::WithoutWeights)?, &settings).map(drop);
    }
    if settings.cluster.decode_workers.is_empty() {
        return Err(StartError::NoDecodeWorkers);
    }
    let listener = baton_service::listen(&settings, ROUTER_PORT, settings.security.api_guard())?;
    let metrics = Metrics::install(&[("role", "router")])?;
    for name in [
        "baton_markup_leaks_total",
        "baton_loosened_grammars_total",
        "baton_failovers_total",
        "baton_handovers_total",
        "baton_stream_errors_total",
        "baton_record_failures_total",
        "baton_spot_checks_skipped_total",
    ] {
        metrics.expect(name, None);
    }
    systemd::keep_listener(&listener);
    systemd::status("finding the model");
    let folder = settings.model.find(Files::WithoutWeights)?;
    let model = Model::load(&folder, &settings)?;
    let (picker, spot_checks) = SpotChecks::new(settings.proof.spot_check);
    let recorder = Recorder::start(&settings, picker)?;

    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let runtime = baton_service::runtime(threads)?;
    let served = runtime.block_on(async {
        tokio::spawn(keys.clone().reload_at(baton_service::hangups()?));
        let address = listener.local_addr().map_err(ServiceError::from)?;
        let _export = SpanExport::start(&settings, "router", &address.to_string())?;
        let stop = baton_service::termination()?;
        let drain_time = settings.process.drain_time();
        let cluster = Cluster::watch(&settings, folder.digest().into(), recorder.clone()).await?;
        tokio::spawn(spot_checks.run(cluster.clone()));
        tokio::spawn(announce(cluster.clone(), settings.process.supervisor.is_some()));
        tokio::spawn(metrics.clone().keep_up());
        let router = Router {
            settings,
            model,
            cluster,
            metrics,
            address,
            latencies: Default::default(),
            keys,
            admission: Default::default(),
            probe: Default::default(),
            memory: Default::default(),
            lanes: api::Lanes::new(threads.max(2)),
        };
        let listener = tokio::net::TcpListener::from_std(listener).map_err(ServiceError::from)?;
        http::serve(listener, tls, api::routes(Arc::new(router)), stop, drain_time).await;
        Ok(())
    });
    runtime.shutdown_timeout(LAST_LINES);
    recorder.flush();
    served
}

/// The router is ready whatever its workers are, so that they may start in any order.
async fn announce(cluster: Cluster, is_supervised: bool) {
    let watched = cluster.clone();
    tokio::spawn(systemd::feed_watchdog(move || Ok(watched.trouble().unwrap_or("serving".into()))));
    systemd::ready();
    cluster.healthy().await;
    if is_supervised {
        let _ = writeln!(std::io::stdout(), "{SERVING}");
    }
}
