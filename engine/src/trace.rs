//! Runs one prompt and sums up the result of each operation.

use baton_kernels::{BackendError, Batch, Cpu, Cuda, Drafted, Draw, ModelPart, Replicas, Split};

use crate::{
    Blueprint, LoadError, RequestError, Speculation, Target,
    drafter::{Drafter, mtp_guess, push_draft},
    executor::{RankRunner, StepPlan},
    models::{ModelBackend, Pass},
    scheduler::NgramIndex,
    target::{cpu_caches, cuda_caches},
};

const SKETCH: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Prompt(#[from] RequestError),
    #[error(transparent)]
    Backend(#[from] BackendError),
}

pub struct Trace {
    pub observations: Vec<Observation>,
    /// What the drafter guesses after the last token, before the trunk has seen that.
    pub draft: Vec<Drafted>,
}

/// One operation's results for all the tokens.
pub struct Observation {
    pub layer: Option<usize>,
    pub operation: &'static str,
    pub nans: usize,
    pub infinities: usize,
    /// Of the finite values.
    pub largest: f32,
    count: usize,
    squares: f64,
    /// Sums of the values under scattered signs. The distance between two runs' sketches is about
    /// that between their values, which a large model has too many of to keep.
    sketch: Box<[f64; SKETCH]>,
}

impl Blueprint {
    /// The target must have one rank.
    pub fn trace(&self, tokens: &[u32]) -> Result<Trace, TraceError> {
        self.check_prompt(tokens)?;
        match &self.options.target {
            &Target::Cpu { threads, .. } => {
                let mut ranks = Cpu::ranks(1, Split::Tensor, threads)?;
                let cache = cpu_caches(&mut ranks, self, None)?.remove(0);
                self.trace_on(ranks, cache, tokens)
            }
            // A wrong kernel is what a trace may be looking for, so it must not stop it.
            Target::Cuda(gpus) => {
                let mut ranks = Cuda::ranks(gpus, Split::Tensor)?;
                let cache = cuda_caches(&mut ranks, self, None)?.remove(0);
                self.trace_on(ranks, cache, tokens)
            }
        }
    }

    fn trace_on(
        &self,
        mut backends: Vec<impl ModelBackend>,
        cache: Replicas,
        tokens: &[u32],
    ) -> Result<Trace, TraceError> {
        let mut backend = backends.remove(0);
        let capacity = self.options.capacity();
        cache.fill(0..self.layout.bytes(), self.options.blank_byte);
        let mut model = self.load_rank(&mut backend, 0, Some(&mut |_| ()))?;

        let pages = Vec::from_iter(0..self.layout.pages_for(tokens.len()) as u32);
        let mut observations = Vec::<Observation>::new();
        let mut failure = Ok(());
        let mut draft = Vec::new();
        let has_drafter = self.options.drafter() != Drafter::None;
        let (known, anchor) = tokens.split_at(tokens.len() - usize::from(has_drafter));
        let mut position = 0;
        for chunk in known.chunks(capacity.tokens).chain(anchor.chunks(1)) {
            if position == known.len() {
                let runner = RankRunner { model: &mut model, backend: &mut backend };
                draft = self.draft(runner, chunk[0], position, &pages)?;
            }
            let mut batch = Batch::default();
            batch.push(chunk, position, 0, &pages);
            batch.follow(&tokens[..position]);
            batch.want_logits();
            model.begin(&mut backend, &batch);
            let mut next = 0;
            let mut observer = |layer, operation, values: Result<Vec<f32>, _>| {
                if next == observations.len() {
                    observations.push(Observation::new(layer, operation));
                }
                match values {
                    Ok(values) => observations[next].add(&values),
                    Err(error) => failure = Err(error),
                }
                next += 1;
            };
            model.forward(&mut Pass::new(&mut backend, true, Some(&mut observer)), ModelPart::Main);
            backend.finish()?;
            position += chunk.len();
        }
        if self.speculation() == Some(Speculation::Ngram) {
            draft = NgramIndex::default().guess(tokens);
        }
        Ok(failure.map(|()| Trace { observations, draft })?)
    }

    /// An MTP block's token is its likeliest.
    fn draft<B: ModelBackend>(
        &self,
        mut runner: RankRunner<'_, B>,
        anchor: u32,
        position: usize,
        pages: &[u32],
    ) -> Result<Vec<Drafted>, BackendError> {
        let mut plan = StepPlan::default();
        let block = self.architecture.family.draft_block();
        push_draft(&mut plan.batch, block, anchor, position, 0, pages);
        runner.submit(&plan)?;
        runner.end_step(&plan, block.is_none().then(Draw::default).as_slice())?;
        let drawn = runner.backend.wait_for_step()?;
        Ok(match block {
            Some(block) => runner.backend.drafted(block.tokens),
            None => drawn.iter().flatten().map(mtp_guess).collect(),
        })
    }

    fn check_prompt(&self, tokens: &[u32]) -> Result<(), RequestError> {
        let vocabulary = self.architecture.outline.vocab_size;
        if tokens.is_empty() || tokens.iter().any(|&id| id as usize >= vocabulary) {
            Err(RequestError::Invalid(format!(
                "the prompt must be at least one id below {vocabulary}"
            )))
        } else if tokens.len() > self.max_context {
            Err(RequestError::TooLong { tokens: tokens.len(), limit: self.max_context })
        } else {
            Ok(())
        }
    }
}

impl Observation {
    fn new(layer: Option<usize>, operation: &'static str) -> Self {
        let sketch = Box::new([0.0; SKETCH]);
        Self {
            layer,
            operation,
            nans: 0,
            infinities: 0,
            largest: 0.0,
            count: 0,
            squares: 0.0,
            sketch,
        }
    }

    fn add(&mut self, values: &[f32]) {
        for &value in values {
            self.count += 1;
            self.nans += usize::from(value.is_nan());
            self.infinities += usize::from(value.is_infinite());
            if value.is_finite() {
                let hash = (self.count as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
                let hash = (hash ^ hash >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 32;
                let signed = if hash >> 31 == 0 { value } else { -value };
                self.sketch[hash as usize % SKETCH] += f64::from(signed);
                self.squares += f64::from(value).powi(2);
                self.largest = self.largest.max(value.abs());
            }
        }
    }

    /// The root mean square of the finite values.
    pub fn rms(&self) -> f64 {
        (self.squares / (self.count - self.nans - self.infinities).max(1) as f64).sqrt()
    }

    /// An estimate of `|self - other| / |self|`. It is exactly 0 for equal values, and infinite if
    /// one has more NaNs or infinities.
    pub fn distance(&self, other: &Self) -> f64 {
        if (self.count, self.nans, self.infinities) != (other.count, other.nans, other.infinities) {
            return f64::INFINITY;
        }
        let squares: f64 =
            self.sketch.iter().zip(*other.sketch).map(|(a, b)| (a - b).powi(2)).sum();
        (squares / self.squares.max(f64::MIN_POSITIVE)).sqrt()
    }
}
