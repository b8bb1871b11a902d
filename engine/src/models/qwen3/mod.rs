//! Qwen3: GQA with a norm on each query and key, and a gated MLP or an MoE in every layer.

mod config;

use baton_kernels::{Allocator, Backend, ExpertChoice, MoeOps};
pub use config::Config;
use config::FeedForward;

use super::{
    family::{Load, Trunk},
    layers::{
        gqa_trunk::GqaTrunk,
        mlp::{Mlp, MlpBuffers, MlpConfig},
        moe::{Moe, MoeBuffers, MoeConfig},
    },
};
use crate::{Layout, LoadError, loader::Loader};

impl Config {
    fn load_with<A: Allocator, M, Buffers>(
        &self,
        loader: &mut Loader<'_, A>,
        sizes: (&Layout, usize),
        buffers: Buffers,
        load_mlp: impl Fn(&mut Loader<'_, A>, &str) -> Result<M, LoadError>,
    ) -> Result<GqaTrunk<A, M, Buffers>, LoadError> {
        let Self { outline, attention, .. } = self;
        GqaTrunk::load(loader, (outline, attention), sizes, buffers, |loader, layer, caches| {
            let name = format!("{layer}.self_attn");
            let qkv = attention.load_qkv(loader, &name)?;
            let attention = attention.load_output(loader, &name, qkv, caches)?;
            Ok((attention, load_mlp(loader, &format!("{layer}.mlp"))?))
        })
    }

    fn load_dense<A: Allocator>(
        &self,
        mlp: &MlpConfig,
        loader: &mut Loader<'_, A>,
        sizes @ (_, tokens): (&Layout, usize),
    ) -> Result<GqaTrunk<A, Mlp<A>, MlpBuffers<A>>, LoadError> {
        let share = loader.rank.dense;
        let buffers = mlp.buffers(loader.device, share, tokens)?;
        self.load_with(loader, sizes, buffers, |loader, name| mlp.load(loader, name, share))
    }

    fn load_sparse<A: Allocator>(
        &self,
        moe: &MoeConfig,
        loader: &mut Loader<'_, A>,
        sizes @ (_, tokens): (&Layout, usize),
    ) -> Result<GqaTrunk<A, Moe<A>, MoeBuffers<A>>, LoadError> {
        let buffers = moe.buffers(loader.device, loader.rank, tokens)?;
        self.load_with(loader, sizes, buffers, |loader, name| {
            let bias = loader.device.vector(&vec![0.0; moe.n_routed_experts])?;
            moe.load(loader, name, ExpertChoice::TopK { bias, groups: 1, kept_groups: 1 })
        })
    }
}

impl<B: Backend + MoeOps> Load<B> for Config {
    fn load(
        &self,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Box<dyn Trunk<B>>, LoadError> {
        Ok(match &self.feed_forward {
            FeedForward::Dense(mlp) => Box::new(self.load_dense(mlp, loader, (layout, tokens))?),
            FeedForward::Sparse(moe) => {
                Box::new(self.load_sparse(moe, loader, (layout, tokens))?)
            }
        })
    }
}
