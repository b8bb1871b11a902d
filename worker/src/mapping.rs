//! Lends the link's memory to the engine.
#![allow(unsafe_code)]

use baton_engine::HostMemory;
use baton_transfer::Link;

pub fn memory_of(link: &Link) -> HostMemory {
    let mapping = link.mapping();
    let (start, bytes, pinned) = (mapping.start(), mapping.bytes(), mapping.is_pinned());
    // SAFETY: the range is valid for as long as the mapping lives, and the mapping is the owner.
    unsafe { HostMemory::from_raw(start, bytes, pinned, Box::new(mapping)) }
}
