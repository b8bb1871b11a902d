//! The host's side of `cuda/row_passes.cu`, whose headers explain the fields.

use bytemuck::{Pod, Zeroable};

use super::{
    arguments::*,
    kernel::Grid,
    module::{MOST_PASSES, Module},
    pending::{Access, Accesses},
    queue::Queue,
};
use crate::Work;

type Words = [u64; 11];

/// One block's work on each of some rows.
#[derive(Clone, PartialEq)]
pub struct Pass {
    kind: Kind,
    words: Words,
    rows: usize,
    threads: usize,
    pub shared_bytes: usize,
    pub accesses: Accesses,
}

pub trait Body: Pod {
    const KIND: Kind;
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Listed {
    kind: u16,
    chain: u16,
    rows: u32,
    body: Words,
}

macro_rules! passes {
    ($($name:ident $fields:tt)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Kind { $($name),* }

        structs!($($name $fields)*);
        $(impl Body for $name { const KIND: Kind = Kind::$name; })*
    };
}

passes! {
    Add { rows: Rows, other: Rows, width: u32, unused: u32 }
    AddGated { streams: Streams, found: Rows, gains: [Address; 2], eps: f32, unused: u32 }
    AddVisits {
        results: Rows, to: Rows, topk: TopkIndices, visit_of_choice: Address, weights: Address,
        experts: u32, parts: u32, first_part: u32, own_parts: u32, width: u32, unused: u32,
    }
    Angles { frequencies: Address, to: Address, pairs: u32, group_tokens: u32 }
    Centre { rows: Rows, width: u32, unused: u32 }
    CopyHeads {
        from: Rows, to: Rows, sources: Address,
        heads: u32, width: u32, from_stride: u32, to_stride: u32,
    }
    EncodeRows { from: Rows, to: Address, format: RowFormat }
    ListTokens { ids: Address }
    MeanStreams { streams: Streams, to: Rows }
    Norm { from: Rows, to: Rows, gain: Address, eps: f32, heads: u32, width: u32, unused: u32 }
    PlanVisits {
        topk: TopkIndices, runs: Address, token_of_visit: Address, visit_of_choice: Address,
        arrivals: Address,
        tokens: u32, first_expert: u32, experts: u32, run_length: u32, max_runs: u32, unused: u32,
    }
    Pool { compressor: Compressor, to: Rows }
    Preceding { from: Rows, to: Rows, last: Slotted, width: u32, unused: u32 }
    ReadStreams { streams: Streams, projection: Projection, earlier: Address, to: Rows }
    Rope {
        rows: Rows, rotation: Rotation,
        heads: u32, head_width: u32, is_interleaved: u32, direction: f32,
    }
    Round { from: Rows, to: Operands, width: u32, operand: u32 }
    Route {
        ids: Address, scores: Address, bias: Address, table: TopkIndices, out: TopkIndices,
        experts: u32, scoring: u32, groups: u32, kept_groups: u32, is_normalised: u32, factor: f32,
    }
    Store { from: Rows, to: Paged, heads: u32, unused: u32 }
    StoreCarry { compressor: Compressor }
    StoreWindow { from: Rows, to: Ring, format: RowFormat }
    SumParts { parts: Parts, to: Rows }
    Swiglu { gates: Rows, ups: Rows, to: Rows, limit: f32, width: u32 }
    WeighStreams { streams: Streams, projection: Projection, to: Address, rounds: u32, unused: u32 }
    Widen { from: Address, to: Rows, width: u32, unused: u32 }
    WriteStreams { streams: Streams, update: Parts, weights: Address }
}

impl Pass {
    /// Its block has a thread for each of `items`, up to 256.
    pub fn new<T: Body>(body: T, [rows, items]: [usize; 2], accesses: &[Access]) -> Self {
        let mut words = Words::default();
        bytemuck::bytes_of_mut(&mut words)[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(&body));
        Self {
            kind: T::KIND,
            words,
            rows,
            threads: items,
            shared_bytes: 0,
            accesses: accesses.into(),
        }
    }

    pub fn body<T: Body>(&self) -> Option<T> {
        let bytes = &bytemuck::bytes_of(&self.words)[..size_of::<T>()];
        (self.kind == T::KIND).then(|| bytemuck::pod_read_unaligned(bytes))
    }
}

impl Queue {
    pub fn pass(&mut self, pass: Pass) {
        if !self.pending.can_take_pass(&pass) {
            self.flush();
        }
        self.pending.take_pass(pass);
    }

    pub(super) fn launch_passes(&mut self, passes: &[(Pass, usize)]) {
        let step = self.step;
        let mut chains = Vec::from_iter(passes.iter().map(|own| own.1));
        chains.sort_unstable();
        chains.dedup();
        let mut all = [Listed::default(); MOST_PASSES];
        for ((pass, chain), listed) in passes.iter().zip(&mut all) {
            let chain = chains.partition_point(|other| other < chain) as u16;
            *listed =
                Listed { kind: pass.kind as u16, chain, rows: pass.rows as u32, body: pass.words };
        }
        let most = |of: fn(&Pass) -> usize| passes.iter().map(|own| of(&own.0)).max().unwrap_or(0);
        let grid = Grid::new([most(|pass| pass.rows), chains.len(), 1], most(|pass| pass.threads));
        self.describe_next(|| {
            let kinds = passes.iter().map(|(pass, _)| format!("{:?}", pass.kind));
            Work { shape: Vec::from_iter(kinds).join(" "), ..Work::default() }
        });
        self.launch(
            Module::RowPasses { most_streams: self.most_streams },
            "row_passes",
            Grid { shared_bytes: most(|pass| pass.shared_bytes), ..grid },
            &[&step, &all, &passes.len()],
        );
    }
}
