//! Every setting of every process, grouped by role. A process ignores those that are for another.
//!
//! A field's doc comment is its flag's help. The structs have none, since clap would take it for
//! the description of the whole program.

mod cluster;
mod compute;
mod kv_cache;
mod model;
mod process;
mod proof;
mod router;
mod scheduler;
mod security;

use std::path::PathBuf;

use baton_proto::Role;
use clap::{Args, ValueEnum};
pub use cluster::ClusterSettings;
pub use compute::ComputeSettings;
pub use kv_cache::KvCacheSettings;
pub use model::ModelSettings;
pub use process::{ProcessSettings, default_state_dir};
pub use proof::{ProofSettings, up_to};
pub use router::RouterSettings;
pub use scheduler::SchedulerSettings;
pub use security::SecuritySettings;

#[derive(Args, Clone)]
pub struct Settings {
    #[command(flatten)]
    pub model: ModelSettings,
    #[command(flatten)]
    pub cluster: ClusterSettings,
    #[command(flatten)]
    pub process: ProcessSettings,
    #[command(flatten)]
    pub security: SecuritySettings,
    #[command(flatten)]
    pub router: RouterSettings,
    #[command(flatten)]
    pub proof: ProofSettings,
    #[command(flatten)]
    pub compute: ComputeSettings,
    #[command(flatten)]
    pub kv_cache: KvCacheSettings,
    #[command(flatten)]
    pub scheduler: SchedulerSettings,
}

impl Settings {
    /// Names whose values are never shown.
    pub(crate) const SECRETS: [&str; 3] = ["admin-key", "api-key", "cluster-token"];

    pub fn model_name(&self) -> &str {
        self.router.served_model_name.as_deref().unwrap_or(&self.model.id_or_folder)
    }

    pub fn cache_snapshots(&self) -> u16 {
        self.kv_cache.cache_snapshots.unwrap_or(2 * self.scheduler.max_running)
    }

    pub fn kernel_cache(&self) -> PathBuf {
        let usual = || self.process.state_dir().join("kernels");
        self.compute.kernel_cache.clone().unwrap_or_else(usual)
    }

    /// The value in force of a setting whose default depends on others or on the machine.
    pub(crate) fn derived(&self, name: &str) -> Option<String> {
        match name {
            "served-model-name" => Some(self.model_name().into()),
            "threads" => Some(self.compute.threads().to_string()),
            "prefill-layout" => Some(self.compute.layout(Role::Prefill).to_string()),
            "decode-layout" => Some(self.compute.layout(Role::Decode).to_string()),
            "sum-parts" => Some(self.compute.sum_parts().to_string()),
            "index-dtype" => {
                Some(self.kv_cache.index_dtype().to_possible_value()?.get_name().into())
            }
            "state-dir" => Some(self.process.state_dir().display().to_string()),
            "kernel-cache" => Some(self.kernel_cache().display().to_string()),
            "cache-snapshots" => Some(self.cache_snapshots().to_string()),
            "drain-seconds" => Some(self.process.drain_time().as_secs().to_string()),
            _ => None,
        }
    }
}
