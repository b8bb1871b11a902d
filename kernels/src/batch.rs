use std::ops::Range;

/// A token id with this bit set stands for the token of that draw of the step before.
/// `cuda/types.cuh` has the same.
const SAMPLED: u32 = 1 << 31;

/// What of a model a step runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum ModelPart {
    #[default]
    Main,
    /// Only the block that drafts the next token, which is drawn from its logits.
    Draft,
    /// Only a drafter that chooses a token for each row by itself.
    BlockDraft,
}

/// The tokens of one step, and where their sequences' caches are.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub part: ModelPart,
    pub(crate) rows: Vec<Row>,
    pub(crate) spans: Vec<Span>,
    pub(crate) outputs: Vec<usize>,
    pub(crate) pages: Vec<u32>,
    pub(crate) draft_rows: usize,
    /// Where the rows begin that are [only for the pages](Self::end_tail).
    tail_end: Option<usize>,
    /// Set if other ranks run other batches in the same step.
    joint_shape: Option<Shape>,
}

/// All that a step's launches depend on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub rows: usize,
    /// How many of the first rows need every layer.
    pub tail_rows: usize,
    /// The length of the longest sequence.
    pub context: usize,
    pub wants_logits: bool,
    /// Whether every row wants them.
    pub is_decode: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub token: u32,
    pub position: usize,
    pub span: usize,
}

/// The consecutive rows of one sequence.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub rows: Range<usize>,
    /// Which copy of the per-request state is this sequence's.
    pub slot: u32,
    pub pages: Range<usize>,
    pub draft: DraftRows,
    /// The tokens before its first row, the latest last.
    earlier: [u32; Batch::MOST_EARLIER_TOKENS],
}

/// The last rows of a span, whose tokens may be rejected. What they add to the sequence's state is
/// held aside until that is known.
#[derive(Clone, Debug)]
pub(crate) struct DraftRows {
    /// Empty, and at the span's end, if it has no draft.
    pub rows: Range<usize>,
    /// How many draft rows the spans before it have.
    pub first_held: usize,
    /// The draw that judges its first token.
    pub first_draw: usize,
}

/// One row of a batch, for an executor that is not a backend.
pub struct BatchRow<'a> {
    pub input: Input,
    pub position: usize,
    pub slot: u32,
    pub pages: &'a [u32],
    pub wants_logits: bool,
    pub is_draft: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Token(u32),
    /// The token of that draw of the step before.
    Sampled(usize),
}

impl Row {
    fn input(self) -> Input {
        match self.token & SAMPLED {
            0 => Input::Token(self.token),
            _ => Input::Sampled((self.token & !SAMPLED) as usize),
        }
    }
}

impl Batch {
    pub const MOST_EARLIER_TOKENS: usize = 7;

    pub fn clear(&mut self) {
        self.rows.clear();
        self.spans.clear();
        self.outputs.clear();
        self.pages.clear();
        self.draft_rows = 0;
        self.tail_end = None;
        self.joint_shape = None;
    }

    /// Makes one step of the batches of data-parallel ranks, which must all run the same layers.
    pub fn align<'a>(batches: impl IntoIterator<Item = &'a mut Self>) {
        let batches = Vec::from_iter(batches);
        let part = batches.iter().find(|batch| batch.tokens() > 0).map(|batch| batch.part);
        let joint_shape = batches.iter().map(|batch| batch.shape()).reduce(|a, b| Shape {
            rows: a.rows.max(b.rows),
            tail_rows: a.tail_rows.max(b.tail_rows),
            context: a.context.max(b.context),
            wants_logits: a.wants_logits || b.wants_logits,
            is_decode: a.is_decode && b.is_decode,
        });
        for batch in batches {
            batch.part = part.unwrap_or_default();
            batch.joint_shape = joint_shape;
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        self.joint_shape.unwrap_or_else(|| Shape {
            rows: self.rows.len(),
            tail_rows: self.tail_end.unwrap_or(self.rows.len()),
            context: self.rows.iter().map(|row| row.position + 1).max().unwrap_or(0),
            wants_logits: !self.outputs.is_empty(),
            is_decode: self.outputs.len() == self.rows.len(),
        })
    }

    /// Makes room for more sequences, whose page tables have `pages` entries in all.
    pub fn reserve(&mut self, sequences: usize, pages: usize) {
        self.rows.reserve(sequences);
        self.spans.reserve(sequences);
        self.outputs.reserve(sequences);
        self.pages.reserve(pages);
    }

    /// Adds the next `tokens` of a sequence. `pages` must cover it from its start to their end.
    pub fn push<'a>(
        &mut self,
        tokens: impl IntoIterator<Item = &'a u32>,
        first_position: usize,
        slot: u32,
        pages: &[u32],
    ) {
        let first_row = self.rows.len();
        let first_page = self.pages.len();
        let span = self.spans.len();
        let rows = tokens.into_iter().zip(first_position..);
        self.rows.extend(rows.map(|(&token, position)| Row { token, position, span }));
        self.pages.extend_from_slice(pages);
        let end_row = self.rows.len();
        self.spans.push(Span {
            rows: first_row..end_row,
            slot,
            pages: first_page..self.pages.len(),
            draft: DraftRows { rows: end_row..end_row, first_held: self.draft_rows, first_draw: 0 },
            earlier: Default::default(),
        });
    }

    /// Says what comes before the tokens that were pushed last, for a model that looks at that.
    pub fn follow(&mut self, earlier: &[u32]) {
        if let Some(span) = self.spans.last_mut() {
            span.earlier.iter_mut().rev().zip(earlier.iter().rev()).for_each(|(to, id)| *to = *id);
        }
    }

    /// Says that all sequences from here on are far from where their logits or their state are
    /// wanted, so that they need only the layers that write pages.
    pub fn end_tail(&mut self) {
        self.tail_end.get_or_insert(self.rows.len());
    }

    /// Whether it has rows that need every layer, or any that it is [aligned](Self::align) with has.
    pub fn has_tail(&self) -> bool {
        self.shape().tail_rows > 0
    }

    pub(crate) fn keep_tail(&mut self) {
        let rows = self.tail_end.unwrap_or(self.rows.len());
        self.rows.truncate(rows);
        self.spans.retain(|span| span.rows.start < rows);
    }

    /// Each sequence's tokens after those that it [follows](Self::follow), and how many those are.
    pub fn sequences(&self) -> impl Iterator<Item = (Vec<u32>, usize)> {
        self.spans.iter().map(|span| {
            let rows = &self.rows[span.rows.clone()];
            let count = rows.first().map_or(0, |row| row.position).min(span.earlier.len());
            let earlier = span.earlier[span.earlier.len() - count..].iter().copied();
            (earlier.chain(rows.iter().map(|row| row.token)).collect(), count)
        })
    }

    /// As [`push`](Self::push), for the one token that draw number `draw` of the step before
    /// chooses. Only a GPU that keeps its sampled tokens takes this.
    pub fn push_sampled(&mut self, draw: usize, position: usize, slot: u32, pages: &[u32]) {
        self.push(&[SAMPLED | draw as u32], position, slot, pages);
    }

    /// Asks for the logits that follow the token pushed last.
    pub fn want_logits(&mut self) {
        self.want_logits_after_last(1);
    }

    /// Asks for those that follow each of the last `count` tokens.
    pub fn want_logits_after_last(&mut self, count: usize) {
        self.outputs.extend(self.rows.len().saturating_sub(count)..self.rows.len());
    }

    /// Makes a draft of the last `count` tokens, which must follow a known one in their sequence.
    /// Asks for the logits that judge each of them, and for those after the last.
    pub fn verify_last(&mut self, count: usize) {
        if let Some(Span { rows, draft, .. }) = self.spans.last_mut() {
            assert!(count < rows.len());
            draft.rows.start -= count;
            draft.first_draw = self.outputs.len();
            self.draft_rows += count;
            self.want_logits_after_last(1 + count);
        }
    }

    /// Whether this batch, or any that it is [aligned](Self::align) with, wants logits.
    pub fn wants_logits(&self) -> bool {
        self.joint_shape.map_or(!self.outputs.is_empty(), |shape| shape.wants_logits)
    }

    pub fn logit_rows(&self) -> usize {
        self.outputs.len()
    }

    pub fn rows(&self) -> impl Iterator<Item = BatchRow<'_>> {
        self.rows.iter().enumerate().map(|(at, row)| BatchRow {
            input: row.input(),
            position: row.position,
            slot: self.spans[row.span].slot,
            pages: self.pages(row.span),
            wants_logits: self.outputs.binary_search(&at).is_ok(),
            is_draft: self.spans[row.span].draft.rows.contains(&at),
        })
    }

    pub(crate) fn has_sampled_inputs(&self) -> bool {
        self.rows.iter().any(|row| matches!(row.input(), Input::Sampled(_)))
    }

    pub fn tokens(&self) -> usize {
        self.rows.len()
    }

    pub(crate) fn pages(&self, span: usize) -> &[u32] {
        &self.pages[self.spans[span].pages.clone()]
    }

    /// Cuts the rows into runs of at most `most`, each of one sequence.
    pub(crate) fn runs(&self, most: usize, out: &mut Vec<Range<usize>>) {
        out.clear();
        for Span { rows, .. } in &self.spans {
            out.extend(rows.clone().step_by(most).map(|start| start..rows.end.min(start + most)));
        }
    }

    /// Becomes a copy of `other` in the space it already has.
    pub(crate) fn copy_from(&mut self, other: &Self) {
        self.part = other.part;
        self.rows.clone_from(&other.rows);
        self.spans.clone_from(&other.spans);
        self.outputs.clone_from(&other.outputs);
        self.pages.clone_from(&other.pages);
        self.draft_rows = other.draft_rows;
        self.tail_end = other.tail_end;
        self.joint_shape = other.joint_shape;
    }
}
