//! Opens a worker's devices, settles what goes on them, and loads the model.
//!
//! On a GPU the order matters. NCCL, the kernels and the scratch of the largest step take their
//! memory first. The weights and the graphs are then counted, and the cache gets what is left. Once
//! the graphs are captured nothing more is allocated, so no traffic can exhaust the GPU.

use std::{sync::Arc, thread};

use baton_kernels::{
    Backend, BackendError, Cpu, Cuda, Device, Draw, Gpus, HostMemory, Replicas, Split,
};

use crate::{
    Blueprint, Cores, Fingerprint, LoadError, Options, Target,
    executor::{ModelRunner, RankGroup, RankRunner, StepPlan},
    host_memory_bytes,
    models::ModelBackend,
    self_test,
    target::{RankCache, cpu_caches, cuda_caches},
};

/// What stays free on a GPU, for the driver's own use: a share of it, up to a limit.
const GPU_MARGIN_SHARE: usize = 16;
const GPU_MARGIN_BYTES: usize = 1 << 30;
/// The share of the host's memory that one worker's staging may pin by default.
const STAGING_SHARE: u64 = 4;

/// A blueprint whose devices are open, and whose cache has its size.
pub struct Provision {
    pub(crate) blueprint: Blueprint,
    devices: Devices,
    /// An estimate for all ranks together.
    model_bytes: usize,
}

enum Devices {
    Cpu(Vec<Cpu>),
    Cuda(Vec<Cuda>),
}

/// A model on its devices.
pub(crate) struct Loaded {
    pub blueprint: Blueprint,
    pub executor: Box<dyn ModelRunner>,
    /// One for each data-parallel rank.
    pub caches: Vec<Replicas>,
    pub device: Device,
    pub fingerprint: Fingerprint,
}

impl Blueprint {
    /// It reads no weight, and checks every tensor's name and shape.
    pub fn provision(mut self) -> Result<Provision, LoadError> {
        let estimate = |index| Ok(self.survey(index)?.device_bytes());
        let estimates: Vec<usize> =
            (0..self.options.target.ranks()).map(estimate).collect::<Result<_, LoadError>>()?;
        let split = self.options.parallelism().split;
        let devices = match self.options.target.clone() {
            Target::Cpu { ranks, threads } => Devices::Cpu(Cpu::ranks(ranks, split, threads)?),
            Target::Cuda(gpus) => Devices::Cuda(self.provision_gpus(&gpus, &estimates)?),
        };
        Ok(Provision { blueprint: self, devices, model_bytes: estimates.iter().sum() })
    }

    fn provision_gpus(
        &mut self,
        gpus: &Gpus,
        model_bytes: &[usize],
    ) -> Result<Vec<Cuda>, LoadError> {
        let mut ranks = Cuda::ranks(gpus, self.options.split)?;
        if self.options.looped_ranks.is_some() {
            ranks[0].loop_back(self.options.parallelism());
        }
        // This refuses a hopeless GPU at once, before any kernel is compiled.
        for (index, cuda) in ranks.iter().enumerate() {
            spare_bytes(cuda.free_bytes()?, model_bytes[index] + self.least_cache_bytes(index)?)?;
        }
        let shapes = self.architecture.shapes(&self.options);
        if self.options.self_test
            && let Some(wrong) = self_test::on_ranks(gpus, &mut ranks, shapes)?
        {
            return Err(BackendError::SelfTest(wrong).into());
        }

        let margin = GPU_MARGIN_BYTES.min(gpus.total_bytes()? / GPU_MARGIN_SHARE);
        let mut spare = Vec::new();
        for (index, cuda) in ranks.iter_mut().enumerate() {
            let logit_rows = self.options.capacity().logit_rows;
            if self.options.verifies_drafts() {
                cuda.expect_drafts(logit_rows)?;
            } else if self.options.decodes && self.options.feeds_drawn_tokens() {
                cuda.keep_sampled_tokens(logit_rows)?;
            }
            let footprint = cuda.survey(|cuda| self.rehearse(cuda, index))?;
            // An operator who sets the cache's size may know better than the two estimates.
            let estimated = match self.options.cache_tokens {
                Some(_) => 0,
                None => footprint.graph_bytes + margin,
            };
            let needed = footprint.model_bytes + self.least_cache_bytes(index)? + estimated;
            spare.push(spare_bytes(cuda.free_bytes()?, needed)?);
        }
        match self.options.cache_tokens {
            None => self.fit_cache(&spare)?,
            Some(_) => self.check_cache(&spare)?,
        }
        Ok(ranks)
    }

    /// One page and all the state.
    fn least_cache_bytes(&self, index: usize) -> Result<usize, LoadError> {
        let own = self.architecture.cache_of(&self.options, self.rank(index));
        Ok(self.layout_for(1)?.with_spec(own)?.bytes())
    }

    fn rehearse(&self, cuda: &mut Cuda, index: usize) -> Result<(), LoadError> {
        let mut model = self.load_rank(cuda, index, None)?;
        let mut runner = RankRunner { model: &mut model, backend: cuda };
        let draws =
            if self.rank(index).computes_logits { self.options.capacity().logit_rows } else { 0 };
        for batch in self.largest_steps() {
            let plan = StepPlan { batch, ..StepPlan::default() };
            runner.submit(&plan)?;
            runner.end_step(&plan, &vec![Draw::default(); draws])?;
            runner.backend.wait_for_step()?;
        }
        Ok(self.graph_steps().try_for_each(|batch| runner.capture(&batch))?)
    }

    /// Each GPU has its `spare` bytes beyond the least cache.
    fn fit_cache(&mut self, spare: &[usize]) -> Result<(), LoadError> {
        let Self { architecture, options, .. } = &*self;
        let on_card = |(index, &bytes)| {
            self.tokens_in(bytes, architecture.cache_of(options, self.rank(index)).page_bytes())
        };
        let on_cards = spare.iter().enumerate().map(on_card).min().unwrap_or(1);
        let staging = (host_memory_bytes() / STAGING_SHARE) as usize / options.caches();
        let staged = self.tokens_in(
            staging.saturating_sub(self.layout_for(1)?.bytes()),
            architecture.cache(options).page_bytes(),
        );
        if options.is_staged && staged < on_cards {
            tracing::warn!(
                "the cache is smaller than the cards allow, since its copy in pinned memory takes \
                 a quarter of the host's; --cache-tokens overrides that"
            );
            return self.size_cache(staged);
        }
        self.size_cache(on_cards)
    }

    fn check_cache(&self, spare: &[usize]) -> Result<(), LoadError> {
        for (index, RankCache { bytes, .. }) in self.rank_caches()?.into_iter().enumerate() {
            let free = spare[index] + self.least_cache_bytes(index)?;
            if bytes > free {
                return Err(LoadError::CacheDoesNotFit { bytes, free, place: "a card" });
            }
        }
        let (bytes, free) = (self.data_plane_bytes(), host_memory_bytes() as usize);
        if self.options.is_staged && bytes > free {
            let place = "the host, which holds a copy for rooms,";
            return Err(LoadError::CacheDoesNotFit { bytes, free, place });
        }
        Ok(())
    }

    fn data_plane_bytes(&self) -> usize {
        self.options.caches() * self.layout.bytes()
    }
}

fn spare_bytes(free: usize, needed: usize) -> Result<usize, LoadError> {
    free.checked_sub(needed).ok_or(LoadError::GpuTooSmall { free, needed })
}

impl Provision {
    /// The size of all its caches, each counted once.
    pub fn cache_bytes(&self) -> usize {
        self.blueprint.data_plane_bytes()
    }

    pub fn cache_tokens(&self) -> usize {
        self.blueprint.options.caches() * self.blueprint.layout.tokens()
    }

    /// What it maps beside [`Self::host_bytes`], and shares with the host's other workers.
    pub fn host_table_bytes(&self) -> u64 {
        self.blueprint.host_table_bytes()
    }

    /// The most that its weights, activations and caches take of the host's memory.
    pub fn host_bytes(&self) -> usize {
        let Options { split, is_staged, .. } = self.blueprint.options;
        match &self.devices {
            Devices::Cpu(ranks) if split == Split::Tensor => {
                self.model_bytes + ranks.len() * self.cache_bytes()
            }
            // The ranks have one copy between them, and the data plane has another.
            Devices::Cpu(_) => self.model_bytes + 2 * self.cache_bytes(),
            Devices::Cuda(_) => usize::from(is_staged) * self.cache_bytes(),
        }
    }

    /// `data_plane` is [`Self::cache_bytes`] of memory that peers read and write. `progress` is
    /// told what share of the weights has been loaded.
    pub(crate) fn load(
        self,
        data_plane: Option<HostMemory>,
        cores: Option<Arc<Cores>>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Loaded, LoadError> {
        match self.devices {
            Devices::Cpu(mut ranks) => {
                let caches = cpu_caches(&mut ranks, &self.blueprint, data_plane)?;
                for (cpu, cores) in ranks.iter_mut().zip(cores.iter().cycle().cloned()) {
                    cpu.share_cores(move || cores.are_wanted());
                }
                Loaded::new(self.blueprint, ranks, caches, progress)
            }
            Devices::Cuda(mut ranks) => {
                let caches = cuda_caches(&mut ranks, &self.blueprint, data_plane)?;
                Loaded::new(self.blueprint, ranks, caches, progress)
            }
        }
    }
}

impl Loaded {
    fn new<B: ModelBackend>(
        blueprint: Blueprint,
        backends: Vec<B>,
        caches: Vec<Replicas>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Self, LoadError> {
        let device = backends[0].device();
        let total = blueprint.survey(0)?.formats.values().sum::<u64>();
        // Beside the load, so that both find a tensor in the page cache if one has just read it.
        let (group, weights) = thread::scope(|scope| {
            let weights = scope.spawn(|| blueprint.hash_weights());
            let group = RankGroup::load(&blueprint, backends, &mut |done| {
                progress(done as f64 / total as f64)
            })?;
            Ok::<_, LoadError>((group, weights.join().or(Err(BackendError::RankLost))??))
        })?;
        let fingerprint = blueprint.fingerprint(weights, &device);
        Ok(Self { blueprint, executor: Box::new(group), caches, device, fingerprint })
    }

    pub fn capture_graphs(&mut self) -> Result<(), BackendError> {
        if !matches!(self.blueprint.options.target, Target::Cuda(_)) {
            return Ok(());
        }
        self.blueprint.graph_steps().try_for_each(|batch| self.executor.capture(batch))
    }
}
