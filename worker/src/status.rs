//! What a worker tells the router about itself.

use std::sync::Weak;

use baton_engine::Usage;
use baton_proto::{
    AdjustReply, AdjustRequest, CacheChanges, FlushCacheReply, FlushCacheRequest, MetricsReply,
    MetricsRequest, Pages, Setting, StatusRequest, WatchCacheRequest, WorkerStatus, worker_server,
};
use baton_service::Effective;
use futures::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Result, Status};

use crate::{FLUSH_PATIENCE, Worker, blocking, tiers};

#[tonic::async_trait]
impl worker_server::Worker for Worker {
    type WatchCacheStream = BoxStream<'static, Result<CacheChanges>>;

    async fn watch_cache(
        &self,
        _: Request<WatchCacheRequest>,
    ) -> Result<Response<Self::WatchCacheStream>> {
        // Its end makes routers ask for the status at once.
        let changes = tiers::changes(self.engine.cache().clone()).take_until(self.drain.change());
        Ok(Response::new(changes.map(Ok).boxed()))
    }

    async fn flush_cache(
        &self,
        request: Request<FlushCacheRequest>,
    ) -> Result<Response<FlushCacheReply>> {
        let ends_requests = request.get_ref().ends_requests;
        tracing::info!(worker = self.local.identity.name, ends_requests, "the cache is flushed");
        if ends_requests {
            self.engine.end_requests().await;
        }
        match blocking(|| self.engine.clear_caches(FLUSH_PATIENCE)) {
            true => Ok(Response::new(FlushCacheReply {})),
            false => Err(Status::deadline_exceeded("its disk cache is not yet empty")),
        }
    }

    async fn adjust(&self, request: Request<AdjustRequest>) -> Result<Response<AdjustReply>> {
        let AdjustRequest { draining, log_level } = request.into_inner();
        let level = log_level.map(|level| level.parse()).transpose();
        let level = level.or(Err(Status::invalid_argument("that is no log level")))?;
        if let Some(level) = level {
            baton_service::set_log_level(level);
        }
        if let Some(on) = draining {
            self.drain.set(on);
        }
        Ok(Response::new(AdjustReply {}))
    }

    async fn get_status(&self, request: Request<StatusRequest>) -> Result<Response<WorkerStatus>> {
        let links = match self.peers.get().and_then(Weak::upgrade) {
            Some(peers) => self.links.to(&request.get_ref().prefill_workers, &peers).await,
            None => Vec::new(),
        };
        let identity = &self.local.identity;
        let device = self.engine.device();
        let bounds = self.engine.bounds();
        let load = self.engine.load();
        let layout = self.engine.cache().layout();
        let setting =
            |Effective { name, value, source }| Setting { name, value, source: source.into() };
        Ok(Response::new(WorkerStatus {
            id: identity.name.clone(),
            role: self.role.into(),
            pid: identity.pid,
            incarnation: identity.incarnation,
            fault: self.fault(),
            device: device.kind.into(),
            kernels: format!("{}{}", device.kernels, if self.staged { ", staged" } else { "" }),
            transport: self.data_plane.as_ref().map_or("none".into(), |data_plane| {
                data_plane.transport().unwrap_or("ucx/pending".into())
            }),
            pages: Some(self.pages()),
            max_context: bounds.max_context as u64,
            vocabulary: bounds.vocabulary as u32,
            fingerprint: bounds.fingerprint.0.clone(),
            page_tokens: layout.page_tokens() as u32,
            needs_snapshots: layout.has_state(),
            draining: self.drain.is_on(),
            jobs: load.requests() as u64,
            queued_tokens: load.queued_tokens as u64,
            model_digest: self.model.digest().into(),
            links,
            ucx_version: self.ucx_version.clone(),
            has_cluster_token: Some(self.settings.security.cluster_token.is_some()),
            settings: self.settings.effective().into_iter().map(setting).collect(),
        }))
    }

    async fn get_metrics(&self, _: Request<MetricsRequest>) -> Result<Response<MetricsReply>> {
        let Pages { free, cached, in_use, quarantined, .. } = self.pages();
        for (state, pages) in
            [("free", free), ("cached", cached), ("in_use", in_use), ("quarantined", quarantined)]
        {
            metrics::gauge!("baton_pages", "state" => state).set(pages as f64);
        }
        Ok(Response::new(MetricsReply { text: self.metrics.render() }))
    }
}

impl Worker {
    pub(crate) fn summary(&self) -> String {
        let Pages { total, in_use, cached, .. } = self.pages();
        let jobs = self.engine.load().requests();
        let state = if self.drain.is_on() { "draining" } else { "serving" };
        format!("{state}: {jobs} jobs; of {total} pages, {in_use} in use and {cached} cached")
    }

    fn pages(&self) -> Pages {
        let Usage { total, free, cached, in_use, quarantined } = self.engine.usage();
        let [total, free, cached, in_use, quarantined] =
            [total, free, cached, in_use, quarantined].map(|pages| pages as u64);
        Pages { total, free, cached, in_use, quarantined }
    }
}
