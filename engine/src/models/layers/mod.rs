//! The layers that families are assembled from.
//!
//! Most come in three parts: a config with the sizes, one layer's weights, and the buffers for
//! activations, which all the model's layers of that kind share.

pub mod decoder;
pub mod dspark;
pub mod embedding;
pub mod gqa;
pub mod gqa_trunk;
pub mod hyper_connections;
pub mod indexer;
pub mod linear;
pub mod markov;
pub mod mla;
pub mod mlp;
pub mod moe;
pub mod mtp;
pub mod norm;
pub mod rope;
pub mod window_attention;

use baton_kernels::Backend;

use super::Pass;

/// The attention or the feed-forward half of a decoder layer.
pub trait Sublayer<B: Backend> {
    type Buffers;

    /// `input` and `out` are `[tokens, hidden_size]`, and the same on every rank. Attention leaves
    /// `out` as it was if the pass [ends with the cache](Pass::ends_with_cache).
    fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        buffers: &mut Self::Buffers,
        out: &mut B::Rows,
    );
}
