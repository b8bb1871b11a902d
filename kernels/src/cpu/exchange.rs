//! The collectives of ranks that are threads of one process.

use std::{
    ops::Range,
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::{Cpu, Rows, TopkIndices, pointwise};
use crate::{BackendError, Collectives, Split};

type Message = Arc<[u32]>;

/// One rank's channels to and from every rank, itself included. A rank that stops closes its own.
#[derive(Default)]
pub struct Exchange {
    pub split: Split,
    rank: usize,
    to: Vec<SyncSender<Message>>,
    from: Vec<Receiver<Message>>,
    lost: bool,
    /// The tokens of the rows that have been gathered in this step, and which of them are its own.
    pub gathered_tokens: Vec<u32>,
    own_rows: Range<usize>,
}

impl Exchange {
    pub fn among(ranks: usize, split: Split) -> Vec<Self> {
        let mut all =
            Vec::from_iter((0..ranks).map(|rank| Self { split, rank, ..Self::default() }));
        for (from, to) in (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))) {
            let (sender, receiver) = sync_channel(1);
            all[from].to.push(sender);
            all[to].from.push(receiver);
        }
        all
    }

    /// Gives every rank's values, in the order of the ranks.
    pub fn gather<T: Pod>(&mut self, values: &[T]) -> Vec<Message> {
        let own = Message::from(cast_slice(values));
        if self.to.len() < 2 {
            return vec![own];
        }
        self.to.iter().for_each(|rank| drop(rank.send(own.clone())));
        let all = Vec::from_iter(self.from.iter().filter_map(|rank| rank.recv().ok()));
        self.lost |= all.len() < self.from.len();
        all
    }

    fn send<T: Pod>(&mut self, values: &[T]) {
        if let Some(next) = self.to.get(self.rank + 1).filter(|_| self.split == Split::Pipeline) {
            self.lost |= next.send(cast_slice(values).into()).is_err();
        }
    }

    fn follows_a_stage(&self) -> bool {
        self.split == Split::Pipeline && self.rank > 0
    }

    fn receive<T: Pod>(&mut self, to: &mut [T]) {
        match self.from[self.rank - 1].recv() {
            Ok(message) => cast_slice_mut(to).copy_from_slice(&message),
            Err(_) => self.lost = true,
        }
    }

    pub fn check(&self) -> Result<(), BackendError> {
        if self.lost { Err(BackendError::RankLost) } else { Ok(()) }
    }
}

/// Adds the `rows` of each rank's parts, which are `stride` wide together.
fn add_parts<'a>(
    ranks: impl Iterator<Item = &'a [f32]>,
    stride: usize,
    rows: Range<usize>,
    out: &mut Rows,
) {
    let width = out.width();
    let sums = out.resize(rows.len());
    sums.fill(0.0);
    for parts in ranks {
        for (sum, parts) in sums.chunks_mut(width).zip(parts.chunks(stride).skip(rows.start)) {
            parts.chunks(width).for_each(|part| pointwise::add(sum, part));
        }
    }
}

impl Cpu {
    fn sum_across_ranks(&mut self, parts: &Rows, rows: Range<usize>, out: &mut Rows) {
        let all = self.exchange.gather(parts.values());
        add_parts(all.iter().map(|own| cast_slice(own)), parts.width(), rows, out);
    }
}

impl Collectives for Cpu {
    fn sum_parts(&mut self, parts: &Rows, out: &mut Rows) {
        self.stopwatch.start("sum_parts");
        if self.exchange.split == Split::Tensor && self.exchange.to.len() > 1 {
            self.sum_across_ranks(parts, 0..parts.len(), out);
        } else if parts.width() == out.width() {
            out.resize(parts.len()).copy_from_slice(parts.values());
        } else {
            add_parts([parts.values()].into_iter(), parts.width(), 0..parts.len(), out);
        }
    }

    fn gather_rows(&mut self, own: &Rows, all: &mut Rows) {
        self.stopwatch.start("gather_ranks");
        let exchange = &mut self.exchange;
        if exchange.gathered_tokens.is_empty() {
            let tokens =
                exchange.gather(&Vec::from_iter(self.batch.rows.iter().map(|row| row.token)));
            let before = tokens.iter().take(exchange.rank).map(|own| own.len()).sum();
            exchange.own_rows = before..before + own.len();
            exchange.gathered_tokens = tokens.concat();
        }
        let mut rest: &mut [u32] = cast_slice_mut(all.resize(exchange.gathered_tokens.len()));
        for rows in exchange.gather(own.values()) {
            if let Some(to) = rest.split_off_mut(..rows.len()) {
                to.copy_from_slice(&rows);
            }
        }
    }

    fn scatter_parts(&mut self, parts: &Rows, out: &mut Rows) {
        self.stopwatch.start("sum_parts");
        self.sum_across_ranks(parts, self.exchange.own_rows.clone(), out);
    }

    fn send(&mut self, rows: &Rows) {
        self.exchange.send(rows.values());
    }

    fn receive(&mut self, rows: &mut Rows) {
        if self.exchange.follows_a_stage() {
            self.exchange.receive(rows.resize(self.batch.rows.len()));
        }
    }

    fn send_topk(&mut self, topk: &mut TopkIndices) {
        self.exchange.send(topk.lists(self.batch.rows.len()));
    }

    fn receive_topk(&mut self, topk: &mut TopkIndices) {
        if self.exchange.follows_a_stage() {
            self.exchange.receive(topk.lists(self.batch.rows.len()));
        }
    }
}
