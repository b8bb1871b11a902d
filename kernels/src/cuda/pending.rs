//! Holds back row passes and products, so that neighbours can share a launch.
//!
//! What is held runs as the passes, and then the products. A pass may thus overtake a product,
//! if neither writes what the other uses.

use smallvec::SmallVec;

use super::{
    arguments::Address,
    jobs::Product,
    module::{MOST_JOBS, MOST_PASSES},
    passes::{Body, Pass},
};

/// Bytes that an operation reads or writes.
#[derive(Clone, Copy, PartialEq)]
pub struct Access {
    start: u64,
    bytes: usize,
    /// If the block of each row keeps to that row, the bytes from one row to the next.
    pitch: Option<usize>,
    writes: bool,
}

pub type Accesses = SmallVec<[Access; 4]>;

#[derive(Default)]
pub struct Pending {
    /// Each with the number of its chain. A chain's passes depend on each other.
    pub passes: Vec<(Pass, usize)>,
    pub products: Vec<Product>,
}

impl Access {
    pub fn to_rows(start: Address, rows: usize, pitch: usize) -> Self {
        Self { start: start.0, bytes: rows * pitch, pitch: Some(pitch), writes: false }
    }

    pub fn to_bytes(start: Address, bytes: usize) -> Self {
        Self { start: start.0, bytes, pitch: None, writes: false }
    }

    /// A part of the cache, which is known by where it begins.
    pub fn to_cache(start: Address) -> Self {
        Self::to_bytes(start, 1)
    }

    pub fn written(self) -> Self {
        Self { writes: true, ..self }
    }

    pub fn across_rows(self) -> Self {
        Self { pitch: None, ..self }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let reaches = |a: &Self, b: &Self| b.start.wrapping_sub(a.start) < a.bytes as u64;
        (self.writes || other.writes) && (reaches(self, other) || reaches(other, self))
    }

    fn has_the_rows_of(&self, other: &Self) -> bool {
        self.pitch.is_some() && (self.start, self.pitch) == (other.start, other.pitch)
    }
}

fn conflicts<'a>(
    these: &'a [Access],
    those: &'a [Access],
) -> impl Iterator<Item = (&'a Access, &'a Access)> {
    let pairs = these.iter().flat_map(move |this| those.iter().map(move |that| (this, that)));
    pairs.filter(|(this, that)| this.conflicts_with(that))
}

fn are_dependent(these: &[Access], those: &[Access]) -> bool {
    conflicts(these, those).next().is_some()
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.passes.is_empty() && self.products.is_empty()
    }

    pub fn can_take_pass(&self, pass: &Pass) -> bool {
        let is_in_step = |(other, _): &(Pass, usize)| {
            conflicts(&pass.accesses, &other.accesses)
                .all(|(this, that)| this.has_the_rows_of(that))
        };
        self.passes.len() < MOST_PASSES
            && self.passes.iter().all(is_in_step)
            && !self.products.iter().any(|other| are_dependent(&pass.accesses, &other.accesses))
    }

    /// Whether the same pass is held, and nothing after it writes what it uses.
    pub fn has_result_of(&self, pass: &Pass) -> bool {
        let read_only = Accesses::from_iter(
            pass.accesses.iter().map(|&access| Access { writes: false, ..access }),
        );
        let Some(at) = self.passes.iter().rposition(|(other, _)| other == pass) else {
            return false;
        };
        let later = self.passes[at + 1..].iter().map(|(other, _)| &other.accesses);
        let products = self.products.iter().map(|other| &other.accesses);
        !later.chain(products).any(|other| are_dependent(&read_only, other))
    }

    /// The chains that the pass depends on become one.
    pub fn take_pass(&mut self, pass: Pass) {
        let is_needed =
            |(other, _): &&(Pass, usize)| are_dependent(&pass.accesses, &other.accesses);
        let needed: SmallVec<[_; 4]> =
            self.passes.iter().filter(is_needed).map(|own| own.1).collect();
        let chain = self.passes.len();
        for (_, own) in self.passes.iter_mut().filter(|(_, own)| needed.contains(own)) {
            *own = chain;
        }
        self.passes.push((pass, chain));
    }

    pub fn can_take_product(&self, product: &Product) -> bool {
        self.products.len() < MOST_JOBS
            && self.products.iter().all(|other| {
                other.tile == product.tile && !are_dependent(&product.accesses, &other.accesses)
            })
    }

    /// Takes back the operation that came last, if it is such a pass.
    pub fn take_back<T: Body>(&mut self, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let body = self.passes.last().filter(|_| self.products.is_empty())?.0.body()?;
        is_wanted(&body).then(|| self.passes.pop()).map(|_| body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::passes::Centre;

    fn rows(buffer: u64) -> Access {
        Access::to_rows(Address(1000 * buffer), 4, 16)
    }

    fn pass(from: Access, to: Access) -> Pass {
        Pass::new(Centre::default(), [4, 4], &[from, to.written()])
    }

    #[test]
    fn passes_share_a_chain_exactly_if_one_needs_the_other() {
        let mut pending = Pending::default();
        for (from, to) in [(1, 2), (1, 3), (4, 5), (2, 3)] {
            pending.take_pass(pass(rows(from), rows(to)));
        }
        assert!(pending.passes.iter().map(|own| own.1).eq([3, 3, 2, 3]));
    }

    #[test]
    fn a_pass_that_needs_other_blocks_rows_waits_for_the_next_launch() {
        let mut pending = Pending::default();
        pending.take_pass(pass(rows(1), rows(2)));
        assert!(pending.can_take_pass(&pass(rows(1).across_rows(), rows(3))));
        assert!(!pending.can_take_pass(&pass(rows(2).across_rows(), rows(3))));
        assert!(!pending.can_take_pass(&pass(rows(3), Access::to_rows(Address(1016), 4, 16))));
    }

    #[test]
    fn a_result_is_stale_once_its_source_has_been_written() {
        let mut pending = Pending::default();
        let first = pass(rows(1), rows(2));
        pending.take_pass(first.clone());
        pending.take_pass(pass(rows(2), rows(3)));
        assert!(pending.has_result_of(&first));
        pending.take_pass(pass(rows(3), rows(1)));
        assert!(!pending.has_result_of(&first));
    }
}
