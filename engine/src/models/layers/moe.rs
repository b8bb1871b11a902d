//! A mixture-of-experts (MoE) layer: each token's top-k routed experts, and any shared expert.
//!
//! Each part of the sum has some of the routed experts whole, and some channels of the shared one.
//! Data-parallel ranks first gather each other's tokens, so that every expert sees them all.

use baton_kernels::{
    Allocator, Backend, BackendError, ExpertChoice, Experts, MoeOps, Routing, Scoring,
};
use serde::Deserialize;

use super::{
    Sublayer,
    mlp::{Mlp, MlpBuffers, MlpConfig, MlpNames},
};
use crate::{
    LoadError,
    checkpoint::JsonFile,
    loader::Loader,
    models::{Pass, outline::size},
    rank::Rank,
};

#[derive(Clone, Copy)]
pub struct MoeConfig {
    /// One routed expert. It has no bias.
    pub expert: MlpConfig,
    pub shared_expert: Option<MlpConfig>,
    pub n_routed_experts: usize,
    pub num_experts_per_tok: usize,
    pub scoring: Scoring,
    pub norm_topk_prob: bool,
    pub routed_scaling_factor: f32,
}

pub struct Moe<A: Allocator> {
    /// `gate`: `[n_routed_experts, hidden_size]`, replicated.
    router: A::Matrix,
    routing: Routing<A>,
    /// This rank's routed experts. It may have none if there are more ranks than experts.
    experts: Option<Experts<A>>,
    shared_expert: Option<Mlp<A>>,
    swiglu_limit: f32,
}

pub struct MoeBuffers<A: Allocator> {
    /// `[all ranks' tokens, hidden_size]`, on a data-parallel rank. The other buffers then have as
    /// many rows.
    gathered: Option<A::Rows>,
    /// The routed experts add to its parts too.
    shared_expert: MlpBuffers<A>,
    /// `[tokens, n_routed_experts]`: the router's logits, and then the experts' weights.
    weights: A::Rows,
    /// `[tokens, num_experts_per_tok]`.
    topk: A::TopkIndices,
}

impl MoeConfig {
    /// Reads the keys as DeepSeek and GLM spell them.
    pub fn parse(file: &JsonFile, names: MlpNames, scoring: Scoring) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Keys {
            #[serde(deserialize_with = "size")]
            hidden_size: usize,
            #[serde(deserialize_with = "size")]
            moe_intermediate_size: usize,
            #[serde(deserialize_with = "size")]
            n_routed_experts: usize,
            #[serde(deserialize_with = "size")]
            num_experts_per_tok: usize,
            /// 0 or null means none. A missing key is an error, since its default is not "none".
            #[serde(deserialize_with = "Option::deserialize")]
            n_shared_experts: Option<u16>,
            routed_scaling_factor: f32,
            norm_topk_prob: Option<bool>,
            swiglu_limit: Option<f32>,
        }

        let keys: Keys = file.parse()?;
        file.require(
            keys.num_experts_per_tok <= keys.n_routed_experts,
            "num_experts_per_tok must not exceed n_routed_experts",
        )?;
        let swiglu_limit = keys.swiglu_limit.unwrap_or(f32::INFINITY);
        file.require(swiglu_limit > 0.0, "swiglu_limit must be positive")?;
        file.only("topk_method", "noaux_tc")?;
        let expert = MlpConfig {
            hidden_size: keys.hidden_size,
            intermediate_size: keys.moe_intermediate_size,
            names,
            has_bias: false,
            swiglu_limit,
        };
        let shared_size = expert.intermediate_size * keys.n_shared_experts.map_or(0, usize::from);
        let shared_expert = MlpConfig { intermediate_size: shared_size, ..expert };
        Ok(Self {
            expert,
            shared_expert: (shared_size > 0).then_some(shared_expert),
            n_routed_experts: keys.n_routed_experts,
            num_experts_per_tok: keys.num_experts_per_tok,
            scoring,
            norm_topk_prob: keys.norm_topk_prob.unwrap_or(true),
            routed_scaling_factor: keys.routed_scaling_factor,
        })
    }

    pub fn narrowest_sum(&self) -> usize {
        self.shared_expert.unwrap_or(self.expert).intermediate_size
    }

    pub fn load<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
        choice: ExpertChoice<A>,
    ) -> Result<Moe<A>, LoadError> {
        let router_shape = [self.n_routed_experts, self.expert.hidden_size];
        // It is not high-precision, since gathered rows have already been rounded.
        let router = loader.matrix(&format!("{prefix}.gate"), router_shape)?;
        let experts = self.load_experts(loader, prefix)?;
        let shared_expert = self
            .shared_expert
            .map(|shared| {
                shared.load(loader, &format!("{prefix}.shared_experts"), loader.rank.experts)
            })
            .transpose()?;
        let routing = Routing {
            scoring: self.scoring,
            choice,
            normalised: self.norm_topk_prob,
            factor: self.routed_scaling_factor,
        };
        Ok(Moe { router, routing, experts, shared_expert, swiglu_limit: self.expert.swiglu_limit })
    }

    fn load_experts<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        prefix: &str,
    ) -> Result<Option<Experts<A>>, LoadError> {
        let share = loader.rank.experts;
        let local = share.of(self.n_routed_experts);
        if local.is_empty() {
            return Ok(None);
        }
        let MlpConfig { hidden_size, intermediate_size, names, .. } = self.expert;
        let mut stack = |name, shape| {
            let matrix = |id| loader.matrix(&format!("{prefix}.experts.{id}.{name}"), shape);
            let matrices = local.clone().map(matrix).collect::<Result<_, _>>()?;
            Ok::<_, LoadError>(loader.device.stack(matrices)?)
        };
        Ok(Some(Experts {
            first: local.start,
            parts: share.parts,
            first_part: share.own_parts().start,
            gate: stack(names.gate, [intermediate_size, hidden_size])?,
            up: stack(names.up, [intermediate_size, hidden_size])?,
            down: stack(names.down, [hidden_size, intermediate_size])?,
        }))
    }

    pub fn buffers<A: Allocator>(
        &self,
        device: &mut A,
        rank: Rank,
        tokens: usize,
    ) -> Result<MoeBuffers<A>, BackendError> {
        let gathered = rank.gathered_rows(tokens);
        let tokens = gathered.unwrap_or(tokens);
        Ok(MoeBuffers {
            gathered: gathered
                .map(|rows| device.rounded_rows(rows, self.expert.hidden_size))
                .transpose()?,
            shared_expert: self.shared_expert.unwrap_or(self.expert).buffers(
                device,
                rank.experts,
                tokens,
            )?,
            weights: device.rows(tokens, self.n_routed_experts)?,
            topk: device.topk_indices(tokens, self.num_experts_per_tok)?,
        })
    }
}

impl<B: Backend + MoeOps> Sublayer<B> for Moe<B> {
    type Buffers = MoeBuffers<B>;

    fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        MoeBuffers { gathered, shared_expert, weights, topk }: &mut MoeBuffers<B>,
        out: &mut B::Rows,
    ) {
        if let Some(gathered) = gathered {
            pass.gather_rows(input, gathered);
        }
        let input = gathered.as_ref().unwrap_or(input);
        // The shared expert's products alternate with the routed ones, whose launches they join.
        if let Some(mlp) = &self.shared_expert {
            mlp.activate(pass, input, shared_expert);
        }
        if self.experts.is_some() {
            pass.matmul(input, &mut [(&self.router, weights)]);
            pass.trace("router", weights);
            pass.route(weights, &self.routing, topk);
            pass.trace_topk_indices("expert choice", topk);
        }
        match &self.shared_expert {
            Some(mlp) => {
                mlp.compute_parts(pass, shared_expert);
                pass.trace("shared expert", &shared_expert.parts);
            }
            None => pass.zero(input, &mut shared_expert.parts),
        }
        let parts = &mut shared_expert.parts;
        if let Some(experts) = &self.experts {
            pass.add_experts(input, (topk, weights), experts, self.swiglu_limit, parts);
        }
        if gathered.is_some() {
            pass.scatter_parts(parts, out)
        } else {
            pass.sum_parts(parts, out)
        }
        pass.trace("mlp", out);
    }
}
