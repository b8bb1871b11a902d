//! The all-reduce between ranks that are threads of one process.

use std::sync::{
    Arc,
    mpsc::{Receiver, SyncSender, sync_channel},
};

use super::pointwise;
use crate::BackendError;

/// One rank's channels to and from every rank, itself included. A rank that stops closes its own.
#[derive(Default)]
pub struct Exchange {
    to: Vec<SyncSender<Arc<[f32]>>>,
    from: Vec<Receiver<Arc<[f32]>>>,
    lost: bool,
}

impl Exchange {
    pub fn among(ranks: usize) -> Vec<Self> {
        let mut all = Vec::from_iter((0..ranks).map(|_| Self::default()));
        for (from, to) in (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))) {
            let (sender, receiver) = sync_channel(1);
            all[from].to.push(sender);
            all[to].from.push(receiver);
        }
        all
    }

    pub fn sum(&mut self, values: &mut [f32]) {
        if self.to.len() < 2 {
            return;
        }
        let own = Arc::<[f32]>::from(&*values);
        self.to.iter().for_each(|rank| drop(rank.send(own.clone())));
        values.fill(0.0);
        for rank in &self.from {
            match rank.recv() {
                Ok(part) => pointwise::add(values, &part),
                Err(_) => self.lost = true,
            }
        }
    }

    pub fn check(&self) -> Result<(), BackendError> {
        if self.lost { Err(BackendError::RankLost) } else { Ok(()) }
    }
}
