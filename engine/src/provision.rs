//! Opens a worker's devices, settles what goes on them, and loads the model.
//!
//! On a GPU the order matters. NCCL, the kernels and the scratch of the largest step take their
//! memory first. The weights and the graphs are then counted, and the cache gets what is left. Once
//! the graphs are captured nothing more is allocated, so no traffic can exhaust the GPU.

use std::sync::Arc;

use baton_kernels::{
    Backend, BackendError, Cpu, Cuda, Device, Draw, Footprint, Gpus, HostMemory, Replicas,
};

use crate::{
    Blueprint, Cores, Fingerprint, LoadError, Target,
    executor::{ModelRunner, RankRunner, StepPlan, TpGroup},
    host_memory_bytes,
    loader::Loader,
    models::ModelBackend,
    rank::Rank,
    self_test,
    target::{cpu_cache, cuda_cache},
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
    pub cache: Replicas,
    pub device: Device,
    pub fingerprint: Fingerprint,
}

impl Blueprint {
    /// It reads no weight, and checks every tensor's name and shape.
    pub fn provision(mut self) -> Result<Provision, LoadError> {
        let model_bytes = self.survey()?.device_bytes;
        let (devices, model_bytes) = match self.options.target.clone() {
            Target::Cpu { ranks, threads } => {
                (Devices::Cpu(Cpu::ranks(ranks, threads)?), model_bytes)
            }
            Target::Cuda(gpus) => {
                let (ranks, footprint) = self.provision_gpus(&gpus, model_bytes)?;
                (Devices::Cuda(ranks), footprint.model_bytes)
            }
        };
        Ok(Provision { blueprint: self, devices, model_bytes })
    }

    fn provision_gpus(
        &mut self,
        gpus: &Gpus,
        estimated_model_bytes: usize,
    ) -> Result<(Vec<Cuda>, Footprint), LoadError> {
        let mut ranks = Cuda::ranks(gpus)?;
        if let Some(count) = self.options.looped_ranks {
            ranks[0].loop_back(count);
        }
        // This refuses a hopeless GPU at once, before any kernel is compiled.
        let least_cache_bytes = self.layout_for(1)?.bytes();
        spare_bytes(ranks[0].free_bytes()?, estimated_model_bytes + least_cache_bytes)?;
        let shapes = self.architecture.shapes(&self.options);
        if self.options.self_test
            && let Some(wrong) = self_test::on_ranks(gpus, &mut ranks, shapes)?
        {
            return Err(BackendError::SelfTest(wrong).into());
        }

        let margin = GPU_MARGIN_BYTES.min(gpus.total_bytes()? / GPU_MARGIN_SHARE);
        let mut first = None;
        let mut spare = usize::MAX;
        for (index, cuda) in ranks.iter_mut().enumerate() {
            let logit_rows = self.options.capacity().logit_rows;
            if self.options.verifies_drafts() {
                cuda.expect_drafts(logit_rows)?;
            } else if self.options.decodes {
                cuda.keep_sampled_tokens(logit_rows)?;
            }
            let footprint = cuda.survey(|cuda| self.rehearse(cuda, index))?;
            // An operator who sets the cache's size may know better than the two estimates.
            let estimated = match self.options.cache_tokens {
                Some(_) => 0,
                None => footprint.graph_bytes + margin,
            };
            let needed = footprint.model_bytes + least_cache_bytes + estimated;
            spare = spare.min(spare_bytes(cuda.free_bytes()?, needed)?);
            first.get_or_insert(footprint);
        }
        self.fit_cache(spare, least_cache_bytes)?;
        Ok((ranks, first.unwrap_or_default()))
    }

    fn rehearse(&self, cuda: &mut Cuda, index: usize) -> Result<(), LoadError> {
        let rank = Rank { index, count: self.options.tensor_parallelism() };
        let mut loader = Loader::new(&self.source, cuda, rank, None);
        let mut model =
            self.architecture.load(&mut loader, &self.layout, self.options.capacity())?;
        let mut runner = RankRunner { model: &mut model, backend: cuda };
        for batch in self.largest_steps() {
            let draws = if index == 0 { self.options.capacity().logit_rows } else { 0 };
            let plan = StepPlan { batch, ..StepPlan::default() };
            runner.submit(&plan)?;
            runner.end_step(&plan, &vec![Draw::default(); draws])?;
            runner.backend.wait_for_step()?;
        }
        Ok(self.graph_steps().try_for_each(|batch| runner.capture(&batch))?)
    }

    /// Each GPU has `spare` bytes beyond the least cache, which has one page and all the state.
    fn fit_cache(&mut self, spare: usize, least_cache_bytes: usize) -> Result<(), LoadError> {
        let host_bytes = host_memory_bytes();
        let is_staged = self.options.is_staged;
        if self.options.cache_tokens.is_none() {
            let staged = ((host_bytes / STAGING_SHARE) as usize).saturating_sub(least_cache_bytes);
            if is_staged && self.tokens_in(staged) < self.tokens_in(spare) {
                tracing::warn!(
                    "the cache is smaller than the cards allow, since its copy in pinned memory \
                     takes a quarter of the host's; --cache-tokens overrides that"
                );
                return self.size_cache(self.tokens_in(staged));
            }
            return self.size_cache(self.tokens_in(spare));
        }
        let bytes = self.layout.bytes();
        let free = spare + least_cache_bytes;
        if bytes > free {
            return Err(LoadError::CacheDoesNotFit { bytes, free, place: "a card" });
        }
        if is_staged && bytes as u64 > host_bytes {
            let place = "the host, which holds a copy for rooms,";
            return Err(LoadError::CacheDoesNotFit { bytes, free: host_bytes as usize, place });
        }
        Ok(())
    }
}

fn spare_bytes(free: usize, needed: usize) -> Result<usize, LoadError> {
    free.checked_sub(needed).ok_or(LoadError::GpuTooSmall { free, needed })
}

impl Provision {
    /// The size of each rank's cache.
    pub fn cache_bytes(&self) -> usize {
        self.blueprint.layout.bytes()
    }

    pub fn cache_tokens(&self) -> usize {
        self.blueprint.layout.tokens()
    }

    /// What the first rank's weights and activations take.
    pub fn model_bytes(&self) -> usize {
        self.model_bytes
    }

    /// `data_plane` is [`Self::cache_bytes`] of memory that peers read and write. `progress` is
    /// told what share of the weights has been loaded.
    pub(crate) fn load(
        self,
        data_plane: Option<HostMemory>,
        cores: Option<Arc<Cores>>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Loaded, LoadError> {
        let bytes = self.cache_bytes();
        match self.devices {
            Devices::Cpu(mut ranks) => {
                let cache = cpu_cache(&mut ranks, bytes, data_plane)?;
                for (cpu, cores) in ranks.iter_mut().zip(cores.iter().cycle().cloned()) {
                    cpu.share_cores(move || cores.are_wanted());
                }
                Loaded::new(self.blueprint, ranks, cache, progress)
            }
            Devices::Cuda(mut ranks) => {
                let cache = cuda_cache(&mut ranks, bytes, data_plane)?;
                Loaded::new(self.blueprint, ranks, cache, progress)
            }
        }
    }
}

impl Loaded {
    fn new<B: ModelBackend>(
        blueprint: Blueprint,
        backends: Vec<B>,
        cache: Replicas,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Self, LoadError> {
        let device = backends[0].device();
        let total = blueprint.survey()?.formats.values().sum::<u64>();
        let (tp_group, weights) =
            TpGroup::load(&blueprint, backends, &mut |done| progress(done as f64 / total as f64))?;
        let fingerprint = blueprint.fingerprint(weights, &device);
        Ok(Self { blueprint, executor: Box::new(tp_group), cache, device, fingerprint })
    }

    pub fn capture_graphs(&mut self) -> Result<(), BackendError> {
        if !matches!(self.blueprint.options.target, Target::Cuda(_)) {
            return Ok(());
        }
        self.blueprint.graph_steps().try_for_each(|batch| self.executor.capture(batch))
    }
}
