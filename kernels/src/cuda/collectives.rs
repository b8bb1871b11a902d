//! Sums in fixed parts, and all else that passes between ranks.
//!
//! The parts of a sum are added in order. Unless the backend is precise, they and the result are
//! rounded to bf16. So a sum has the same bits on one GPU as on several.

use super::{
    Cuda,
    arguments::{Address, Parts},
    exchange::Transfer,
    kernel::Grid,
    matrix::Matrix,
    module::Module,
    passes::{ListTokens, Pass, SumParts},
    pending::Access,
    queue::Scratch,
    rows::{Rows, TopkIndices, View},
};
use crate::{Collectives, Ops, Split};

/// Up to so many bytes of parts, one exchange is taken to be quicker than two smaller ones.
const ONE_SHOT_BYTES: usize = 128 << 10;
/// For more rows, the shares would take about as long to cross as the whole matrix to be read.
const MOST_SHARED_ROWS: usize = 32;

impl Parts {
    /// `rows` has those of each rank in turn.
    pub(super) fn of(rows: View, ranks: usize, width: usize) -> Self {
        let [ranks, rows_per_rank, count, width] =
            [ranks, rows.len / ranks, rows.width / width, width].map(|n| n as u32);
        Self { rows: rows.place(), ranks, rows_per_rank, count, width }
    }
}

impl Cuda {
    fn add_up(&mut self, parts: View, ranks: usize, to: View) {
        let sum = SumParts { parts: Parts::of(parts, ranks, to.width), to: to.place() };
        let read = if ranks == 1 { parts.read() } else { parts.read().across_rows() };
        self.queue.pass(Pass::new(sum, [to.len, to.width / 8], &[read, to.written()]));
    }

    /// Gives where the rows from all ranks arrive. Each sends `rows` to each: the same ones, or else
    /// its next ones in turn.
    fn exchange(&mut self, from: View, rows: usize, scatters: bool) -> View {
        let all = View { len: self.queue.exchange.ranks() * rows, ..from };
        let [to] = self.queue.scratch_in(Scratch::Inbox, [all.bytes()]);
        let (from, bytes) = (from.start, rows * from.pitch());
        self.queue.transfer(match scatters {
            true => Transfer::Scatter { from, to, bytes },
            false => Transfer::Gather { from, to, bytes },
        });
        all.at(to)
    }

    fn transfer_topk(&mut self, topk: &TopkIndices, transfer: fn(Address, usize) -> Transfer) {
        self.queue.transfer(transfer(topk.memory.start, 4 * self.step.rows * (topk.width + 1)));
    }

    /// Each rank learns the token of every gathered row, for hash routing and to skip idle rows.
    fn gather_tokens(&mut self) {
        let rows = self.step.rows;
        let [ids, to] = self
            .queue
            .scratch_in(Scratch::Tokens, [4 * rows, 4 * rows * self.queue.exchange.ranks()]);
        self.queue.pass(Pass::new(
            ListTokens { ids },
            [rows, 1],
            &[Access::to_rows(ids, rows, 4).written()],
        ));
        self.queue.transfer(Transfer::Gather { from: ids, to, bytes: 4 * rows });
        self.step.gathered_tokens = Some(to);
    }
}

impl Collectives for Cuda {
    fn sum_parts(&mut self, parts: &Rows, out: &mut Rows) {
        let ranks = self.queue.exchange.ranks();
        let out = out.resize(parts.len);
        if self.queue.exchange.split != Split::Tensor || ranks == 1 {
            return self.add_up(**parts, 1, out);
        }
        if ranks == 2 || parts.bytes() <= ONE_SHOT_BYTES {
            let all = self.exchange(**parts, parts.len, false);
            return self.add_up(all, ranks, out);
        }
        // Each rank adds up its share of the rows. The last share may end in rows that mean nothing.
        let sums = View::new(parts.len.div_ceil(ranks), out.width, parts.is_rounded);
        let sums = sums.at(self.queue.scratch([sums.bytes()])[0]);
        let theirs = self.exchange(**parts, sums.len, true);
        self.add_up(theirs, ranks, sums);
        let all = self.exchange(sums, sums.len, false);
        self.add_up(all, 1, out);
    }

    fn gather_rows(&mut self, own: &Rows, all: &mut Rows) {
        if self.step.gathered_tokens.is_none() {
            self.gather_tokens();
        }
        assert_eq!(own.pitch(), all.pitch());
        let to = all.resize(self.queue.exchange.ranks() * own.len).start;
        self.queue.transfer(Transfer::Gather { from: own.start, to, bytes: own.bytes() });
    }

    fn scatter_parts(&mut self, parts: &Rows, out: &mut Rows) {
        let ranks = self.queue.exchange.ranks();
        let theirs = self.exchange(**parts, parts.len / ranks, true);
        self.add_up(theirs, ranks, out.resize(parts.len / ranks));
    }

    fn matmul_shared(
        &mut self,
        input: &Rows,
        whole: Option<&Matrix>,
        share: &Matrix,
        out: &mut Rows,
    ) {
        let ranks = self.queue.exchange.ranks();
        let width = crate::output_share(out.width, ranks);
        // Sized for the most rows, since a larger step takes none.
        let bytes = 4 * MOST_SHARED_ROWS * width;
        let [from, to] = self.queue.scratch([bytes, ranks * bytes]);
        let grid = Grid::channels(input.len, out.width);
        if input.len > MOST_SHARED_ROWS {
            return whole.into_iter().for_each(|whole| self.matmul(input, &mut [(whole, out)]));
        }
        let own = View::new(input.len, width, false).at(from);
        self.multiply_one(**input, share, share.shape()[0], own);
        self.queue.transfer(Transfer::Gather { from, to, bytes: own.bytes() });
        if whole.is_some() {
            let logits = out.resize(input.len).floats();
            self.queue.launch(
                Module::Sample,
                "join_shares",
                grid,
                &[&to, &width, &logits, &out.width],
            );
        }
    }

    fn send(&mut self, rows: &Rows) {
        if self.queue.exchange.precedes_a_stage() {
            self.queue.transfer(Transfer::Send(rows.start, rows.bytes()));
        }
    }

    fn receive(&mut self, rows: &mut Rows) {
        if self.queue.exchange.follows_a_stage() {
            let rows = rows.resize(self.step.rows);
            self.queue.transfer(Transfer::Receive(rows.start, rows.bytes()));
        }
    }

    fn send_topk(&mut self, topk: &mut TopkIndices) {
        if self.queue.exchange.precedes_a_stage() {
            self.transfer_topk(topk, Transfer::Send);
        }
    }

    fn receive_topk(&mut self, topk: &mut TopkIndices) {
        if self.queue.exchange.follows_a_stage() {
            self.transfer_topk(topk, Transfer::Receive);
        }
    }
}
