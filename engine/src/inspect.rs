//! What a checkpoint's config and headers tell, after every check that needs no weight.

use std::collections::BTreeMap;

use baton_kernels::{Allocator, BackendError, Weights};
use serde::Serialize;

use crate::{Blueprint, LoadError, loader::Loader, models::Capacity};

#[derive(Serialize)]
pub struct Inspection {
    pub architecture: String,
    pub layers: usize,
    pub hidden_size: usize,
    pub attention_heads: usize,
    pub vocabulary: usize,
    pub max_context: usize,
    pub tensors: usize,
    pub total_bytes: u64,
    /// The bytes that serving loads, by format. The rest, such as drafting blocks, stay on disk.
    pub formats: BTreeMap<String, u64>,
    pub page_tokens: usize,
    pub per_token: Vec<Holding>,
    pub per_request: Vec<Holding>,
}

/// A pool, or a piece of state.
#[derive(Serialize)]
pub struct Holding {
    pub name: &'static str,
    pub format: Option<String>,
    pub bytes: f64,
}

/// A device that holds nothing.
struct Nowhere;

impl Blueprint {
    pub fn inspect(&self) -> Result<Inspection, LoadError> {
        let mut nowhere = Nowhere;
        let mut loader = Loader::new(&self.checkpoint, &mut nowhere, None);
        self.architecture.load(&mut loader, &self.layout, Capacity { tokens: 1, sequences: 1 })?;

        let (outline, cache) = (&self.architecture.outline, self.architecture.cache(&self.options));
        let per_token = cache.pools.iter().map(|pool| Holding {
            name: pool.name,
            format: Some(pool.row.dtype.to_string()),
            bytes: (pool.layers * pool.heads * pool.row.bytes()) as f64
                / pool.tokens_per_entry as f64,
        });
        let per_request = cache.state.iter().map(|state| Holding {
            name: state.name,
            format: None,
            bytes: state.bytes as f64,
        });
        Ok(Inspection {
            architecture: outline.model_type.clone(),
            layers: outline.num_hidden_layers,
            hidden_size: outline.hidden_size,
            attention_heads: outline.num_attention_heads,
            vocabulary: outline.vocab_size,
            max_context: outline.max_position_embeddings,
            tensors: self.checkpoint.tensor_count(),
            total_bytes: self.checkpoint.bytes(),
            formats: loader.formats,
            page_tokens: cache.page_tokens,
            per_token: per_token.collect(),
            per_request: per_request.collect(),
        })
    }
}

impl Allocator for Nowhere {
    type Matrix = ();
    type Vector = ();
    type Rows = ();
    type Picks = ();

    fn matrix(&mut self, _: &Weights<'_>) -> Result<(), BackendError> {
        Ok(())
    }

    fn vector(&mut self, _: &[f32]) -> Result<(), BackendError> {
        Ok(())
    }

    fn rows(&mut self, _: usize, _: usize) -> Result<(), BackendError> {
        Ok(())
    }

    fn picks(&mut self, _: usize, _: usize) -> Result<(), BackendError> {
        Ok(())
    }

    fn table(&mut self, _: &[u32], _: usize) -> Result<(), BackendError> {
        Ok(())
    }
}
