//! The feed-forward half of a layer with experts: one unit for all tokens, and routed ones.

use baton_kernels::{Allocator, Backend, BackendError, ExpertChoice, Experts, Routing, Scoring};
use serde::Deserialize;

use super::{Pass, size};
use crate::{LoadError, checkpoint::JsonFile, loader::Loader, rank::Rank};

#[derive(Deserialize)]
pub struct Config {
    #[serde(deserialize_with = "size")]
    hidden_size: usize,
    #[serde(deserialize_with = "size")]
    moe_intermediate_size: usize,
    #[serde(deserialize_with = "size")]
    pub n_routed_experts: usize,
    #[serde(deserialize_with = "size")]
    pub num_experts_per_tok: usize,
    #[serde(deserialize_with = "size")]
    n_shared_experts: usize,
    routed_scaling_factor: f32,
    norm_topk_prob: Option<bool>,
    swiglu_limit: Option<f32>,
}

/// What a family calls the gate, up and down matrices of a unit.
pub type Names = [&'static str; 3];

pub struct Mlp<A: Allocator> {
    /// Of this rank's channels of the unit for all tokens.
    gate: A::Matrix,
    up: A::Matrix,
    down: A::Matrix,
    routed: Option<Routed<A>>,
    limit: f32,
}

struct Routed<A: Allocator> {
    router: A::Matrix,
    routing: Routing<A>,
    /// `None` where there are more ranks than experts.
    experts: Option<Experts<A>>,
}

pub struct Buffers<A: Allocator> {
    gate: A::Rows,
    up: A::Rows,
    weights: A::Rows,
    topk: A::TopkIndices,
}

impl Config {
    pub fn parse(file: &JsonFile) -> Result<Self, LoadError> {
        let config: Self = file.parse()?;
        let enough = config.num_experts_per_tok <= config.n_routed_experts;
        file.require(enough, "num_experts_per_tok must not exceed n_routed_experts")?;
        file.require(
            config.swiglu_limit.is_none_or(|limit| limit > 0.0),
            "swiglu_limit must be positive",
        )?;
        file.only("topk_method", "noaux_tc")?;
        Ok(config)
    }

    pub fn shared_width(&self) -> usize {
        self.moe_intermediate_size * self.n_shared_experts
    }

    /// Buffers for layers whose unit for all tokens is `inner` wide.
    pub fn buffers<A: Allocator>(
        &self,
        device: &mut A,
        rank: Rank,
        tokens: usize,
        inner: usize,
    ) -> Result<Buffers<A>, BackendError> {
        let inner = rank.channels(inner).len();
        Ok(Buffers {
            gate: device.rows(tokens, inner)?,
            up: device.rows(tokens, inner)?,
            weights: device.rows(tokens, self.n_routed_experts)?,
            topk: device.topk_indices(tokens, self.num_experts_per_tok)?,
        })
    }

    pub fn load_dense<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        at: &str,
        [gate, up, down]: Names,
        inner: usize,
    ) -> Result<Mlp<A>, LoadError> {
        let (own, hidden) = (loader.rank.channels(inner), self.hidden_size);
        Ok(Mlp {
            gate: loader.outputs(&format!("{at}.{gate}"), [inner, hidden], own.clone())?,
            up: loader.outputs(&format!("{at}.{up}"), [inner, hidden], own.clone())?,
            down: loader.inputs(&format!("{at}.{down}"), [hidden, inner], own)?,
            routed: None,
            limit: self.swiglu_limit.unwrap_or(f32::INFINITY),
        })
    }

    pub fn load_routed<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        at: &str,
        names: Names,
        scoring: Scoring,
        choice: ExpertChoice<A>,
    ) -> Result<Mlp<A>, LoadError> {
        let router = loader.high_precision(
            &format!("{at}.gate"),
            self.n_routed_experts,
            self.hidden_size,
        )?;
        let experts = self.experts(loader, at, names)?;
        let (normalised, factor) = (self.norm_topk_prob != Some(false), self.routed_scaling_factor);
        let routed =
            Routed { router, routing: Routing { scoring, choice, normalised, factor }, experts };
        let shared =
            self.load_dense(loader, &format!("{at}.shared_experts"), names, self.shared_width())?;
        Ok(Mlp { routed: Some(routed), ..shared })
    }

    fn experts<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        at: &str,
        [gate, up, down]: Names,
    ) -> Result<Option<Experts<A>>, LoadError> {
        let own = loader.rank.share(self.n_routed_experts);
        if own.is_empty() {
            return Ok(None);
        }
        let (inner, hidden) = (self.moe_intermediate_size, self.hidden_size);
        let mut stack = |name, outputs, inputs| {
            let matrix = |e| loader.matrix(&format!("{at}.experts.{e}.{name}"), outputs, inputs);
            let matrices = own.clone().map(matrix).collect::<Result<_, _>>()?;
            Ok::<_, LoadError>(loader.device.stack(matrices)?)
        };
        Ok(Some(Experts {
            first: own.start,
            gate: stack(gate, inner, hidden)?,
            up: stack(up, inner, hidden)?,
            down: stack(down, hidden, inner)?,
        }))
    }
}

impl<B: Backend> Mlp<B> {
    pub fn is_routed(&self) -> bool {
        self.routed.is_some()
    }

    pub fn forward(
        &self,
        pass: &mut Pass<'_, B>,
        input: &B::Rows,
        b: &mut Buffers<B>,
        out: &mut B::Rows,
    ) {
        pass.matmul(input, &mut [(&self.gate, &mut b.gate), (&self.up, &mut b.up)]);
        pass.swiglu(&mut b.gate, &b.up, self.limit);
        pass.matmul(&b.gate, &mut [(&self.down, out)]);
        if let Some(Routed { router, routing, experts: Some(experts) }) = &self.routed {
            pass.trace("shared expert", out);
            pass.matmul(input, &mut [(router, &mut b.weights)]);
            pass.trace("router", &b.weights);
            pass.route(&mut b.weights, routing, &mut b.topk);
            pass.trace_topk_indices("expert choice", &b.topk);
            pass.add_experts(input, (&b.topk, &b.weights), experts, self.limit, out);
        }
        pass.all_reduce(out);
        pass.trace("mlp", out);
    }
}
