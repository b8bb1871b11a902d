//! What can be known of a worker before any weight is read.

use std::{fs, path::Path, time::Duration};

use baton_kernels::{CacheDtype, Device, NUMERICS_VERSION};

use crate::{
    Fingerprint, Layout, LoadError,
    checkpoint::{Checkpoint, JsonFile},
    models::Architecture,
};

/// The share of the host's memory that one worker's cache may grow to by default. Several
/// workers, each with its own weights, usually share a host.
const DEFAULT_MEMORY_SHARE: u64 = 8;

#[derive(Clone, Debug)]
pub struct Options {
    pub threads: usize,
    pub cache_dtype: CacheDtype,
    pub index_dtype: CacheDtype,
    /// By default, as the memory allows.
    pub cache_tokens: Option<usize>,
    /// By default, the model's own.
    pub max_context: Option<usize>,
    /// The most prompt tokens in one step.
    pub chunk_tokens: usize,
    /// The most requests that hold pages at once.
    pub max_running: usize,
    pub max_queued: usize,
    /// How long a job may wait for pages.
    pub queue_timeout: Duration,
    /// What a page holds before it is written. Tests use 0xFF, which is NaN in every format.
    pub blank_byte: u8,
}

impl Options {
    /// For one sequence of `tokens`, with the default formats.
    pub fn for_one_sequence(tokens: usize, threads: usize) -> Self {
        Self {
            threads,
            cache_dtype: CacheDtype::Bf16,
            index_dtype: CacheDtype::Bf16,
            cache_tokens: Some(tokens),
            max_context: None,
            chunk_tokens: 256,
            max_running: 1,
            max_queued: 0,
            queue_timeout: Duration::MAX,
            blank_byte: 0xFF,
        }
    }
}

pub struct Blueprint {
    pub(crate) options: Options,
    pub(crate) architecture: Architecture,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) layout: Layout,
    pub(crate) max_context: usize,
    config: JsonFile,
}

impl Blueprint {
    pub fn read(folder: &Path, options: Options) -> Result<Self, LoadError> {
        let config = JsonFile::read(folder.join("config.json"))?;
        let architecture = Architecture::parse(&config)?;
        let checkpoint = Checkpoint::open(folder)?;

        let own_context = architecture.outline.max_position_embeddings;
        let max_context = options.max_context.unwrap_or(own_context);
        if max_context > own_context {
            tracing::warn!("--max-context {max_context} exceeds the model's own {own_context}");
        }
        let cache = architecture.cache(&options);
        let tokens = options.cache_tokens.unwrap_or_else(|| {
            let pages =
                host_memory_bytes() / DEFAULT_MEMORY_SHARE / cache.page_bytes().max(1) as u64;
            let useful = max_context.saturating_mul(options.max_running);
            useful.min((pages as usize).saturating_mul(cache.page_tokens)).max(1)
        });
        let layout = Layout::new(cache, tokens, options.max_running)?;
        let max_context = max_context.min(layout.tokens());
        Ok(Self { options, architecture, checkpoint, layout, max_context, config })
    }

    /// How much memory [`Engine::start`](crate::Engine::start) must be given.
    pub fn cache_bytes(&self) -> usize {
        self.layout.bytes()
    }

    pub fn checkpoint_bytes(&self) -> u64 {
        self.checkpoint.bytes()
    }

    pub(crate) fn fingerprint(&self, weights: blake3::Hash, device: Device) -> Fingerprint {
        let short = |hash: blake3::Hash| hash.to_hex()[..32].to_owned();
        let fields = [
            ("weights", short(weights)),
            ("config", short(blake3::hash(self.config.canonical().as_bytes()))),
            ("cache-dtype", self.options.cache_dtype.to_string()),
            ("index-dtype", self.options.index_dtype.to_string()),
            ("page-layout", self.layout.to_string()),
            ("tp", 1.to_string()),
            ("device", device.kind.into()),
            ("numerics", NUMERICS_VERSION.to_string()),
        ];
        Fingerprint(fields.into_iter().map(|(field, value)| (field.into(), value)).collect())
    }
}

/// The machine's memory, or the container's limit if that is lower.
fn host_memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let total = system.totalram.saturating_mul(system.mem_unit.into());
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    limit.and_then(|limit| limit.trim().parse().ok()).map_or(total, |limit| total.min(limit))
}
