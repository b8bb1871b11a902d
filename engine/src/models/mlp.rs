//! The feed-forward half of a layer with experts: one unit for all tokens, and routed ones.

use baton_kernels::{Allocator, Backend, BackendError, Choice, Routing, Scoring, Unit};
use serde::Deserialize;

use super::{Pass, size};
use crate::{LoadError, checkpoint::JsonFile, loader::Loader};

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
    shared: Unit<A>,
    routed: Option<Routed<A>>,
    limit: f32,
}

struct Routed<A: Allocator> {
    router: A::Matrix,
    routing: Routing<A>,
    experts: Vec<Unit<A>>,
}

pub struct Buffers<A: Allocator> {
    gate: A::Rows,
    up: A::Rows,
    weights: A::Rows,
    picks: A::Picks,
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
        tokens: usize,
        inner: usize,
    ) -> Result<Buffers<A>, BackendError> {
        Ok(Buffers {
            gate: device.rows(tokens, inner)?,
            up: device.rows(tokens, inner)?,
            weights: device.rows(tokens, self.n_routed_experts)?,
            picks: device.picks(tokens, self.num_experts_per_tok)?,
        })
    }

    pub fn load_dense<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        at: &str,
        names: Names,
        inner: usize,
    ) -> Result<Mlp<A>, LoadError> {
        let limit = self.swiglu_limit.unwrap_or(f32::INFINITY);
        Ok(Mlp { shared: self.unit(loader, at, names, inner)?, routed: None, limit })
    }

    pub fn load_routed<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        at: &str,
        names: Names,
        scoring: Scoring,
        choice: Choice<A>,
    ) -> Result<Mlp<A>, LoadError> {
        let router =
            loader.matrix(&format!("{at}.gate"), self.n_routed_experts, self.hidden_size)?;
        let expert =
            |e| self.unit(loader, &format!("{at}.experts.{e}"), names, self.moe_intermediate_size);
        let experts = (0..self.n_routed_experts).map(expert).collect::<Result<_, _>>()?;
        let (normalised, factor) = (self.norm_topk_prob != Some(false), self.routed_scaling_factor);
        let routed =
            Routed { router, routing: Routing { scoring, choice, normalised, factor }, experts };
        let shared =
            self.load_dense(loader, &format!("{at}.shared_experts"), names, self.shared_width())?;
        Ok(Mlp { routed: Some(routed), ..shared })
    }

    fn unit<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        at: &str,
        [gate, up, down]: Names,
        inner: usize,
    ) -> Result<Unit<A>, LoadError> {
        Ok(Unit {
            gate: loader.matrix(&format!("{at}.{gate}"), inner, self.hidden_size)?,
            up: loader.matrix(&format!("{at}.{up}"), inner, self.hidden_size)?,
            down: loader.matrix(&format!("{at}.{down}"), self.hidden_size, inner)?,
        })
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
        pass.matmul(input, &mut [(&self.shared.gate, &mut b.gate), (&self.shared.up, &mut b.up)]);
        pass.swiglu(&mut b.gate, &b.up, self.limit);
        pass.matmul(&b.gate, &mut [(&self.shared.down, out)]);
        if let Some(Routed { router, routing, experts }) = &self.routed {
            pass.trace("shared expert", out);
            pass.matmul(input, &mut [(router, &mut b.weights)]);
            pass.trace("router", &b.weights);
            pass.route(&mut b.weights, routing, &mut b.picks);
            pass.trace_picks("expert choice", &b.picks);
            pass.add_experts(input, (&b.picks, &b.weights), experts, self.limit, out);
        }
        pass.trace("mlp", out);
    }
}
