//! Tests of whole clusters. They are one program, since each program takes long to link.
#![allow(clippy::unwrap_used)]

mod api;
mod bad_requests;
mod checkpoints;
mod goldens;
mod invariance;
mod life_cycle;
