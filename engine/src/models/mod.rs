//! The models, each written once against the operations of `baton_kernels`.
//!
//! ```text
//! config.json --registry--> Architecture --load--> Model = Embedding -> Trunk -> LmHead
//! ```
//!
//! A family is a folder that implements [`Family`] with the shared [`layers`], and a line of the
//! [`registry`]. Shapes in comments are those of the whole tensor, and a matrix is
//! `[outputs, inputs]`. Activations have one row for each token of the step.

mod deepseek_v4;
mod deepseek_v41;
mod family;
mod glm;
mod layers;
mod llama;
mod outline;
mod pass;
mod qwen3;
mod registry;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use baton_kernels::{Allocator, Backend, Batch, ModelPart, Parallelism, Shapes};
pub use family::ModelBackend;
use family::{Family, Trunk};
use layers::embedding::{After, Embedding, LmHead};
pub use outline::Outline;
pub use pass::Pass;

use crate::{
    Layout, LoadError, Options, cache::CacheSpec, checkpoint::JsonFile, drafter::Drafter,
    host_tables::HostTables, loader::Loader, rank::Rank, survey::Survey,
};

/// The most that one step holds.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub tokens: usize,
    pub logit_rows: usize,
}

/// A model as its `config.json` describes it, before any weight is read.
pub struct Architecture {
    pub outline: Outline,
    pub family: Box<dyn Family>,
}

/// One rank's weights and activation buffers on its device.
pub struct Model<A: Allocator, T = Box<dyn Trunk<A>>> {
    rank: Rank,
    embedding: Embedding<A>,
    trunk: T,
    head: LmHead<A>,
    /// `[tokens, hidden_size]`: the embeddings, and then the trunk's output.
    hidden: A::Rows,
    tables: Option<Arc<HostTables>>,
}

impl Architecture {
    pub fn parse(file: &JsonFile, drafter: Drafter) -> Result<Self, LoadError> {
        let family = registry::parse(file, drafter)?;
        Ok(Self { outline: family.outline().clone(), family })
    }

    pub fn rank(&self, all: Parallelism, index: usize, sum_parts: usize) -> Rank {
        Rank::new(all, index, sum_parts, self.outline.num_hidden_layers)
    }

    /// The sizes that a device compiles its attention kernels for.
    pub fn shapes(&self, options: &Options) -> Shapes {
        self.family.shapes(options)
    }

    pub fn cache(&self, options: &Options) -> CacheSpec {
        self.family.cache(options, 0..self.outline.num_hidden_layers)
    }

    pub fn cache_of(&self, options: &Options, rank: Rank) -> CacheSpec {
        self.family.cache(options, rank.layers())
    }

    pub fn load<B: ModelBackend>(
        &self,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        capacity: Capacity,
        tables: Option<Arc<HostTables>>,
    ) -> Result<Model<B>, LoadError> {
        let model = self.load_around(loader, capacity, |loader| {
            B::load_trunk(&*self.family, loader, layout, capacity.tokens)
        })?;
        Ok(Model { tables, ..model })
    }

    /// Checks and counts all that [`load`](Self::load) would load, with no device.
    pub fn survey(
        &self,
        loader: &mut Loader<'_, Survey>,
        layout: &Layout,
        capacity: Capacity,
    ) -> Result<(), LoadError> {
        let trunk =
            |loader: &mut Loader<'_, _>| self.family.survey(loader, layout, capacity.tokens);
        self.load_around(loader, capacity, trunk).map(drop)
    }

    /// Loads the embedding, the trunk and the head. The fingerprint depends on that order.
    fn load_around<A: Allocator, T>(
        &self,
        loader: &mut Loader<'_, A>,
        capacity: Capacity,
        load_trunk: impl FnOnce(&mut Loader<'_, A>) -> Result<T, LoadError>,
    ) -> Result<Model<A, T>, LoadError> {
        let names = self.family.tensor_names();
        let embedding = Embedding::load(loader, names.embedding, &self.outline)?;
        let trunk = load_trunk(loader)?;
        let head = LmHead::load(loader, &names, &self.outline, capacity.logit_rows)?;
        let hidden = loader.device.rows(capacity.tokens, self.outline.hidden_size)?;
        Ok(Model { rank: loader.rank, embedding, trunk, head, hidden, tables: None })
    }
}

impl<B: Backend> Model<B> {
    /// Begins a step on the backend, with all that it needs of the host.
    pub fn begin(&mut self, backend: &mut B, batch: &Batch) {
        backend.begin(batch);
        if let Some(tables) = self.tables.as_ref().filter(|_| batch.part == ModelPart::Main) {
            self.trunk.feed(backend, &|table| tables.rows_for(table, batch));
        }
    }

    /// Runs the batch that the backend has begun.
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, part: ModelPart) {
        match part {
            ModelPart::Draft | ModelPart::BlockDraft if !self.rank.is_last_stage() => {}
            ModelPart::Main => self.forward_trunk(pass),
            ModelPart::Draft => self.forward_mtp(pass),
            ModelPart::BlockDraft => self.forward_block(pass),
        }
    }

    fn forward_trunk(&mut self, pass: &mut Pass<'_, B>) {
        if self.rank.is_first_stage() {
            self.embedding.forward(pass, &mut self.hidden);
            pass.trace("embedding", &self.hidden);
        }
        self.trunk.forward(pass, &mut self.hidden);
        pass.leave_layers();
        self.head.forward(pass, After::Trunk, &self.embedding, &mut self.hidden);
        if self.head.has_mtp() {
            // The MTP block is one more layer of the KV cache, so it must see every token too.
            self.forward_mtp(&mut Pass::new(&mut **pass, false, None));
        }
    }

    /// Runs only the MTP block, whose logits are those of a draft token. They may be asked for only
    /// of tokens that the trunk will see next.
    fn forward_mtp(&mut self, pass: &mut Pass<'_, B>) {
        self.embedding.forward(pass, &mut self.hidden);
        self.trunk.forward_mtp(pass, &mut self.hidden);
        self.head.forward(pass, After::Mtp, &self.embedding, &mut self.hidden);
    }

    fn forward_block(&mut self, pass: &mut Pass<'_, B>) {
        self.embedding.forward(pass, &mut self.hidden);
        self.trunk.forward_block(pass, &mut self.hidden);
        self.head.project(pass, &self.embedding, &self.hidden);
        if self.rank.computes_logits {
            self.trunk.choose_block(pass, self.head.logits());
        }
    }

    pub fn computes_logits(&self) -> bool {
        self.rank.computes_logits
    }

    /// The logits of the last pass.
    pub fn logits(&self) -> &B::Rows {
        self.head.logits()
    }
}
