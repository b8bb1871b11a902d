//! From a worker's settings to the engine's options.

use std::{num::NonZeroUsize, time::Duration};

use baton_engine::{Options, Speculation, Target};
use baton_kernels::{CacheDtype, Split};
use baton_proto::Role;
use baton_service::{Dtype, GpuDirect, LoadFormat, Settings, Speculate};

use crate::{WorkerError, devices};

pub fn cache_dtype(dtype: Dtype) -> CacheDtype {
    match dtype {
        Dtype::F32 => CacheDtype::F32,
        Dtype::Bf16 => CacheDtype::Bf16,
        Dtype::Fp8 => CacheDtype::Fp8,
    }
}

pub fn speculation(speculate: Speculate) -> Option<Speculation> {
    match speculate {
        Speculate::Off => None,
        Speculate::Ngram => Some(Speculation::Ngram),
        Speculate::Mtp => Some(Speculation::Mtp),
        Speculate::Dspark => Some(Speculation::Dspark),
        Speculate::Auto => Some(Speculation::Auto),
    }
}

pub fn options(settings: &Settings, role: Role) -> Result<Options, WorkerError> {
    let layout = settings.compute.layout(role);
    let split = devices::split(layout);
    let target = devices::target(settings, layout)?;
    if matches!(target, Target::Cuda(_))
        && split != Split::Tensor
        && settings.compute.gpudirect == GpuDirect::On
    {
        return Err(WorkerError::Unsupported(
            "--gpudirect on needs a tp layout; the others stage their rooms",
        ));
    }
    let chunk_tokens = match settings.scheduler.chunk_tokens {
        Some(given) => given as usize,
        None => target.default_chunk_tokens()?,
    };
    // A model's own drafter changes the fingerprint, and any drafter costs a GPU its second step in
    // flight.
    let default_speculate =
        if matches!(target, Target::Cpu { .. }) { Speculate::Ngram } else { Speculate::Off };
    Ok(Options {
        target,
        split,
        sum_parts: settings.compute.sum_parts(),
        dummy_weights: settings.model.load_format == LoadFormat::Dummy,
        cache_dtype: cache_dtype(settings.kv_cache.cache_dtype),
        index_dtype: cache_dtype(settings.kv_cache.index_dtype()),
        cache_tokens: settings.kv_cache.cache_tokens.map(NonZeroUsize::get),
        max_context: settings.model.max_context.map(NonZeroUsize::get),
        chunk_tokens,
        is_staged: false,
        decodes: role == Role::Decode,
        max_running: settings.scheduler.max_running.into(),
        max_queued: settings.scheduler.max_queued.into(),
        speculation: speculation(settings.scheduler.speculate.unwrap_or(default_speculate)),
        snapshots: settings.cache_snapshots().into(),
        local_prefill_below: settings.scheduler.local_prefill_below,
        queue_timeout: Duration::from_secs(settings.scheduler.queue_seconds.into()),
        blank_byte: if settings.kv_cache.poison_pages { 0xFF } else { 0 },
        self_test: !settings.compute.skip_self_test,
        digest_cache: Some(settings.process.state_dir().join("digests")),
        fetches_rows: false,
        layers: None,
        looped_ranks: None,
    })
}
