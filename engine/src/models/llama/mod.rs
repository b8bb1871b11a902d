//! Llama and Mistral: GQA and a gated MLP in every layer.

mod config;

use baton_kernels::{Allocator, Backend};
pub use config::Config;

use super::{
    family::{Load, Trunk},
    layers::{
        gqa_trunk::GqaTrunk,
        mlp::{Mlp, MlpBuffers},
    },
};
use crate::{Layout, LoadError, loader::Loader};

fn load<A: Allocator>(
    Config { outline, attention, mlp }: &Config,
    loader: &mut Loader<'_, A>,
    layout: &Layout,
    tokens: usize,
) -> Result<GqaTrunk<A, Mlp<A>, MlpBuffers<A>>, LoadError> {
    let share = loader.rank.dense;
    let buffers = mlp.buffers(loader.device, share, tokens)?;
    GqaTrunk::load(
        loader,
        (outline, attention),
        (layout, tokens),
        buffers,
        |loader, layer, caches| {
            let [attention_name, mlp_name] =
                ["self_attn", "mlp"].map(|part| format!("{layer}.{part}"));
            // The fingerprint depends on this order, in which the two sublayers' tensors alternate.
            let qkv = attention.load_qkv(loader, &attention_name)?;
            let gate_up = mlp.load_gate_up(loader, &mlp_name, share)?;
            let attention = attention.load_output(loader, &attention_name, qkv, caches)?;
            Ok((attention, mlp.load_down(loader, &mlp_name, share, gate_up)?))
        },
    )
}

impl<B: Backend> Load<B> for Config {
    fn load(
        &self,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Box<dyn Trunk<B>>, LoadError> {
        Ok(Box::new(load(self, loader, layout, tokens)?))
    }
}
