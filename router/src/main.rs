//! The OpenAI-compatible endpoint: it turns text into tokens and back, and picks the workers.

mod api;
mod chat;
mod cluster;
mod error;
mod http;
mod model;
mod parse;
mod reading;
mod reply;
mod text;

use std::{process::ExitCode, sync::Arc};

use baton_service::{Files, Metrics, ModelFolder, ROUTER_PORT, ServiceError, Sourced};
use cluster::Cluster;
use error::StartError;
use model::Model;
use tokio::sync::Semaphore;

/// More threads than this only take cores from the workers.
const MOST_THREADS: usize = 8;

/// What every request may use.
pub struct Router {
    settings: Sourced,
    model: Model,
    cluster: Cluster,
    metrics: Metrics,
    /// One for each reply that may run or wait.
    places: Arc<Semaphore>,
    /// One for each byte of the bodies that may be held.
    body_budget: Arc<Semaphore>,
    /// One for each thread that may be parsing or tokenizing a large body.
    preparers: Arc<Semaphore>,
}

fn main() -> ExitCode {
    let command = clap::Command::new("baton-router").version(env!("CARGO_PKG_VERSION"));
    baton_service::run(command.about("Serves Baton's HTTP API"), 0, serve)
}

fn serve(settings: Sourced) -> Result<(), StartError> {
    if settings.decode_workers.is_empty() {
        return Err(StartError::NoDecodeWorkers);
    }
    let listener = baton_service::listen(&settings, ROUTER_PORT, ("api-key", &settings.api_key))?;
    let metrics = Metrics::install(&[("role", "router")])?;
    metrics::counter!("baton_markup_leaks_total").absolute(0);
    let folder = ModelFolder::find(&settings.model, Files::WithoutWeights)?;
    let model = Model::load(&folder, &settings)?;

    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let runtime = baton_service::runtime(threads)?;
    let served = runtime.block_on(async {
        let cluster = Cluster::watch(&settings, folder.digest()?)?;
        let places = usize::from(settings.max_running) + usize::from(settings.max_queued);
        let places = Arc::new(Semaphore::new(places * settings.decode_workers.len()));
        let preparers = Arc::new(Semaphore::new(threads.max(2)));
        tokio::spawn(metrics.clone().keep_up());
        let body_budget = Arc::new(Semaphore::new(api::BODY_BUDGET));
        let router = Router { settings, model, cluster, metrics, places, body_budget, preparers };
        let listener = tokio::net::TcpListener::from_std(listener).map_err(ServiceError::from)?;
        http::serve(listener, api::routes(Arc::new(router)), baton_service::termination()?).await;
        Ok(())
    });
    runtime.shutdown_background();
    served
}
