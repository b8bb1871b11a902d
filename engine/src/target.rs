//! A worker's devices, and how their memory is joined to the data plane's.

use std::sync::Arc;

use baton_kernels::{BackendError, Cpu, Cuda, Gpus, HostMemory, Replicas};

/// How much of a room goes from the first rank to the others at a time. A CPU's should stay in its
/// caches, and a GPU should be waited for seldom.
const CPU_RELAY_BYTES: usize = 256 << 10;
const GPU_RELAY_BYTES: usize = 64 << 20;

/// What computes the model.
#[derive(Clone, Debug)]
pub enum Target {
    Cpu { ranks: usize, threads: usize },
    Cuda(Gpus),
}

impl Target {
    pub fn ranks(&self) -> usize {
        match self {
            Self::Cpu { ranks, .. } => *ranks,
            Self::Cuda(gpus) => gpus.ordinals.len(),
        }
    }
}

/// The data plane's memory, if there is any, is the first rank's cache.
#[allow(unsafe_code)]
pub(crate) fn cpu_cache(
    ranks: &mut [Cpu],
    bytes: usize,
    mut data_plane: Option<HostMemory>,
) -> Result<Replicas, BackendError> {
    let cache = |cpu: &mut Cpu| {
        let memory = data_plane.take().map_or_else(|| HostMemory::private(bytes), Ok)?;
        // SAFETY: steps write only the open blocks of a block table, which no other thread is
        // given, and other threads write only blocks that are in no table.
        Ok(unsafe { cpu.adopt(memory) })
    };
    let caches = ranks.iter_mut().map(cache).collect::<Result<_, BackendError>>()?;
    Ok(Replicas::relayed(caches, HostMemory::private(CPU_RELAY_BYTES)?.into()))
}

/// Pages pass through the data plane's memory, if there is any.
pub(crate) fn cuda_cache(
    ranks: &mut [Cuda],
    bytes: usize,
    data_plane: Option<HostMemory>,
) -> Result<Replicas, BackendError> {
    let mut caches: Vec<_> =
        ranks.iter_mut().map(|cuda| cuda.new_cache(bytes)).collect::<Result<_, _>>()?;
    if let Some(staging) = data_plane.map(Arc::new) {
        ranks[0].pin(staging.clone())?;
        return Ok(Replicas::staged(caches, staging));
    }
    if ranks.len() == 1 {
        return Ok(Replicas::single(caches.remove(0)));
    }
    let buffer = Arc::new(HostMemory::private(GPU_RELAY_BYTES)?);
    ranks[0].pin(buffer.clone())?;
    Ok(Replicas::relayed(caches, buffer))
}
