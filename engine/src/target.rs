//! A worker's devices, and how their memory is joined to the data plane's.

use std::sync::Arc;

use baton_kernels::{
    BackendError, CacheMemory, Cpu, Cuda, Gpus, HostMemory, Replicas, Shard, Split,
};

use crate::{Blueprint, LoadError};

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

    /// Each chunk reads every expert, so a GPU wants a large one, though a larger still holds up
    /// short prompts in a pipeline. On a CPU it would only hold up the replies that ride along.
    pub fn default_chunk_tokens(&self) -> Result<usize, BackendError> {
        let Self::Cuda(gpus) = self else { return Ok(256) };
        Ok(if gpus.total_bytes()? < 12 << 30 { 512 } else { 2048 })
    }
}

/// What each rank holds of its cache.
pub(crate) struct RankCache {
    pub shard: Shard,
    pub bytes: usize,
}

type Memories = Vec<(Shard, Arc<dyn CacheMemory>)>;

/// With tensor-parallel ranks, the data plane's memory is the first rank's cache. With others,
/// pages pass through it.
#[allow(unsafe_code)]
pub(crate) fn cpu_caches(
    ranks: &mut [Cpu],
    blueprint: &Blueprint,
    mut data_plane: Option<HostMemory>,
) -> Result<Vec<Replicas>, LoadError> {
    let is_shared = data_plane.is_some() && blueprint.options.parallelism().split == Split::Tensor;
    let cache = |(cpu, RankCache { shard, bytes }): (&mut Cpu, _)| {
        let memory =
            data_plane.take_if(|_| is_shared).map_or_else(|| HostMemory::private(bytes), Ok)?;
        // SAFETY: steps write only the open blocks of a block table, which no other thread is
        // given, and other threads write only blocks that are in no table.
        Ok((shard, unsafe { cpu.adopt(memory) }))
    };
    let memories: Memories = ranks
        .iter_mut()
        .zip(blueprint.rank_caches()?)
        .map(cache)
        .collect::<Result<_, BackendError>>()?;
    if is_shared && memories.len() > 1 {
        return Ok(vec![
            Replicas::new(memories).relayed(HostMemory::private(CPU_RELAY_BYTES)?.into()),
        ]);
    }
    Ok(join(memories, blueprint, data_plane.map(Arc::new)))
}

/// Pages pass through the data plane's memory, if there is any.
pub(crate) fn cuda_caches(
    ranks: &mut [Cuda],
    blueprint: &Blueprint,
    data_plane: Option<HostMemory>,
) -> Result<Vec<Replicas>, LoadError> {
    let cache =
        |(cuda, RankCache { shard, bytes }): (&mut Cuda, _)| Ok((shard, cuda.new_cache(bytes)?));
    let memories: Memories = ranks
        .iter_mut()
        .zip(blueprint.rank_caches()?)
        .map(cache)
        .collect::<Result<_, BackendError>>()?;
    let staging = data_plane.map(Arc::new);
    if let Some(staging) = &staging {
        ranks[0].pin(staging.clone())?;
    } else if memories.len() > 1 && blueprint.options.split == Split::Tensor {
        let buffer = Arc::new(HostMemory::private(GPU_RELAY_BYTES)?);
        ranks[0].pin(buffer.clone())?;
        return Ok(vec![Replicas::new(memories).relayed(buffer)]);
    }
    Ok(join(memories, blueprint, staging))
}

/// The caches of data-parallel ranks lie one after the other in `staging`.
fn join(
    memories: Memories,
    blueprint: &Blueprint,
    staging: Option<Arc<HostMemory>>,
) -> Vec<Replicas> {
    let cache = |(nth, ranks): (usize, &[_])| match &staging {
        Some(staging) => {
            Replicas::new(ranks.into()).staged(staging.clone(), nth * blueprint.layout.bytes())
        }
        None => Replicas::new(ranks.into()),
    };
    memories.chunks(memories.len() / blueprint.options.caches()).enumerate().map(cache).collect()
}
