//! From the settings that name devices to the devices themselves.

use std::time::Duration;

use baton_engine::Target;
use baton_kernels::{BackendError, Gpus, Split, count_gpus};
use baton_service::{CardLayout, Device, Settings};

use crate::WorkerError;

/// How many CUDA GPUs `device` lets a process use. With none, it uses the CPU.
pub fn usable_gpus(device: Device) -> Result<usize, BackendError> {
    if device == Device::Cpu {
        return Ok(0);
    }
    match (device, count_gpus()) {
        (Device::Auto, Err(BackendError::NoDriver)) => Ok(0),
        (Device::Auto, Err(BackendError::NoGpu)) => {
            tracing::warn!("the CUDA driver lists no card, so the CPU is used");
            Ok(0)
        }
        (_, count) => count,
    }
}

pub fn split(layout: CardLayout) -> Split {
    match layout {
        CardLayout::Tensor(_) | CardLayout::Pipeline(1) | CardLayout::Data(1) => Split::Tensor,
        CardLayout::Pipeline(_) => Split::Pipeline,
        CardLayout::Data(_) => Split::Data,
    }
}

pub fn target(settings: &Settings, layout: CardLayout) -> Result<Target, WorkerError> {
    let ranks = usize::from(layout.cards());
    if usable_gpus(settings.compute.device)? == 0 {
        if settings.compute.block_scaled_mma {
            return Err(WorkerError::Unsupported("--block-scaled-mma needs --device cuda"));
        }
        return Ok(Target::Cpu { ranks, threads: settings.compute.threads() });
    }
    let ordinals = match settings.compute.cards.len() {
        0 => (0..layout.cards()).collect(),
        named if named == ranks => settings.compute.cards.clone(),
        _ => {
            return Err(WorkerError::Unsupported(
                "--cards must name as many cards as the layout or --tp says",
            ));
        }
    };
    Ok(Target::Cuda(Gpus {
        ordinals,
        block_scaled: settings.compute.block_scaled_mma,
        kernel_cache: settings.kernel_cache(),
        gather_deadline: Duration::from_secs(settings.scheduler.stall_seconds.into()),
    }))
}
