//! A toy model, whose every token depends on every byte that its sequence has cached.
//!
//! Its executor runs each step as late as it may, so a page that is reused while a step is in
//! flight spoils a reply.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use baton_engine::{
    Constraint, Generation, Sampled,
    parts::{Executor, StepOutput, StepPlan},
};
use baton_kernels::{
    BackendError, Batch, BatchRow, CacheMemory, Drafted, Draw, Edit, Input, ModelPart,
};

use crate::memory::Memory;

pub const VOCABULARY: u32 = 5;
pub const PAGE_TOKENS: usize = 4;
/// Of one token in each of the two pools of `Layout::tiny`, and of its state.
const ROW_BYTES: usize = 16;
const STATE_BYTES: usize = 24;

/// A constraint: no token comes twice in a row.
#[derive(Clone, Default)]
pub struct NoRepeats(Option<u32>);

pub struct ToyExecutor {
    memory: Arc<Memory>,
    steps: VecDeque<(StepPlan, Vec<Draw>)>,
    last_tokens: Vec<u32>,
}

fn mix(hash: u64, more: u64) -> u64 {
    let mixed = (hash ^ more).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(1);
    mixed ^ mixed >> 29
}

fn row(state: u64, pool: usize) -> [u64; 2] {
    [0, 1].map(|half| mix(state, (2 * pool + half) as u64))
}

/// `penalized` is the number of tokens that the reply has used, if it has a penalty.
fn choose(logits: u64, penalized: usize, is_allowed: impl Fn(u32) -> bool) -> u32 {
    let first = (mix(logits, penalized as u64) % u64::from(VOCABULARY)) as u32;
    (first..).map(|token| token % VOCABULARY).find(|&token| is_allowed(token)).unwrap()
}

/// The reply that an undisturbed run gives, worked out without a cache.
pub fn expected_reply(generation: &Generation, is_constrained: bool) -> Vec<u32> {
    let mut tokens = generation.prompt.clone();
    let mut state = 0;
    let mut cached = 0;
    for position in 0.. {
        state = mix(state, tokens[position].into());
        cached = [0, 1].into_iter().flat_map(|pool| row(state, pool)).fold(cached, mix);
        if position + 1 < generation.prompt.len() {
            continue;
        }
        let reply = &tokens[generation.prompt.len()..];
        let has_penalty = generation.sampling.presence_penalty != 0.0;
        let penalized = (0..VOCABULARY).filter(|own| has_penalty && reply.contains(own)).count();
        let banned = reply.last().copied().filter(|_| is_constrained);
        let token = choose(mix(cached, state), penalized, |token| Some(token) != banned);
        let is_last = reply.len() + 1 == generation.max_tokens;
        tokens.push(token);
        if is_last || generation.stop_tokens.contains(&token) {
            break;
        }
    }
    tokens.split_off(generation.prompt.len())
}

impl Constraint for NoRepeats {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        Ok(vec![self.0.map_or(u32::MAX, |last| !(1 << last))])
    }

    fn observe(&mut self, token: u32) -> Result<(), String> {
        self.0 = Some(token);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

impl ToyExecutor {
    pub fn new(memory: Arc<Memory>) -> Self {
        Self { memory, steps: VecDeque::new(), last_tokens: Vec::new() }
    }

    fn edit(&self, edit: Edit) {
        match edit {
            Edit::Fill { bytes, byte } => self.memory.write(bytes.start, &vec![byte; bytes.len()]),
            Edit::Copy { from, to } => self.memory.write(to, &self.memory.read(from)),
        }
    }

    fn row_bytes(&self, pages: &[u32], position: usize, pool: usize) -> Range<usize> {
        let page = pool * self.memory.pages + pages[position / PAGE_TOKENS] as usize;
        let start = (page * PAGE_TOKENS + position % PAGE_TOKENS) * ROW_BYTES;
        start..start + ROW_BYTES
    }

    fn state_start(&self, slot: u32) -> usize {
        2 * self.memory.pages * PAGE_TOKENS * ROW_BYTES + slot as usize * STATE_BYTES
    }

    /// Gives the row's logits, if it wants them. `state` goes from that of the row before to this
    /// one's, and is stored only for a known token of the trunk.
    fn forward(&self, token: &BatchRow<'_>, part: ModelPart, state: &mut u64) -> Option<u64> {
        let id = match token.input {
            Input::Token(id) => id,
            Input::Sampled(draw) => {
                self.memory.world.tell("a token stayed on the device", None);
                self.last_tokens[draw]
            }
        };
        let slot = self.state_start(token.slot);
        let [before] = match token {
            BatchRow { position: 0, .. } => [0],
            BatchRow { is_draft: true, .. } => [*state],
            _ => self.memory.words(slot),
        };
        *state = mix(before, id.into());
        if part == ModelPart::Main && !token.is_draft {
            self.memory.write(slot, &state.to_le_bytes());
        }
        for pool in 0..2 {
            let start = self.row_bytes(token.pages, token.position, pool).start;
            self.memory.write(start, row(*state, pool).map(u64::to_le_bytes).as_flattened());
        }
        token.wants_logits.then(|| {
            let rows = (0..=token.position).flat_map(|position| [(position, 0), (position, 1)]);
            let starts = rows.map(|(at, pool)| self.row_bytes(token.pages, at, pool).start);
            mix(starts.flat_map(|start| self.memory.words::<2>(start)).fold(0, mix), *state)
        })
    }

    /// Draws each row's token, and stores the state after each draft token that is accepted.
    fn run(&self, batch: &Batch, draws: Vec<Draw>) -> Vec<u32> {
        assert_eq!(batch.logit_rows(), draws.len());
        let world = &self.memory.world;
        let mut tokens = Vec::new();
        let mut state = 0;
        let mut is_accepted = true;
        for row in batch.rows() {
            let logits = self.forward(&row, batch.part, &mut state);
            is_accepted = !row.is_draft
                || is_accepted && tokens.last().map(|&own| Input::Token(own)) == Some(row.input);
            if row.is_draft && is_accepted {
                self.memory.write(self.state_start(row.slot), &state.to_le_bytes());
            }
            let Some(logits) = logits else { continue };
            let draw = &draws[tokens.len()];
            let is_wrong = batch.part == ModelPart::Draft && world.chance(0.3);
            let is_allowed = |token| draw.allowed.as_ref().is_none_or(|m| m[0] >> token & 1 == 1);
            tokens.push(choose(logits + u64::from(is_wrong), draw.adjustments.len(), is_allowed));
        }
        tokens
    }
}

impl Executor for ToyExecutor {
    fn submit(&mut self, mut plans: Vec<StepPlan>) -> Result<(), BackendError> {
        self.steps.push_back((plans.remove(0), Vec::new()));
        Ok(())
    }

    fn sample(&mut self, mut draws: Vec<Vec<Draw>>) -> Result<(), BackendError> {
        self.steps.back_mut().unwrap().1 = draws.remove(0);
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<StepOutput>, BackendError> {
        let (StepPlan { before, batch, after, seal }, draws) = self.steps.pop_front().unwrap();
        for edit in before {
            self.edit(edit);
        }
        let mut drafted = Vec::new();
        if batch.part == ModelPart::BlockDraft {
            let token = || self.memory.world.below(VOCABULARY as usize) as u32;
            drafted.resize_with(batch.tokens(), || Drafted { token: token(), confidence: 4.0 });
            self.last_tokens.clear();
        } else {
            self.last_tokens = self.run(&batch, draws);
        }
        for edit in after {
            self.edit(edit);
        }
        let sampled = |&token| Ok(Sampled { token, ..Sampled::default() });
        let drawn = self.last_tokens.iter().map(sampled).collect();
        Ok(vec![StepOutput { drawn, drafted, checksums: self.memory.bytes.checksums(&seal) }])
    }

    fn check_weights(&mut self) -> Result<(), BackendError> {
        unreachable!("the toy model has no weights")
    }
}
