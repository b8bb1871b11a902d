//! Lends the data plane's memory to the engine, or the engine's to the data plane.
#![allow(unsafe_code)]

use std::sync::Arc;

use baton_engine::KvCache;
use baton_kernels::HostMemory;
use baton_transfer::{DataPlane, DataPlaneError, Mapping, Ucx};

pub fn memory_of(data_plane: &DataPlane) -> HostMemory {
    let mapping = data_plane.mapping();
    let start = mapping.start();
    let bytes = mapping.bytes();
    let pinned = mapping.is_pinned();
    // SAFETY: the range is valid for as long as the mapping lives, and the mapping is the owner.
    unsafe { HostMemory::from_raw(start, bytes, pinned, Box::new(mapping)) }
}

/// A GPU's own memory, which UCX must be able to reach.
pub fn register(cache: &KvCache, ucx: Ucx) -> Result<Mapping, DataPlaneError> {
    let start = cache.memory().device_address().ok_or(DataPlaneError::OutOfBounds)?;
    // SAFETY: the KV cache owns this much memory there. That UCX can reach it was either asked of
    // UCX, or vouched for by the operator with `--gpudirect on`.
    unsafe { ucx.register(start, cache.layout().bytes(), Arc::new(cache.clone())) }
}
