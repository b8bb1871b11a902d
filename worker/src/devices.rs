//! From the settings that name devices to the devices themselves.

use baton_engine::{Cards, Target};
use baton_kernels::{BackendError, count_cards};
use baton_service::{Device, Settings};

use crate::StartError;

/// How many CUDA cards `device` lets a process use. With none, it uses the CPU.
pub fn usable_cards(device: Device) -> Result<usize, BackendError> {
    match (device, (device != Device::Cpu).then(count_cards)) {
        (_, None) | (Device::Auto, Some(Err(BackendError::NoCard(_)))) => Ok(0),
        (_, Some(count)) => count,
    }
}

pub fn target(settings: &Settings) -> Result<Target, StartError> {
    let ranks = usize::from(settings.tp);
    if usable_cards(settings.device)? == 0 {
        if settings.block_scaled_mma {
            return Err(StartError::Unsupported("--block-scaled-mma needs --device cuda"));
        }
        return Ok(Target::Cpu { ranks, threads: settings.threads() });
    }
    let ordinals = match settings.cards.len() {
        0 => (0..settings.tp).collect(),
        named if named == ranks => settings.cards.clone(),
        _ => return Err(StartError::Unsupported("--cards must name as many cards as --tp says")),
    };
    let (block_scaled, kernel_cache) = (settings.block_scaled_mma, settings.kernel_cache());
    Ok(Target::Cuda(Cards { ordinals, block_scaled, kernel_cache }))
}
