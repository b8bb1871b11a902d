//! What can be known of a worker before any weight is read.

use std::{fs, path::Path, time::Duration};

use baton_kernels::{CacheDtype, Device, NUMERICS_VERSION};

use crate::{
    Fingerprint, Layout, LoadError, Target,
    checkpoint::{Checkpoint, JsonFile},
    models::{Architecture, Capacity},
};

/// The share of the host's memory that one worker's cache may grow to by default. Several
/// workers, each with its own weights, usually share a host.
const DEFAULT_MEMORY_SHARE: u64 = 8;
/// What is left free on a card, for scratch, graphs and NCCL: a share of it, up to a limit.
const CARD_SPARE_SHARE: usize = 8;
const CARD_SPARE_BYTES: usize = 3 << 30;

/// Where guesses at a reply's next tokens come from. They change no token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speculation {
    /// The reply's own context.
    Ngram,
    /// The model's block for multi-token prediction.
    Mtp,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub target: Target,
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
    pub speculation: Option<Speculation>,
    /// How many snapshots of a request's state the device keeps. At least 2.
    pub snapshots: usize,
    /// How long a job may wait for pages.
    pub queue_timeout: Duration,
    /// What a page holds before it is written. Tests use 0xFF, which is NaN in every format.
    pub blank_byte: u8,
}

impl Options {
    /// For one sequence of `tokens`, with the default formats.
    pub fn for_one_sequence(tokens: usize, target: Target) -> Self {
        Self {
            target,
            cache_dtype: CacheDtype::Bf16,
            index_dtype: CacheDtype::Bf16,
            cache_tokens: Some(tokens),
            max_context: None,
            chunk_tokens: 256,
            max_running: 1,
            max_queued: 0,
            speculation: None,
            snapshots: 2,
            queue_timeout: Duration::MAX,
            blank_byte: 0xFF,
        }
    }

    fn runs_mtp(&self) -> bool {
        self.speculation == Some(Speculation::Mtp)
    }

    pub(crate) fn capacity(&self) -> Capacity {
        Capacity { tokens: self.chunk_tokens + self.max_running, sequences: self.max_running }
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
        let architecture = Architecture::parse(&config, options.runs_mtp())?;
        architecture.check_ranks(options.target.ranks())?;
        let checkpoint = Checkpoint::open(folder)?;

        let own_context = architecture.outline.max_position_embeddings;
        let max_context = options.max_context.unwrap_or(own_context);
        if max_context > own_context {
            tracing::warn!("--max-context {max_context} exceeds the model's own {own_context}");
        }
        let layout =
            Layout::new(architecture.cache(&options), 1, options.max_running, options.snapshots)?;
        let mut blueprint = Self { options, architecture, checkpoint, layout, max_context, config };
        let tokens =
            blueprint.options.cache_tokens.map_or_else(|| blueprint.tokens_that_fit(), Ok)?;
        let Self { options, architecture, .. } = &blueprint;
        blueprint.layout = Layout::new(
            architecture.cache(options),
            tokens,
            options.max_running,
            options.snapshots,
        )?;
        blueprint.max_context = max_context.min(blueprint.layout.tokens());
        Ok(blueprint)
    }

    /// The layout must still be that of one page and all the state.
    fn tokens_that_fit(&self) -> Result<usize, LoadError> {
        let bytes = match &self.options.target {
            Target::Cpu { ranks, .. } => {
                (host_memory_bytes() / DEFAULT_MEMORY_SHARE) as usize / ranks
            }
            Target::Cuda(cards) => {
                let free = cards.free_bytes()?;
                let spare = CARD_SPARE_BYTES.min(free / CARD_SPARE_SHARE);
                let needed = self.survey()?.device_bytes + self.layout.bytes() + spare;
                free.checked_sub(needed).ok_or(LoadError::CardTooSmall { free, needed })?
            }
        };
        let cache = self.architecture.cache(&self.options);
        let fitting = (bytes / cache.page_bytes().max(1)).saturating_mul(cache.page_tokens);
        Ok(self.max_context.saturating_mul(self.options.max_running).min(fitting).max(1))
    }

    /// The size of each rank's cache.
    pub fn cache_bytes(&self) -> usize {
        self.layout.bytes()
    }

    pub fn cache_tokens(&self) -> usize {
        self.layout.tokens()
    }

    /// What each rank's weights and buffers take. It checks every tensor's name and shape.
    pub fn model_bytes(&self) -> Result<usize, LoadError> {
        Ok(self.survey()?.device_bytes)
    }

    pub(crate) fn fingerprint(&self, weights: blake3::Hash, device: &Device) -> Fingerprint {
        let short = |hash: blake3::Hash| hash.to_hex()[..32].to_owned();
        let fields = [
            ("weights", short(weights)),
            ("config", short(blake3::hash(self.config.canonical().as_bytes()))),
            ("cache-dtype", self.options.cache_dtype.to_string()),
            ("index-dtype", self.options.index_dtype.to_string()),
            ("page-layout", self.layout.to_string()),
            ("tp", self.options.target.ranks().to_string()),
            ("device", device.arithmetic.clone()),
            ("numerics", NUMERICS_VERSION.to_string()),
        ];
        let mtp = self.options.runs_mtp().then(|| ("speculate", "mtp".into()));
        Fingerprint(
            fields.into_iter().chain(mtp).map(|(field, value)| (field.into(), value)).collect(),
        )
    }
}

/// The machine's memory, or the container's limit if that is lower.
pub fn host_memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let total = system.totalram.saturating_mul(system.mem_unit.into());
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    limit.and_then(|limit| limit.trim().parse().ok()).map_or(total, |limit| total.min(limit))
}
