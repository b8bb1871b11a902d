//! Sums in fixed parts, and all else that passes between ranks, as launches.
//!
//! A sum of several parts rounds each to bf16, adds them in order, and rounds the result. So it
//! has the same bits on one GPU as when the parts or the results cross between several.

use super::{
    Cuda,
    arguments::Address,
    exchange::Transfer,
    kernel::Grid,
    module::Module,
    step::{Rows, TopkIndices},
};
use crate::{Collectives, Split};

/// Up to so many bytes of parts, one exchange is taken to be quicker than two smaller ones.
const ONE_SHOT_BYTES: usize = 128 << 10;

impl Cuda {
    fn narrow(&mut self, rows: &Rows, to: Address) {
        self.pointwise("narrow", [rows.len, rows.width], &[rows, &to, &rows.width]);
    }

    fn widen(&mut self, from: Address, len: usize, out: &mut Rows) {
        self.pointwise("widen", [len, out.width], &[&from, &out.resize(len), &out.width]);
    }

    /// `from` has `rows` of `parts` from each rank. The sums go to `wide` as f32, or else to `narrow`.
    fn sum_ranks(
        &mut self,
        from: Address,
        [rows, parts, width]: [usize; 3],
        wide: Address,
        narrow: Address,
    ) {
        let ranks = self.queue.exchange.ranks();
        self.pointwise(
            "sum_ranks",
            [rows, width],
            &[&from, &ranks, &parts, &wide, &narrow, &width],
        );
    }

    fn transfer_topk(&mut self, topk: &TopkIndices, transfer: fn(Address, usize) -> Transfer) {
        self.queue.transfer(transfer(topk.memory.start, 4 * self.step.rows * (topk.width + 1)));
    }

    /// Each rank learns the token of every gathered row, for hash routing and to skip idle rows.
    fn gather_tokens(&mut self) {
        let bytes = 4 * self.step.rows;
        let ranks = self.queue.exchange.ranks();
        let own = self.step.token_lists.reserve((1 + ranks) * bytes);
        let own = self.queue.note(own).unwrap_or_default();
        let grid = Grid::new([self.step.rows, 1, 1], 1);
        self.queue.launch(Module::Experts, "list_tokens", grid, &[&self.step.place, &own]);
        self.queue.transfer(Transfer::Gather { from: own, to: own + bytes, bytes });
        self.step.gathered_tokens = Some(own + bytes);
    }
}

impl Collectives for Cuda {
    fn sum_parts(&mut self, parts: &Rows, out: &mut Rows) {
        let ranks = self.queue.exchange.ranks();
        let (rows, width) = (parts.len, out.width);
        let count = parts.width / width;
        if self.queue.exchange.split != Split::Tensor || ranks == 1 {
            return self.pointwise(
                "add_parts",
                [rows, width],
                &[parts, &count, &out.resize(rows), &width],
            );
        }
        let bytes = 2 * rows * parts.width;
        if ranks == 2 || bytes <= ONE_SHOT_BYTES {
            let [own, all] = self.queue.scratch([bytes, ranks * bytes]);
            self.narrow(parts, own);
            self.queue.transfer(Transfer::Gather { from: own, to: all, bytes });
            return self.sum_ranks(all, [rows, count, width], out.resize(rows), Address::default());
        }
        // Each rank adds up its share of the rows. The last share may end in rows that mean nothing.
        let share = rows.div_ceil(ranks);
        let (part_bytes, sum_bytes) = (2 * share * parts.width, 2 * share * width);
        let [own, theirs, sums, all] = self.queue.scratch([
            ranks * part_bytes,
            ranks * part_bytes,
            sum_bytes,
            ranks * sum_bytes,
        ]);
        self.narrow(parts, own);
        self.queue.transfer(Transfer::Scatter { from: own, to: theirs, bytes: part_bytes });
        self.sum_ranks(theirs, [share, count, width], Address::default(), sums);
        self.queue.transfer(Transfer::Gather { from: sums, to: all, bytes: sum_bytes });
        self.widen(all, rows, out);
    }

    fn gather_rows(&mut self, own: &Rows, all: &mut Rows) {
        if self.step.gathered_tokens.is_none() {
            self.gather_tokens();
        }
        let ranks = self.queue.exchange.ranks();
        let bytes = 2 * own.len * own.width;
        let [from, to] = self.queue.scratch([bytes, ranks * bytes]);
        self.narrow(own, from);
        self.queue.transfer(Transfer::Gather { from, to, bytes });
        self.widen(to, ranks * own.len, all);
    }

    fn scatter_parts(&mut self, parts: &Rows, out: &mut Rows) {
        let ranks = self.queue.exchange.ranks();
        let rows = parts.len / ranks;
        let bytes = 2 * rows * parts.width;
        let [from, to] = self.queue.scratch([ranks * bytes; 2]);
        self.narrow(parts, from);
        self.queue.transfer(Transfer::Scatter { from, to, bytes });
        let shape = [rows, parts.width / out.width, out.width];
        self.sum_ranks(to, shape, out.resize(rows), Address::default());
    }

    fn send(&mut self, rows: &Rows) {
        if self.queue.exchange.precedes_a_stage() {
            self.queue.transfer(Transfer::Send(rows.start(), 4 * rows.len * rows.width));
        }
    }

    fn receive(&mut self, rows: &mut Rows) {
        if self.queue.exchange.follows_a_stage() {
            let len = self.step.rows;
            self.queue.transfer(Transfer::Receive(rows.resize(len), 4 * len * rows.width));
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
