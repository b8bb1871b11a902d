use std::ops::Range;

/// The tokens of one step, and where their sequences' caches are.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(crate) rows: Vec<Row>,
    pub(crate) spans: Vec<Span>,
    pub(crate) outputs: Vec<usize>,
    pub(crate) pages: Vec<u32>,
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
}

impl Batch {
    pub fn clear(&mut self) {
        self.rows.clear();
        self.spans.clear();
        self.outputs.clear();
        self.pages.clear();
    }

    /// Adds the next `tokens` of a sequence. `pages` must cover it from its start to their end.
    pub fn push<'a>(
        &mut self,
        tokens: impl IntoIterator<Item = &'a u32>,
        first_position: usize,
        slot: u32,
        pages: impl IntoIterator<Item = u32>,
    ) {
        let (first_row, first_page, span) = (self.rows.len(), self.pages.len(), self.spans.len());
        let rows = tokens.into_iter().zip(first_position..);
        self.rows.extend(rows.map(|(&token, position)| Row { token, position, span }));
        self.pages.extend(pages);
        self.spans.push(Span {
            rows: first_row..self.rows.len(),
            slot,
            pages: first_page..self.pages.len(),
        });
    }

    /// Asks for the logits that follow the token pushed last.
    pub fn want_logits(&mut self) {
        self.want_logits_after_last(1);
    }

    /// Asks for those that follow each of the last `count` tokens.
    pub fn want_logits_after_last(&mut self, count: usize) {
        self.outputs.extend(self.rows.len().saturating_sub(count)..self.rows.len());
    }

    pub fn wants_logits(&self) -> bool {
        !self.outputs.is_empty()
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
        self.rows.clone_from(&other.rows);
        self.spans.clone_from(&other.spans);
        self.outputs.clone_from(&other.outputs);
        self.pages.clone_from(&other.pages);
    }
}
