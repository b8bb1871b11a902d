//! Lends the link's memory to the engine, or the engine's to the link.
#![allow(unsafe_code)]

use std::sync::Arc;

use baton_engine::KvCache;
use baton_kernels::HostMemory;
use baton_transfer::{Link, LinkError, Mapping, Ucx};

pub fn memory_of(link: &Link) -> HostMemory {
    let mapping = link.mapping();
    let (start, bytes, pinned) = (mapping.start(), mapping.bytes(), mapping.is_pinned());
    // SAFETY: the range is valid for as long as the mapping lives, and the mapping is the owner.
    unsafe { HostMemory::from_raw(start, bytes, pinned, Box::new(mapping)) }
}

/// A card's own memory, which UCX must be able to reach.
pub fn register(pool: &KvCache, ucx: Ucx) -> Result<Mapping, LinkError> {
    let start = pool.memory().device_address().ok_or(LinkError::OutOfBounds)?;
    // SAFETY: the pool owns this much memory there. That UCX can reach it was either asked of UCX,
    // or vouched for by the operator with `--gpudirect on`.
    unsafe { ucx.register(start, pool.layout().bytes(), Arc::new(pool.clone())) }
}
