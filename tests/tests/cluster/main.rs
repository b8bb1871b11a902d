//! Tests of whole clusters. They are one program, since each program takes long to link.
#![allow(clippy::unwrap_used)]

mod api;
mod audit_log;
mod bad_requests;
mod chaos;
mod checkpoints;
mod failover;
mod goldens;
mod invariance;
mod life_cycle;
mod namespaces;
mod overload;
mod rooms;
