//! The cases of the self-test, in their order, with their names and tolerances.

use super::{
    Effort, FullBackend, Outcome, Shapes, attention, drafts,
    error::{EXACT, ROUNDED, SUMMED},
    products,
    rig::Rig,
    rows, sampling,
};
use crate::{Encoding, RowFormat, Scoring};

#[derive(Clone, Copy, Debug)]
pub enum Case {
    Embed(Encoding),
    Products(Encoding, usize),
    /// Each slice of the sum has a block.
    Slices(Encoding, usize),
    /// FP8 with scales that are no powers of two, beside other formats in one launch.
    Mixed(usize),
    HighPrecision(Encoding, usize),
    Random(Encoding),
    Groups(Encoding, usize),
    Experts(Encoding, usize),
    Route(Scoring),
    Pointwise(rows::Operation),
    Preceding,
    HyperConnections,
    Engram,
    Compress {
        overlaps: bool,
    },
    Store(RowFormat),
    Checksum,
    Mla(Shapes, attention::Form),
    Gqa(RowFormat, attention::Form),
    IndexTopk(RowFormat, attention::Form),
    Candidates(RowFormat),
    Sample,
    Commit,
    BlockDraft,
    BlockAttention(Shapes),
    /// Attention over more rows than one block takes.
    Parts(Shapes),
}

impl Case {
    /// A case uses only kernels that earlier ones have tested, beside its own.
    pub fn all(effort: Effort, shapes: &[Shapes]) -> Vec<Self> {
        use attention::Form;
        let mut cases = Vec::from(rows::OPERATIONS.map(Self::Pointwise));
        cases.extend([Scoring::Sigmoid, Scoring::SqrtSoftplus, Scoring::Softmax].map(Self::Route));
        let tokens = if effort == Effort::Short { [1, 12, 99] } else { [1, 32, 1024] };
        for encoding in
            [Encoding::F32, Encoding::Bf16, Encoding::Fp8, Encoding::MxFp4, Encoding::NvFp4]
        {
            cases.push(Self::Embed(encoding));
            for case in [Self::Products, Self::Groups, Self::Experts] {
                cases.extend(tokens.map(|tokens| case(encoding, tokens)));
            }
        }
        cases.extend(tokens.map(Self::Mixed));
        cases.extend([1, 11].map(|tokens| Self::Slices(Encoding::Fp8, tokens)));
        for encoding in [Encoding::Bf16, Encoding::Fp8] {
            cases.extend(tokens.map(|tokens| Self::HighPrecision(encoding, tokens)));
        }
        cases.extend(
            [Encoding::Bf16, Encoding::Fp8, Encoding::MxFp4, Encoding::NvFp4].map(Self::Random),
        );
        cases.extend([false, true].map(|overlaps| Self::Compress { overlaps }));
        cases.extend([Self::Preceding, Self::HyperConnections, Self::Checksum, Self::Sample]);
        cases.extend([Self::Commit, Self::BlockDraft, Self::Engram]);
        for &shapes in shapes {
            cases.extend([shapes.keys].into_iter().chain(shapes.index_keys).map(Self::Store));
            for form in [Form::Prefill, Form::Decode] {
                match shapes.index_keys {
                    Some(keys) => {
                        cases.extend([Self::IndexTopk(keys, form), Self::Mla(shapes, form)])
                    }
                    // Only MLA has values that are narrower than its keys.
                    None if shapes.value_width < shapes.keys.width => {
                        cases.push(Self::Mla(shapes, form))
                    }
                    None => cases.push(Self::Gqa(shapes.keys, form)),
                }
            }
            cases.push(Self::Parts(shapes));
            if let Some(keys) = shapes.index_keys {
                cases.extend([Self::BlockAttention(shapes), Self::Candidates(keys)]);
            }
        }
        cases
    }

    pub fn describe(self) -> (String, f64) {
        let of = |row: RowFormat| format!("{} x {}", row.dtype, row.width);
        match self {
            Self::Embed(encoding) => (format!("embed ({encoding})"), 1e-6),
            Self::Products(encoding, n) => (format!("multiply ({encoding}, {n} tokens)"), SUMMED),
            Self::Slices(encoding, n) => {
                (format!("multiply ({encoding}, {n} tokens, in slices)"), SUMMED)
            }
            Self::Mixed(n) => {
                (format!("multiply (several formats and SwiGLU, {n} tokens)"), SUMMED)
            }
            Self::HighPrecision(encoding, n) => {
                (format!("multiply ({encoding}, {n} tokens, taken twice)"), SUMMED)
            }
            Self::Random(encoding) => (format!("randomize ({encoding})"), EXACT),
            Self::Groups(encoding, n) => {
                (format!("multiply ({encoding}, {n} tokens, in groups)"), SUMMED)
            }
            Self::Experts(encoding, n) => {
                (format!("multiply ({encoding}, {n} tokens, by experts)"), ROUNDED)
            }
            Self::Route(Scoring::Sigmoid) => ("row_passes (route by score)".into(), SUMMED),
            Self::Route(Scoring::SqrtSoftplus) => ("row_passes (route by token)".into(), SUMMED),
            Self::Route(Scoring::Softmax) => ("row_passes (route by softmax)".into(), SUMMED),
            Self::Pointwise(operation) => (format!("row_passes ({})", operation.name()), SUMMED),
            Self::Preceding => ("row_passes (preceding)".into(), EXACT),
            Self::HyperConnections => ("mix_streams, row_passes (streams)".into(), SUMMED),
            Self::Compress { overlaps } => (
                format!("row_passes (compress groups of {})", attention::group_tokens(overlaps)),
                SUMMED,
            ),
            Self::Store(row) => (format!("row_passes (store {})", of(row)), EXACT),
            Self::Checksum => ("checksum".into(), EXACT),
            Self::Mla(shapes, form) => (format!("attend ({}, {form:?})", of(shapes.keys)), ROUNDED),
            Self::Gqa(row, form) => (format!("attend (dense, {}, {form:?})", of(row)), ROUNDED),
            Self::IndexTopk(row, form) => {
                (format!("score_entries, pick_entries ({}, {form:?})", of(row)), EXACT)
            }
            Self::Candidates(row) => (format!("pick_entries ({}, in blocks)", of(row)), EXACT),
            Self::Engram => ("row_passes (engram)".into(), SUMMED),
            Self::Sample => ("survey_logits, sample".into(), SUMMED),
            Self::Commit => ("commit".into(), SUMMED),
            Self::BlockDraft => ("embed_slot, draft_slot".into(), SUMMED),
            Self::Parts(shapes) => (format!("attend ({}, in parts)", of(shapes.keys)), ROUNDED),
            Self::BlockAttention(shapes) => {
                (format!("attend ({}, a block of drafts)", of(shapes.keys)), ROUNDED)
            }
        }
    }

    pub(super) fn run(self, rig: &mut Rig<'_, impl FullBackend>) -> Outcome {
        match self {
            Self::Embed(encoding) => products::embed(rig, encoding),
            Self::Products(encoding, tokens) => products::products(rig, encoding, tokens),
            Self::Slices(encoding, tokens) => products::slices(rig, encoding, tokens),
            Self::Mixed(tokens) => products::mixed(rig, tokens),
            Self::HighPrecision(encoding, tokens) => {
                products::high_precision(rig, encoding, tokens)
            }
            Self::Random(encoding) => products::random(rig, encoding),
            Self::Groups(encoding, tokens) => products::groups(rig, encoding, tokens),
            Self::Experts(encoding, tokens) => products::experts(rig, encoding, tokens),
            Self::Route(scoring) => products::route(rig, scoring),
            Self::Pointwise(operation) => rows::pointwise(rig, operation),
            Self::Preceding => rows::preceding(rig),
            Self::HyperConnections => rows::hyper_connections(rig),
            Self::Compress { overlaps } => attention::compress(rig, overlaps),
            Self::Store(row) => attention::store(rig, row),
            Self::Checksum => attention::checksum(rig),
            Self::Mla(shapes, form) => attention::mla(rig, shapes, form),
            Self::Gqa(row, form) => attention::gqa(rig, row, form),
            Self::IndexTopk(row, form) => attention::index_topk(rig, row, form),
            Self::Candidates(row) => attention::candidates(rig, row),
            Self::Engram => rows::engram(rig),
            Self::Sample => sampling::sample(rig),
            Self::Commit => drafts::commit(rig),
            Self::BlockDraft => drafts::block_draft(rig),
            Self::Parts(shapes) => attention::parts(rig, shapes),
            Self::BlockAttention(shapes) => drafts::block_attention(rig, shapes),
        }
    }
}
