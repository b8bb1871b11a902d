//! What every Baton process needs: settings, the model's files, logs, metrics and a life cycle.

mod hub;
mod metrics;
mod model;
mod process;
mod settings;
mod sources;

pub use model::{Files, ModelError, ModelFolder};
pub use process::{
    LISTENING_ON, ROUTER_PORT, ServiceError, bind, listen, run, runtime, termination,
};
pub use settings::{
    Device, Dtype, Effort, GpuDirect, Placement, Revision, Settings, Switch, default_state_dir,
};
pub use sources::{Effective, SettingsError, Sourced};

pub use crate::metrics::Metrics;
