//! Times a model's steps by themselves, with no scheduler and no network.

use std::{collections::BTreeMap, time::Instant};

use baton_kernels::{
    BackendError, Batch, CacheDtype, Device, Draw, Filter, Profiling, Replicas, Timing,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::{Blueprint, Layout, LoadError, Provision, provision::Loaded};

/// Rows beyond this many are further tokens of the same streams, as drafts would be.
const MOST_STREAMS: usize = 80;
const NOISE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error("{tokens} tokens do not fit in a context of {limit}, which the cache may be bounding")]
    TooLong { tokens: usize, limit: usize },
    #[error("the model produced a NaN or an infinity, so its times would mean little")]
    NotFinite,
}

pub struct Bench {
    loaded: Loaded,
    random: ChaCha8Rng,
}

/// One decode step, or all the steps of one prompt.
#[derive(Serialize)]
pub struct Measurement {
    /// By the host's clock.
    pub seconds: f64,
    /// How much of that a GPU was computing, by its own clock.
    pub busy_seconds: Option<f64>,
    /// Whether the cache was too small to give each stream pages of its own.
    pub shares_pages: bool,
    /// The costliest first. They are timed in a run of their own.
    pub kernels: Vec<KernelCost>,
}

/// All the launches of one kernel at one shape.
#[derive(Clone, Default, Serialize)]
pub struct KernelCost {
    pub name: &'static str,
    pub shape: String,
    pub launches: usize,
    pub seconds: f64,
    /// The least that they must read of weights and cache, and the FLOP of their products.
    pub bytes: f64,
    pub flop: f64,
    /// For a GPU's product, the blocks of one launch that have work to do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<usize>,
}

impl Provision {
    pub fn bench(self) -> Result<Bench, BenchError> {
        let mut loaded = self.load(None, None, &mut |_| ())?;
        loaded.capture_graphs()?;
        let mut random = ChaCha8Rng::seed_from_u64(1);
        for cache in &loaded.caches {
            fill_cache(cache, &loaded.blueprint.layout, &mut random);
        }
        Ok(Bench { loaded, random })
    }
}

impl Bench {
    pub fn device(&self) -> &Device {
        &self.loaded.device
    }

    /// The median of `repeats` steps of `rows` tokens, whose streams are `context` tokens long.
    pub fn decode(
        &mut self,
        rows: usize,
        context: usize,
        repeats: usize,
    ) -> Result<Measurement, BenchError> {
        let streams = rows.min(MOST_STREAMS);
        let draw =
            Draw { filter: Filter { temperature: 1.0, ..Filter::GREEDY }, ..Draw::default() };
        let draw = Draw { uniform: 0.5, ..draw };
        let data_ranks = self.loaded.blueprint.options.parallelism().data_ranks();
        // Each step has new tokens, and so reads other experts than the last.
        let step = |bench: &mut Self| {
            let mut batches = vec![Batch::default(); bench.loaded.caches.len()];
            for stream in 0..streams {
                let Some(batch) = batches.get_mut(stream % data_ranks) else { continue };
                let tokens = (rows + streams - 1 - stream) / streams;
                bench.push(
                    batch,
                    stream / data_ranks,
                    context.saturating_sub(tokens),
                    tokens,
                    context,
                )?;
                batch.want_logits_after_last(tokens);
            }
            let executor = &mut bench.loaded.executor;
            let draws = batches.iter().map(|own| vec![draw.clone(); own.logit_rows()]).collect();
            executor.start(batches, draws)?;
            let drawn = Vec::from_iter(executor.wait()?.into_iter().flat_map(|own| own.drawn));
            drawn.iter().all(Result::is_ok).then_some(()).ok_or(BenchError::NotFinite)
        };
        step(self)?;
        let layout = &self.loaded.blueprint.layout;
        let shares_pages = streams.div_ceil(data_ranks) * layout.pages_for(context)
            > layout.pages_for(layout.tokens());
        Ok(Measurement { shares_pages, ..self.measure(repeats, step)? })
    }

    /// One prompt of `tokens`, in chunks, as a prefill worker computes it. In a `full_pass` every
    /// token goes through every layer, as for prompt logprobs.
    pub fn prefill(&mut self, tokens: usize, full_pass: bool) -> Result<Measurement, BenchError> {
        let Blueprint { options, layout, .. } = &self.loaded.blueprint;
        let (chunk_tokens, steps_in_flight) = (options.chunk_tokens, options.steps_in_flight());
        let tail_tokens = layout.tail_tokens().filter(|_| !full_pass).unwrap_or(tokens);
        let prompt = |bench: &mut Self, tokens: usize| {
            let tail_start = tokens.saturating_sub(tail_tokens);
            let mut in_flight = 0;
            for stretch in [0..tail_start, tail_start..tokens] {
                for first in stretch.clone().step_by(chunk_tokens) {
                    if in_flight == steps_in_flight {
                        bench.loaded.executor.wait()?;
                        in_flight -= 1;
                    }
                    let ranks = bench.loaded.caches.len();
                    let mut batches = vec![Batch::default(); ranks];
                    if first < tail_start {
                        batches[0].end_tail();
                    }
                    let count = chunk_tokens.min(stretch.end - first);
                    bench.push(&mut batches[0], 0, first, count, tokens)?;
                    bench.loaded.executor.start(batches, vec![Vec::new(); ranks])?;
                    in_flight += 1;
                }
            }
            (0..in_flight).try_for_each(|_| Ok(bench.loaded.executor.wait().map(drop)?))
        };
        prompt(self, tokens.min(chunk_tokens))?;
        self.measure(1, |bench| prompt(bench, tokens))
    }

    fn measure(
        &mut self,
        repeats: usize,
        run: impl Fn(&mut Self) -> Result<(), BenchError>,
    ) -> Result<Measurement, BenchError> {
        let mut runs = Vec::new();
        self.loaded.executor.profile(Profiling::Steps)?;
        for _ in 0..repeats.max(1) {
            let start = Instant::now();
            run(self)?;
            let seconds = start.elapsed().as_secs_f64();
            let timings = self.loaded.executor.profile(Profiling::Steps)?;
            runs.push((seconds, timings.iter().map(|timing| timing.seconds).reduce(|a, b| a + b)));
        }
        runs.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (seconds, busy_seconds) = runs[runs.len() / 2];

        self.loaded.executor.profile(Profiling::Kernels)?;
        run(self)?;
        let kernels = add_up(self.loaded.executor.profile(Profiling::Off)?);
        Ok(Measurement { seconds, busy_seconds, shares_pages: false, kernels })
    }

    /// Adds `count` random tokens of a stream that has pages for `context`.
    fn push(
        &mut self,
        batch: &mut Batch,
        stream: usize,
        first_position: usize,
        count: usize,
        context: usize,
    ) -> Result<(), BenchError> {
        let blueprint = &self.loaded.blueprint;
        let tokens = context.max(first_position + count);
        let limit = blueprint.max_context;
        if tokens > limit {
            return Err(BenchError::TooLong { tokens, limit });
        }
        let vocabulary = blueprint.architecture.outline.vocab_size as u32;
        let ids = Vec::from_iter((0..count).map(|_| self.random.random_range(0..vocabulary)));
        let layout = &blueprint.layout;
        let own = layout.pages_for(tokens);
        let all = layout.pages_for(layout.tokens());
        let pages = (0..own).map(|page| ((stream * own + page) % all) as u32);
        batch.push(&ids, first_position, stream as u32, &Vec::from_iter(pages));
        Ok(())
    }
}

/// Pages get noise, since equal index keys would all tie and the first ones would be picked.
fn fill_cache(cache: &Replicas, layout: &Layout, random: &mut ChaCha8Rng) {
    cache.fill(0..layout.bytes(), 0);
    let pages = layout.pages_for(layout.tokens());
    for (pool, range) in layout.page_ranges(0..pages as u32) {
        // These bytes are finite and small in every format, but a sign would be a huge scale.
        let sign = if layout.row(pool as usize).dtype == CacheDtype::Fp8 { 0 } else { 0x80 };
        let byte = |_| random.random::<u8>() & (sign | 0x03) | 0x3C;
        let whole_pages = NOISE_BYTES.next_multiple_of(range.len() / pages);
        let noise = Vec::from_iter((0..range.len().min(whole_pages)).map(byte));
        cache.copy_in(&[(range.start, &noise)]);
        let mut filled = noise.len();
        while filled < range.len() {
            let more = filled.min(range.len() - filled);
            cache.copy_within(range.start..range.start + more, range.start + filled);
            filled += more;
        }
    }
}

fn add_up(timings: Vec<Timing>) -> Vec<KernelCost> {
    let mut costs = BTreeMap::new();
    for Timing { kernel: name, seconds, work } in timings {
        let blank = KernelCost { name, shape: work.shape.clone(), ..KernelCost::default() };
        let cost: &mut KernelCost = costs.entry((name, work.shape)).or_insert(blank);
        cost.launches += 1;
        cost.seconds += seconds;
        cost.bytes += work.bytes;
        cost.flop += work.flop;
        cost.blocks = (work.blocks > 0).then_some(work.blocks);
    }
    let mut costs = Vec::from_iter(costs.into_values());
    costs.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    costs
}
