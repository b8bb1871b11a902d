//! Tests of whole clusters. They are one program, since each program takes long to link.
#![allow(clippy::unwrap_used)]

mod agents;
mod api;
mod audit_log;
mod bad_requests;
mod bench;
mod caching;
mod chaos;
mod checkpoints;
mod clients;
mod cuda;
mod cuda_aware_ucx;
mod downloads;
mod drift;
mod dummy;
mod failover;
mod goldens;
mod grammars;
mod histories;
mod holdups;
mod invariance;
mod life_cycle;
mod limits;
mod monitoring;
mod namespaces;
mod operating;
mod overload;
mod placement;
mod prompts;
mod release;
mod rooms;
mod soak;
mod speculation;
mod streams;
mod templates;
mod tls;
