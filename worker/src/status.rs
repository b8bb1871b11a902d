//! What a worker tells the router about itself.

use baton_engine::Usage;
use baton_proto::{
    MetricsReply, MetricsRequest, Pages, Setting, StatusRequest, WorkerStatus, worker_server,
};
use baton_service::Effective;
use tonic::{Request, Response, Result};

use crate::Worker;

#[tonic::async_trait]
impl worker_server::Worker for Worker {
    async fn get_status(&self, _: Request<StatusRequest>) -> Result<Response<WorkerStatus>> {
        let (identity, device) = (&self.station.identity, self.engine.device());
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
            transport: self
                .link
                .as_ref()
                .map_or("none".into(), |link| link.transport().unwrap_or("ucx/pending".into())),
            pages: Some(self.pages()),
            max_context: self.engine.max_context() as u64,
            vocabulary: self.engine.vocabulary() as u32,
            fingerprint: self.engine.fingerprint().0.clone(),
            model_digest: self.model_digest.clone(),
            settings: self.settings.effective.iter().cloned().map(setting).collect(),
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
    fn pages(&self) -> Pages {
        let Usage { total, free, in_use, quarantined } = self.engine.pool().usage();
        let [total, free, in_use, quarantined] =
            [total, free, in_use, quarantined].map(|pages| pages as u64);
        Pages { total, free, cached: 0, in_use, quarantined }
    }
}
