//! How bytes get from one rank to the others.

use super::{arguments::Address, gpu::Result, group::GroupRank, stream::Stream};
use crate::{BackendError, Parallelism, Split};

#[derive(Clone, Copy, PartialEq)]
pub enum Transfer {
    /// Puts each rank's `bytes` at `to`, in the order of the ranks.
    Gather {
        from: Address,
        to: Address,
        bytes: usize,
    },
    /// `from` has `bytes` for each rank, and `to` gets as many from each.
    Scatter {
        from: Address,
        to: Address,
        bytes: usize,
    },
    /// So many bytes go to the next rank, or come from the one before.
    Send(Address, usize),
    Receive(Address, usize),
}

pub struct Exchange {
    pub split: Split,
    ranks: usize,
    /// Without peers this rank stands for all, and receives copies of its own bytes. With more than
    /// one rank that is for timing only.
    peers: Option<GroupRank>,
}

impl Exchange {
    pub fn looped_back(Parallelism { split, ranks }: Parallelism) -> Self {
        Self { split, ranks, peers: None }
    }

    pub fn among(peers: GroupRank, split: Split) -> Self {
        Self { split, ranks: peers.ranks(), peers: Some(peers) }
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    pub fn rank(&self) -> usize {
        self.peers.as_ref().map_or(0, GroupRank::rank)
    }

    pub fn follows_a_stage(&self) -> bool {
        self.split == Split::Pipeline && self.rank() > 0
    }

    pub fn precedes_a_stage(&self) -> bool {
        self.split == Split::Pipeline && self.peers.is_some() && self.rank() + 1 < self.ranks
    }

    pub fn transfer(&self, transfer: Transfer, stream: &Stream) -> Result<()> {
        match (&self.peers, transfer) {
            (Some(peers), _) => peers.transfer(transfer, stream),
            (None, Transfer::Gather { from, to, bytes }) => {
                (0..self.ranks).try_for_each(|rank| stream.copy(from, to + rank * bytes, bytes))
            }
            (None, Transfer::Scatter { from, to, bytes }) => {
                stream.copy(from, to, self.ranks * bytes)
            }
            (None, Transfer::Send(..) | Transfer::Receive(..)) => Ok(()),
        }
    }

    /// Does `action` if there are other ranks.
    pub fn with_peers(&self, action: impl FnOnce(&GroupRank) -> Result<()>) -> Result<()> {
        self.peers.as_ref().map_or(Ok(()), action)
    }

    /// Passes a failure on to the other ranks, which would otherwise wait for this one.
    pub fn share<T>(&self, result: Result<T>) -> Result<T> {
        match (&self.peers, result) {
            (Some(rank), Err(error)) => Err(rank.fail(&error)),
            (_, result) => result,
        }
    }

    pub fn leave(&self) {
        let _ = self.share::<()>(Err(BackendError::RankLost));
    }
}
