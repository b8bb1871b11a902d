//! How a rank gets the other ranks' parts of a sum.

use super::{arguments::Address, gpu::Result, group::GroupRank, stream::Stream};
use crate::BackendError;

pub enum Exchange {
    /// This rank stands for all of them, and receives copies of its own part. With more than one
    /// that is for timing only.
    LoopedBack {
        ranks: usize,
    },
    Nccl(GroupRank),
}

impl Exchange {
    pub fn ranks(&self) -> usize {
        match self {
            Self::LoopedBack { ranks } => *ranks,
            Self::Nccl(rank) => rank.ranks(),
        }
    }

    /// Puts each rank's `bytes` at `to`, in the order of the ranks.
    pub fn gather(&self, from: Address, to: Address, bytes: usize, stream: &Stream) -> Result<()> {
        match self {
            Self::LoopedBack { ranks } => {
                (0..*ranks).try_for_each(|rank| stream.copy(from, to + rank * bytes, bytes))
            }
            Self::Nccl(rank) => rank.gather(from, to, bytes, stream),
        }
    }

    /// Does `action` if there are other ranks.
    pub fn with_peers(&self, action: impl FnOnce(&GroupRank) -> Result<()>) -> Result<()> {
        match self {
            Self::LoopedBack { .. } => Ok(()),
            Self::Nccl(rank) => action(rank),
        }
    }

    /// Passes a failure on to the other ranks, which would otherwise wait for this one.
    pub fn share<T>(&self, result: Result<T>) -> Result<T> {
        match (self, result) {
            (Self::Nccl(rank), Err(error)) => Err(rank.fail(&error)),
            (_, result) => result,
        }
    }

    pub fn leave(&self) {
        let _ = self.share::<()>(Err(BackendError::RankLost));
    }
}
