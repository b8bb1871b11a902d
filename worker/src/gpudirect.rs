//! Whether rooms go straight into a GPU's memory, or are staged in the host's.

use std::path::Path;

use baton_kernels::{BackendError, Gpus, Split};
use baton_service::GpuDirect;
use baton_transfer::Ucx;

/// Any of these shows a kernel module that lets a NIC register a GPU's memory.
const PEER_MEMORY_MODULES: [&str; 3] = [
    "/sys/module/nvidia_peermem/version",
    "/sys/module/nv_peer_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
];
const FIRST_UCX_WITH_DMA_BUF: [u32; 3] = [1, 14, 0];

struct Host {
    ucx_knows_cuda: bool,
    ucx_has_rdma: bool,
    gpu_has_gpudirect: bool,
    has_peer_memory: bool,
    has_dma_buf: bool,
}

impl Host {
    /// Without all it needs UCX would still take the GPU's memory, and copy it piece by piece.
    fn obstacle(&self) -> Option<&'static str> {
        let needs = [
            (self.ucx_knows_cuda, "this UCX has no CUDA modules"),
            (self.ucx_has_rdma, "UCX has no RDMA device to use"),
            (self.gpu_has_gpudirect, "the card does not support GPUDirect RDMA"),
            (
                self.has_peer_memory || self.has_dma_buf,
                "there is neither nvidia-peermem nor dma-buf",
            ),
        ];
        needs.into_iter().find(|(is_met, _)| !is_met).map(|(_, obstacle)| obstacle)
    }
}

/// Why pages must be staged, if they must.
pub fn reason_to_stage(
    mode: GpuDirect,
    split: Split,
    gpus: &Gpus,
    ucx: &Ucx,
) -> Result<Option<&'static str>, BackendError> {
    Ok(match mode {
        GpuDirect::On => None,
        GpuDirect::Off => Some("--gpudirect is off"),
        GpuDirect::Auto if split != Split::Tensor => Some("no one card has the whole cache"),
        GpuDirect::Auto => Host {
            ucx_knows_cuda: ucx.knows_cuda_memory(),
            ucx_has_rdma: ucx.has_rdma(),
            gpu_has_gpudirect: gpus.have_gpudirect()?,
            has_peer_memory: PEER_MEMORY_MODULES.iter().any(|path| Path::new(path).exists()),
            has_dma_buf: gpus.have_dma_buf()? && ucx.version() >= FIRST_UCX_WITH_DMA_BUF,
        }
        .obstacle(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nic_must_be_in_use_and_able_to_register_the_memory() {
        let ready = Host {
            ucx_knows_cuda: true,
            ucx_has_rdma: true,
            gpu_has_gpudirect: true,
            has_peer_memory: true,
            has_dma_buf: false,
        };
        assert_eq!(ready.obstacle(), None);
        assert_eq!(Host { has_peer_memory: false, has_dma_buf: true, ..ready }.obstacle(), None);
        assert!(Host { has_peer_memory: false, ..ready }.obstacle().unwrap().contains("peermem"));
        assert!(Host { ucx_has_rdma: false, ..ready }.obstacle().unwrap().contains("no RDMA"));
    }
}
