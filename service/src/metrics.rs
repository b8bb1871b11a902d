//! This process's metrics, in Prometheus's text format.

use std::{io, time::Duration};

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use crate::ServiceError;

const SECONDS: &[f64] =
    &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 300.];
const TOKENS: &[f64] =
    &[1., 4., 16., 64., 256., 1024., 4096., 16384., 32768., 65536., 131072., 262144., 1048576.];
const UPKEEP: Duration = Duration::from_secs(10);

/// Every family, after `baton_`. Counters end in `_total`, and histograms in `_seconds` or `_tokens`.
#[rustfmt::skip]
pub const METRICS: &[(&str, &str)] = &[
    ("audit_write_failures_total", "Audit records that could not be written"),
    ("cache_bytes", "What a lower tier holds, by tier"),
    ("cache_damage_total", "Cached pages and snapshots that failed their check, by tier"),
    ("cache_hit_tokens_total", "Tokens whose pages a worker found cached, by tier"),
    ("cache_unwritten_total", "Pages and snapshots that a lower tier could not take, by tier"),
    ("cached_prompt_tokens_total", "Prompt tokens that no worker had to compute"),
    ("checksum_failures_total", "Parts of rooms that arrived damaged"),
    ("computed_tokens_total", "Tokens that went through the model"),
    ("draft_tokens_accepted_total", "Draft tokens that were accepted"),
    ("draft_tokens_total", "Draft tokens that speculation proposed"),
    ("failovers_total", "Replies that moved because their worker failed"),
    ("fences_total", "Abandoned rooms whose sender had to be cut off"),
    ("generated_tokens_total", "Tokens sent to clients"),
    ("graph_captures_total", "CUDA graphs that were captured"),
    ("graph_launches_total", "Decode steps that ran as a CUDA graph"),
    ("handovers_total", "Replies that moved off a draining worker"),
    ("inter_token_seconds", "The time between two tokens of a reply"),
    ("jobs", "A worker's requests, by state: waiting or running"),
    ("kernel_launches_total", "CUDA kernels launched or captured"),
    ("key_requests_total", "Requests for a reply that have ended, by key and status"),
    ("key_tokens_total", "Their tokens, by key and kind: prompt, cached (of those) or generated"),
    ("local_prefills_total", "Prompts that decode computed itself, by reason"),
    ("log_lines_dropped_total", "Log lines that were dropped because nothing read them"),
    ("loosened_grammars_total", "Requests whose schemas were held only to their types"),
    ("markup_leaks_total", "Replies with tool call markup in their text"),
    ("pages", "The KV cache's pages, by state: free, cached, in_use or quarantined"),
    ("parser_recoveries_total", "Malformed tool calls that were understood, by kind"),
    ("placements_total", "Requests given to a worker, by worker_role and placed_on"),
    ("preemptions_total", "Requests that gave up their pages to others"),
    ("prompt_length_tokens", "The length of a reply's prompt"),
    ("prompt_tokens_total", "Prompt tokens of all requests"),
    ("queue_seconds", "The time for which a request waited for pages on a worker"),
    ("record_failures_total", "Request lines, captures and checks that could not be written"),
    ("replies_total", "Replies that have ended, by finish_reason"),
    ("reply_length_tokens", "The length of a reply"),
    ("request_seconds", "The time from a request's arrival to its last token"),
    ("requests_total", "HTTP answers, by route and status"),
    ("room_seconds", "The time from a room's opening to its end"),
    ("rooms_total", "Rooms, by outcome: sent, verified, repaired or aborted"),
    ("spot_checks_skipped_total", "Spot checks that were due, and that no other worker had time for"),
    ("step_seconds", "The time of a forward pass"),
    ("steps_total", "Forward passes"),
    ("stream_errors_total", "Streams that ended in an error event"),
    ("time_to_first_token_seconds", "The time from a request's placement to its first token"),
    ("tokens_before_tail_total", "Computed tokens that needed only the layers which write pages"),
    ("transfer_bytes_total", "Bytes that crossed in rooms, by pool"),
    ("verifications_total", "Pages and replies that two workers computed, by kind (pages or spot_check) and outcome (match or mismatch)"),
    ("worker_mismatched", "1 for a worker that is not used because it differs, by address and worker_role"),
    ("worker_up", "1 for a worker that answers, by address and worker_role"),
];

#[derive(Clone)]
pub struct Metrics(PrometheusHandle);

impl Metrics {
    /// Starts recording. Every series carries `labels`.
    pub fn install(labels: &[(&str, &str)]) -> Result<Self, ServiceError> {
        let builder = PrometheusBuilder::new()
            .set_buckets(SECONDS)
            .and_then(|builder| {
                builder.set_buckets_for_metric(Matcher::Suffix("_tokens".into()), TOKENS)
            })
            .map_err(io::Error::other)?;
        let builder =
            labels.iter().fold(builder, |b, &(key, value)| b.add_global_label(key, value));
        let recorder = builder.build_recorder();
        let handle = recorder.handle();
        crate::failpoints::install(recorder)?;
        for &(name, help) in METRICS {
            match format!("baton_{name}") {
                name if name.ends_with("_total") => metrics::describe_counter!(name, help),
                name if name.ends_with("_seconds") || name.ends_with("_tokens") => {
                    metrics::describe_histogram!(name, help)
                }
                name => metrics::describe_gauge!(name, help),
            }
        }
        Ok(Self(handle))
    }

    /// Starts counters at 0, since an alert cannot see the first rise of one that did not exist.
    pub fn expect(&self, name: &'static str, label: Option<(&'static str, &[&'static str])>) {
        match label {
            Some((key, values)) => {
                values.iter().for_each(|&value| metrics::counter!(name, key => value).absolute(0))
            }
            None => metrics::counter!(name).absolute(0),
        }
    }

    pub fn render(&self) -> String {
        metrics::counter!("baton_log_lines_dropped_total").absolute(crate::log::dropped_lines());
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
