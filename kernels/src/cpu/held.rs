//! What a step's drafts would add to their sequences' state, until it is known how far they hold.

use super::Cpu;
use crate::{NotFinite, Sampled, Split, batch::DraftRows, cache::Ring};

#[derive(Default)]
pub struct HeldState {
    /// Each has a row for every draft token of the step, from that word on.
    rings: Vec<(Ring, usize)>,
    words: Vec<u32>,
}

impl HeldState {
    pub fn clear(&mut self) {
        self.rings.clear();
        self.words.clear();
    }

    /// Space for what each of the step's `draft_rows` would write to `ring`.
    pub fn hold(&mut self, ring: Ring, draft_rows: usize) -> &mut [u8] {
        if draft_rows == 0 {
            return &mut [];
        }
        let start = self.words.len();
        let bytes = draft_rows * ring.row_bytes;
        self.rings.push((ring, start));
        self.words.resize(start + bytes.div_ceil(size_of::<u32>()), 0);
        &mut bytemuck::cast_slice_mut(&mut self.words[start..])[..bytes]
    }
}

impl Cpu {
    /// Writes what the accepted draft tokens have held aside.
    pub(super) fn commit_drafts(&mut self) {
        if self.batch.draft_rows == 0 {
            return;
        }
        self.stopwatch.start("commit");
        let spans = &self.batch.spans;
        let mut accepted =
            Vec::from_iter(spans.iter().map(|span| self.accepted(&span.draft) as u32));
        if self.exchange.split != Split::Data {
            // The ranks without draws have counted none.
            for other in self.exchange.gather(&accepted) {
                accepted.iter_mut().zip(&*other).for_each(|(own, &other)| *own = other.max(*own));
            }
        }
        for &(ring, start) in &self.held.rings {
            let held: &[u8] = bytemuck::cast_slice(&self.held.words[start..]);
            for (span, &count) in spans.iter().zip(&accepted) {
                for nth in (0..count as usize).rev().take(ring.tokens) {
                    let position = self.batch.rows[span.draft.rows.start + nth].position;
                    let row =
                        &held[(span.draft.first_held + nth) * ring.row_bytes..][..ring.row_bytes];
                    self.memory
                        .write(ring.locate(span.slot, position), |to| to.copy_from_slice(row));
                }
            }
        }
    }

    fn accepted(&self, draft: &DraftRows) -> usize {
        let is_drawn = |&(row, drawn): &(usize, &Result<Sampled, NotFinite>)| {
            drawn.as_ref().is_ok_and(|sampled| sampled.token == self.batch.rows[row].token)
        };
        draft
            .rows
            .clone()
            .zip(self.drawn.iter().skip(draft.first_draw))
            .take_while(is_drawn)
            .count()
    }
}
