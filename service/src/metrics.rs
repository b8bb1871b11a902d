//! This process's metrics, in Prometheus's text format.

use std::{io, time::Duration};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use crate::ServiceError;

const SECONDS: &[f64] =
    &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 300.];
const UPKEEP: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Metrics(PrometheusHandle);

impl Metrics {
    /// Starts recording. Every series carries `labels`.
    pub fn install(labels: &[(&str, &str)]) -> Result<Self, ServiceError> {
        let builder = PrometheusBuilder::new().set_buckets(SECONDS).map_err(io::Error::other)?;
        let builder =
            labels.iter().fold(builder, |b, &(key, value)| b.add_global_label(key, value));
        Ok(Self(builder.install_recorder().map_err(io::Error::other)?))
    }

    pub fn render(&self) -> String {
        self.0.render()
    }

    /// Folds samples into their buckets, so that they do not pile up while nobody scrapes.
    pub async fn keep_up(self) {
        loop {
            tokio::time::sleep(UPKEEP).await;
            self.0.run_upkeep();
        }
    }
}
