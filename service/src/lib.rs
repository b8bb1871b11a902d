//! What every Baton process needs: settings, the model's files, logs, metrics and a life cycle.

mod choices;
mod events;
mod failpoints;
mod foreign;
mod hub;
mod keys;
mod log;
mod metrics;
mod model;
mod process;
mod settings;
mod sources;
mod spans;
pub mod systemd;
mod tls;

pub use choices::{
    CardLayout, Device, Dtype, Effort, GpuDirect, LoadFormat, Placement, Revision, Speculate,
    Switch,
};
pub use events::{EVENT, recent_events};
pub use foreign::FOREIGN_FLAGS;
pub use keys::{DEFAULT_KEY, KEY_WEIGHTS, KeyEntry, read_keys};
pub use log::set_log_level;
pub use model::{Files, ModelError, ModelFolder, ModelSource};
pub use process::{
    DECODE_PORT, LISTENING_ON, PREFILL_PORT, ROUTER_PORT, SERVING, ServiceError, bind, hangups,
    listen, run, runtime, termination,
};
pub use settings::{Settings, default_state_dir, up_to};
pub use sources::{Effective, SettingsError, Sourced};
pub use spans::{Span, SpanExport};
pub use tls::TlsError;

pub use crate::metrics::{METRICS, Metrics};
