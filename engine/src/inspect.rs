//! What a checkpoint's config and headers tell, after every check that needs no weight.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    Blueprint, LoadError, Options, Speculation, loader::Source, models::Architecture,
    survey::Survey,
};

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
    /// The bytes of tables that are mapped and not loaded. They want as much free RAM, once for
    /// each host.
    pub host_table_bytes: u64,
    pub page_tokens: usize,
    pub per_token: Vec<Holding>,
    pub per_request: Vec<Holding>,
    /// What `--speculate` can be, the best first.
    pub drafters: Vec<DrafterCost>,
}

/// What a drafter adds to a decode worker.
#[derive(Serialize)]
pub struct DrafterCost {
    pub name: &'static str,
    pub weight_bytes: u64,
    pub bytes_per_token: usize,
    pub bytes_per_request: usize,
}

/// A pool, or a piece of state.
#[derive(Serialize)]
pub struct Holding {
    pub name: &'static str,
    pub format: Option<String>,
    pub bytes: f64,
}

impl Blueprint {
    /// The bytes of weights, of a token and of a request.
    fn sizes_with(&self, speculation: Option<Speculation>) -> Result<[usize; 3], LoadError> {
        let options = Options { speculation, ..self.options.clone() };
        let architecture = Architecture::parse(&self.config, options.drafter())?;
        let cache = architecture.cache(&options);
        let per_token = cache.page_bytes() / cache.page_tokens;
        let weights: u64 = self.survey_of(&architecture, self.rank(0))?.formats.values().sum();
        Ok([weights as usize, per_token, cache.state_bytes()])
    }

    /// One that would not load is left out with a warning, since the model is served without it.
    fn drafter_costs(&self) -> Result<Vec<DrafterCost>, LoadError> {
        let trunk = self.sizes_with(None)?;
        let cost = |&kind: &Speculation| {
            let name = kind.name();
            let warn = |error: &LoadError| tracing::warn!("--speculate {name} would fail: {error}");
            let sizes = self.sizes_with(Some(kind)).inspect_err(warn).ok()?;
            let [weights, bytes_per_token, bytes_per_request] =
                [0, 1, 2].map(|at| sizes[at] - trunk[at]);
            Some(DrafterCost {
                name,
                weight_bytes: weights as u64,
                bytes_per_token,
                bytes_per_request,
            })
        };
        Ok(self.drafters.iter().filter_map(cost).collect())
    }

    pub fn inspect(&self) -> Result<Inspection, LoadError> {
        let outline = &self.architecture.outline;
        let cache = self.architecture.cache(&self.options);
        let per_token = cache.pools.iter().map(|pool| Holding {
            name: pool.name,
            format: Some(pool.row.dtype.to_string()),
            bytes: (pool.layers.len() * pool.heads * pool.row.bytes()) as f64
                / pool.tokens_per_entry as f64,
        });
        let per_request = cache.state.iter().map(|state| Holding {
            name: state.name,
            format: None,
            bytes: state.bytes.len() as f64,
        });
        let Survey { formats, tensors, .. } = self.survey(0)?;
        let host_table_bytes = self.host_table_bytes();
        let (tensors, total_bytes) = match &self.source {
            Source::Checkpoint(checkpoint) => (checkpoint.tensor_count(), checkpoint.bytes()),
            Source::Dummy(_) => (tensors, formats.values().sum::<u64>() + host_table_bytes),
        };
        Ok(Inspection {
            architecture: outline.model_type.clone(),
            layers: outline.num_hidden_layers,
            hidden_size: outline.hidden_size,
            attention_heads: outline.num_attention_heads,
            vocabulary: outline.vocab_size,
            max_context: outline.max_position_embeddings,
            tensors,
            total_bytes,
            formats,
            host_table_bytes,
            page_tokens: cache.page_tokens,
            per_token: per_token.collect(),
            per_request: per_request.collect(),
            drafters: self.drafter_costs()?,
        })
    }
}
