//! What can be known of a worker before any weight is read.

use std::{fs, path::Path, sync::Arc};

use baton_kernels::{CacheDtype, Device, NUMERICS_VERSION};

use crate::{
    Fingerprint, Layout, LoadError, Options, Speculation, Target,
    checkpoint::{Checkpoint, JsonFile},
    drafter::Drafter,
    dummy::Dummy,
    host_tables::HostTables,
    loader::{Loader, Source},
    models::{Architecture, Model, ModelBackend},
    quantization::Quantization,
    rank::Rank,
    target::RankCache,
};

/// The share of the host's memory that one worker's cache may grow to by default. Several
/// workers, each with its own weights, usually share a host.
const DEFAULT_MEMORY_SHARE: u64 = 8;

pub struct Blueprint {
    /// Its limits are those of one data-parallel rank.
    pub(crate) options: Options,
    pub(crate) architecture: Architecture,
    pub(crate) source: Source,
    pub(crate) tables: Option<Arc<HostTables>>,
    /// One whole cache. A GPU's has one page until the GPUs have been provisioned, unless its size was given.
    pub(crate) layout: Layout,
    pub(crate) max_context: usize,
    /// What the checkpoint can speculate with, the best first.
    pub(crate) drafters: Vec<Speculation>,
    pub(crate) config: JsonFile,
}

impl Blueprint {
    pub fn read(folder: &Path, options: Options) -> Result<Self, LoadError> {
        let mut options = options.for_one_cache();
        let mut config = JsonFile::read_config(folder)?;
        if let Some(layers) = options.layers {
            config.lower("num_hidden_layers", layers);
        }
        let trunk = Architecture::parse(&config, Drafter::None)?;
        trunk.check_layout(&options)?;
        let source = match options.dummy_weights {
            true => Source::Dummy(Dummy::read(folder, &config)?),
            false => {
                let mut checkpoint = Checkpoint::open(folder)?;
                // A checkpoint that has been widened to floats may still have its old config.
                if checkpoint.is_quantised() {
                    checkpoint.fp8_block = Quantization::read(folder, &config)?.fp8_block;
                }
                Source::Checkpoint(checkpoint)
            }
        };
        let tables = trunk.family.host_tables(folder)?.map(|own| HostTables::open(own, &source));
        let tables = tables.transpose()?.map(Arc::new);
        options.fetches_rows = tables.is_some();
        let own_drafter = trunk.family.drafter().filter(|(_, tensor)| source.has(tensor));
        let drafters =
            Vec::from_iter(own_drafter.map(|own| own.0).into_iter().chain([Speculation::Ngram]));
        options.speculation =
            options.speculation.map(|own| choose(own, &drafters, &config)).transpose()?;
        let architecture = Architecture::parse(&config, options.drafter())?;

        let own_context = architecture.outline.max_position_embeddings;
        let max_context = options.max_context.unwrap_or(own_context);
        if max_context > own_context {
            tracing::warn!("--max-context {max_context} exceeds the model's own {own_context}");
        }
        let layout =
            Layout::new(architecture.cache(&options), 1, options.max_running, options.snapshots)?;
        let mut blueprint =
            Self { options, architecture, source, tables, layout, max_context, drafters, config };
        match (blueprint.options.cache_tokens, &blueprint.options.target) {
            (Some(tokens), _) => blueprint.size_cache(tokens)?,
            (None, Target::Cpu { ranks, .. }) => {
                let bytes = (host_memory_bytes() / DEFAULT_MEMORY_SHARE) as usize / ranks;
                let page_bytes = blueprint.architecture.cache(&blueprint.options).page_bytes();
                blueprint.size_cache(blueprint.tokens_in(bytes, page_bytes))?;
            }
            (None, Target::Cuda(_)) => {}
        }
        Ok(blueprint)
    }

    /// Never [`Speculation::Auto`].
    pub fn speculation(&self) -> Option<Speculation> {
        self.options.speculation
    }

    pub(crate) fn rank(&self, index: usize) -> Rank {
        self.architecture.rank(self.options.parallelism(), index, self.options.sum_parts)
    }

    /// Where a rank keeps its share of the cache.
    pub(crate) fn layout_of(&self, rank: Rank) -> Result<Layout, LoadError> {
        self.layout.with_spec(self.architecture.cache_of(&self.options, rank))
    }

    pub(crate) fn rank_caches(&self) -> Result<Vec<RankCache>, LoadError> {
        let holding = |index| {
            let own = self.layout_of(self.rank(index))?;
            Ok(RankCache { shard: own.shard_of(&self.layout), bytes: own.bytes() })
        };
        (0..self.options.target.ranks()).map(holding).collect()
    }

    /// Loads one rank's share of the model. Without `progress`, no weight is read.
    pub(crate) fn load_rank<B: ModelBackend>(
        &self,
        backend: &mut B,
        index: usize,
        progress: Option<&mut dyn FnMut(u64)>,
    ) -> Result<Model<B>, LoadError> {
        if self.options.cache_dtype == CacheDtype::F32 {
            backend.be_precise();
        }
        let rank = self.rank(index);
        let mut loader = Loader::new(&self.source, backend, rank, progress.map(|own| own as _));
        let layout = self.layout_of(rank)?;
        self.architecture.load(&mut loader, &layout, self.options.capacity(), self.tables.clone())
    }

    pub(crate) fn host_table_bytes(&self) -> u64 {
        self.tables.as_ref().map_or(0, |tables| tables.bytes())
    }

    pub(crate) fn layout_for(&self, tokens: usize) -> Result<Layout, LoadError> {
        let Self { architecture, options, .. } = self;
        Layout::new(architecture.cache(options), tokens, options.max_running, options.snapshots)
    }

    pub(crate) fn size_cache(&mut self, tokens: usize) -> Result<(), LoadError> {
        self.layout = self.layout_for(tokens)?;
        self.max_context = self.max_context.min(self.layout.tokens());
        Ok(())
    }

    /// The tokens that `bytes` of pages hold, or all that the running requests could ever use.
    pub(crate) fn tokens_in(&self, bytes: usize, page_bytes: usize) -> usize {
        let page_tokens = self.layout.page_tokens();
        let fitting = (bytes / page_bytes.max(1)).saturating_mul(page_tokens);
        let longest = self.layout.pages_for(self.max_context).saturating_mul(page_tokens);
        longest.saturating_mul(self.options.max_running).min(fitting).max(1)
    }

    pub(crate) fn fingerprint(&self, weights: blake3::Hash, device: &Device) -> Fingerprint {
        let short = |hash: blake3::Hash| hash.to_hex()[..32].to_owned();
        let fields = [
            ("weights", short(weights)),
            ("config", short(blake3::hash(self.config.canonical().as_bytes()))),
            ("cache-dtype", self.options.cache_dtype.to_string()),
            ("index-dtype", self.options.index_dtype.to_string()),
            ("page-layout", self.layout.to_string()),
            // The released name of this field is "tp", since tpN has N parts.
            ("tp", self.options.sum_parts.to_string()),
            ("device", device.arithmetic.clone()),
            ("numerics", NUMERICS_VERSION.to_string()),
        ];
        let with_state = self.speculation().filter(|_| self.options.drafter() != Drafter::None);
        let drafter = with_state.map(|kind| ("speculate", kind.name().into()));
        let dummy = self.options.dummy_weights.then(|| ("load-format", "dummy".into()));
        let fields = fields
            .into_iter()
            .chain(drafter)
            .chain(dummy)
            .chain(self.architecture.family.correction());
        Fingerprint(fields.map(|(field, value)| (field.into(), value)).collect())
    }
}

fn choose(
    wanted: Speculation,
    drafters: &[Speculation],
    config: &JsonFile,
) -> Result<Speculation, LoadError> {
    let chosen = drafters.iter().find(|&&own| own == wanted || wanted == Speculation::Auto);
    chosen.copied().ok_or_else(|| {
        let lacking = if wanted == Speculation::Mtp { "MTP block" } else { "DSpark drafter" };
        let names = Vec::from_iter(drafters.iter().map(|own| own.name())).join(" or ");
        config.unsupported(format!("it has no {lacking}; its --speculate can be {names}"))
    })
}

/// The machine's memory, or the limit of the container or the systemd unit if that is lower.
pub fn host_memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let total = system.totalram.saturating_mul(system.mem_unit.into());
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(Path::new("/sys/fs/cgroup"), &groups).map_or(total, |limit| total.min(limit))
}

/// The lowest `memory.max` of the process's own group and of those above it.
fn cgroup_limit(root: &Path, groups: &str) -> Option<u64> {
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let limit = |group: &Path| {
        fs::read_to_string(root.join(group).join("memory.max")).ok()?.trim().parse().ok()
    };
    Path::new(own).ancestors().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_units_memory_limit_is_found_above_its_own_group() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("slice/unit")).unwrap();
        fs::write(root.path().join("slice/memory.max"), "4096\n").unwrap();
        fs::write(root.path().join("slice/unit/memory.max"), "max\n").unwrap();
        assert_eq!(cgroup_limit(root.path(), "0::/slice/unit\n"), Some(4096));
        assert_eq!(cgroup_limit(root.path(), "0::/\n"), None);
    }
}
