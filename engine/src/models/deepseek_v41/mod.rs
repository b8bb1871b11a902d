//! DeepSeek-V4.1: V4's layers, which share their entries and selections, and Engram.
//!
//! No layer after the last KV source adds to the pages, so those run only on a prompt's tail.

mod config;
mod dspark;
mod engram;
mod entries;
mod indexer;
mod layer;
mod ngrams;
mod sources;
mod token_map;

use baton_kernels::{
    Allocator, Backend, BlockDraftOps, CompressorOps, EngramOps, HyperConnectionOps, IndexerOps,
    MlaOps, MoeOps, Paged, TailOps,
};
pub use config::Config;
use dspark::Dspark;
use layer::{Buffers, Layer};
use sources::Inheritance;

use super::{
    Pass,
    family::{Load, Trunk},
    layers::{
        dspark::{Context, Taps},
        moe::MoeBuffers,
    },
};
use crate::{Layout, LoadError, drafter::Drafter, loader::Loader, rank::Rank};

/// The operations that this family needs.
pub trait V41Ops:
    Backend
    + BlockDraftOps
    + CompressorOps
    + EngramOps
    + HyperConnectionOps
    + IndexerOps
    + MlaOps
    + MoeOps
    + TailOps
{
}

impl<B> V41Ops for B where
    B: Backend
        + BlockDraftOps
        + CompressorOps
        + EngramOps
        + HyperConnectionOps
        + IndexerOps
        + MlaOps
        + MoeOps
        + TailOps
{
}

struct DeepseekV41<A: Allocator> {
    rank: Rank,
    /// This stage's.
    layers: Vec<Layer<A>>,
    /// Of all stages, and the drafter's.
    layer_count: usize,
    last_kv_source: usize,
    received: Inheritance,
    sent: Inheritance,
    /// This stage's own copy of the pools whose entries it receives.
    received_pools: Option<[Paged; 2]>,
    taps: Option<Taps<A>>,
    context: Option<Context<A>>,
    dspark: Option<Dspark<A>>,
    buffers: Buffers<A>,
    moe: MoeBuffers<A>,
}

impl<A: Allocator> DeepseekV41<A> {
    fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let Config { attention, sources, .. } = config;
        let rank = loader.rank;
        let layer = |layer| Layer::load(config, loader, layout, layer, tokens);
        let layers = rank.layers().map(layer).collect::<Result<_, _>>()?;
        let shape = [tokens, attention.outline.hidden_size];
        let taps = |(own, _): &(_, _)| Taps::new(own, loader, config.hc.streams(), shape);
        let taps = config.dspark.as_ref().map(taps).transpose()?.flatten();
        let dspark = config.dspark.as_ref().filter(|_| rank.is_last_stage());
        let context = dspark.map(|(own, _)| Context::load(attention, own, loader, layout, tokens));
        let dspark = dspark
            .filter(|_| attention.outline.drafter == Drafter::Dspark)
            .map(|own| loader.outside_digest(|loader| Dspark::load(config, own, loader, layout)));
        let received = sources.inheritance_at(rank.layers().start);
        Ok(Self {
            rank,
            layers,
            layer_count: attention.drafter_layers().end,
            last_kv_source: sources.last_kv(),
            received,
            sent: sources.inheritance_at(rank.layers().end),
            received_pools: config.pools(layout, rank.layers().start).filter(|_| received.entries),
            taps,
            context: context.transpose()?,
            dspark: dspark.transpose()?,
            buffers: Buffers::new(config, loader.device, rank, tokens)?,
            moe: config.moe.buffers(loader.device, rank, tokens)?,
        })
    }
}

impl<B: V41Ops> Load<B> for Config {
    fn load(
        &self,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Box<dyn Trunk<B>>, LoadError> {
        Ok(Box::new(DeepseekV41::load(self, loader, layout, tokens)?))
    }
}

impl<B: V41Ops> Trunk<B> for DeepseekV41<B> {
    fn feed(&mut self, backend: &mut B, rows_of: &dyn Fn(usize) -> Vec<u8>) {
        for engram in self.layers.iter_mut().filter_map(|layer| layer.engram.as_mut()) {
            backend.feed(&rows_of(engram.table), &mut engram.fed);
        }
    }

    /// Entries cross between stages for all rows. The rest does only for rows that are still in the
    /// pass.
    fn forward(&mut self, pass: &mut Pass<'_, B>, hidden: &mut B::Rows) {
        let b = &mut self.buffers;
        if let Some(pools) = self.received_pools {
            b.entries.made.iter_mut().for_each(|rows| pass.receive(rows));
            b.entries.store(pass, pools);
        }
        let has_rows_left = self.run_layers(pass, hidden);
        if self.sent.entries {
            self.buffers.entries.made.iter().for_each(|rows| pass.send(rows));
        }
        if !has_rows_left {
            return;
        }
        self.send(pass);
        let b = &mut self.buffers;
        if let Some((context, taps)) = self.context.as_mut().zip(self.taps.as_ref()) {
            context.store(pass, taps, &b.window_rope.angles, &mut b.normed);
        }
        if self.rank.is_last_stage() && pass.wants_logits() {
            b.collapse(pass, hidden);
        }
    }

    fn forward_block(&mut self, pass: &mut Pass<'_, B>, hidden: &mut B::Rows) {
        if let Some(dspark) = &mut self.dspark {
            dspark.forward(pass, &mut self.buffers, hidden);
        }
    }

    fn choose_block(&mut self, pass: &mut Pass<'_, B>, logits: &B::Rows) {
        if let Some(dspark) = &mut self.dspark {
            dspark.head.choose(pass, logits);
        }
    }
}

impl<B: V41Ops> DeepseekV41<B> {
    /// Says whether any row came through all of this stage's layers.
    fn run_layers(&mut self, pass: &mut Pass<'_, B>, hidden: &mut B::Rows) -> bool {
        if self.rank.layers().start > self.last_kv_source && !pass.keep_tail(&mut []) {
            return false;
        }
        if self.rank.is_first_stage() {
            self.buffers.expand(pass, hidden);
        }
        self.receive(pass);
        let b = &mut self.buffers;
        b.window_rope.fill(pass);
        b.compressed_rope.fill(pass);
        for (number, layer) in self.rank.layers().zip(&self.layers) {
            pass.enter_layer(number, self.layer_count);
            if let Some(taps) = &mut self.taps {
                taps.take(pass, number, &b.streams);
            }
            layer.begin(pass, b, hidden);
            if number == self.last_kv_source {
                let mut live = vec![&mut b.streams, &mut b.attention_weights, &mut b.normed];
                live.extend(self.taps.as_mut().map(|taps| &mut taps.means));
                if !pass.keep_tail(&mut live) {
                    return false;
                }
            }
            layer.finish(pass, b, &mut self.moe, hidden);
        }
        true
    }

    fn receive(&mut self, pass: &mut Pass<'_, B>) {
        let b = &mut self.buffers;
        pass.receive(&mut b.streams);
        pass.receive(&mut b.moe_weights);
        if let Some(taps) = self.taps.as_mut().filter(|taps| taps.are_received) {
            pass.receive(&mut taps.means);
        }
        b.indexer.lists(self.received).for_each(|lists| pass.receive_topk(lists));
    }

    fn send(&mut self, pass: &mut Pass<'_, B>) {
        let b = &mut self.buffers;
        pass.send(&b.streams);
        pass.send(&b.moe_weights);
        if let Some(taps) = &self.taps {
            pass.send(&taps.means);
        }
        b.indexer.lists(self.sent).for_each(|lists| pass.send_topk(lists));
    }
}
