//! The settings that UCX takes only from the environment. A value that the operator set stays.
#![allow(unsafe_code)]

use std::{env, fs, net::IpAddr};

use super::DataPlaneError;

/// Where a data plane's peers may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkScope {
    ThisHost,
    Network,
}

impl NetworkScope {
    /// For a process that listens at `host`.
    pub fn of(host: IpAddr) -> Self {
        if host.is_loopback() { Self::ThisHost } else { Self::Network }
    }
}

const DEFAULTS: &[(&str, &str)] = &[
    // UCX's signal handlers would freeze a crashed worker instead of letting it be restarted.
    ("UCX_HANDLE_ERRORS", "none"),
    ("UCX_DEBUG_SIGNO", "0"),
    ("UCX_WARN_UNUSED_ENV_VARS", "n"),
    // Endpoints that report a peer's failure leave out shared memory without these.
    ("UCX_POSIX_ERROR_HANDLING", "y"),
    ("UCX_SYSV_ERROR_HANDLING", "y"),
    ("UCX_KEEPALIVE_INTERVAL", "1s"),
    // UCX would know a GPU's memory only by hooks in the driver, and take the rest for the host's.
    ("UCX_MEMTYPE_CACHE", "n"),
    // A blocking connect to a lost host would hold up every other room.
    ("UCX_TCP_CONN_NB", "y"),
    // UCX would leave unused transports out of a worker's wait, and then sleep through a frame.
    ("UCX_ADAPTIVE_PROGRESS", "n"),
    // Nothing is sent by rendezvous, and while that is on, newer UCXs copy each put over TCP twice.
    ("UCX_RNDV_THRESH", "inf"),
    // The default of 8 KiB costs TCP two thirds of its speed.
    ("UCX_TCP_TX_SEG_SIZE", "260k"),
    ("UCX_TCP_RX_SEG_SIZE", "1m"),
];

/// Proof that UCX's variables have been set.
pub struct Environment(());

impl Environment {
    /// Call it before the process starts any thread.
    pub fn prepare(scope: NetworkScope) -> Result<Self, DataPlaneError> {
        if !fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
            return Err(DataPlaneError::StartedLate);
        }
        let devices = (scope == NetworkScope::ThisHost).then_some(&("UCX_NET_DEVICES", "lo"));
        for (name, value) in DEFAULTS.iter().chain(devices) {
            if env::var_os(name).is_none() {
                // SAFETY: there is no other thread that could read the environment.
                unsafe { env::set_var(name, value) };
            }
        }
        Ok(Self(()))
    }
}

/// Whether a NIC may hold on to the KV cache's physical pages.
pub fn may_use_rdma() -> bool {
    let has_nic = fs::read_dir("/sys/class/infiniband").is_ok_and(|nics| nics.count() > 0);
    has_nic && env::var("UCX_NET_DEVICES").as_deref() != Ok("lo")
}
