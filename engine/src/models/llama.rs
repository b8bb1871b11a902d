//! The Llama family: grouped-query attention and a gated MLP in every layer.

use baton_kernels::{Allocator, Backend, Paged, Pairing, Rope, RowFormat};
use serde::Deserialize;

use super::{Outline, Pass, rope::Rotary, size};
use crate::{
    Layout, LoadError, Options,
    cache::{CacheSpec, PoolSpec},
    checkpoint::JsonFile,
    loader::Loader,
};

const KEYS: usize = 0;
const VALUES: usize = 1;

#[derive(Deserialize)]
struct Keys {
    #[serde(deserialize_with = "size")]
    intermediate_size: usize,
    num_key_value_heads: Option<u16>,
    head_dim: Option<u16>,
    sliding_window: Option<usize>,
    #[serde(default)]
    mlp_bias: bool,
}

pub struct Config {
    outline: Outline,
    keys: Keys,
    kv_heads: usize,
    head_width: usize,
    rotary: Rotary,
}

impl Config {
    pub fn parse(file: &JsonFile) -> Result<Self, LoadError> {
        let (outline, keys): (Outline, Keys) = (file.parse()?, file.parse()?);
        let heads = outline.num_attention_heads;
        let kv_heads = keys.num_key_value_heads.map_or(heads, usize::from);
        let head_width = keys.head_dim.map_or(outline.hidden_size / heads, usize::from);
        file.require(
            heads.is_multiple_of(kv_heads),
            "num_key_value_heads must divide num_attention_heads",
        )?;
        file.require(head_width > 0 && head_width.is_multiple_of(2), "head_dim must be even")?;
        if keys.sliding_window.is_some_and(|window| window < outline.max_position_embeddings) {
            return Err(file.unsupported("it has a sliding_window"));
        }
        Ok(Self { outline, keys, kv_heads, head_width, rotary: Rotary::parse_without_yarn(file)? })
    }

    pub fn cache(&self, options: &Options) -> CacheSpec {
        let pool = |name| PoolSpec {
            name,
            layers: self.outline.num_hidden_layers,
            tokens_per_entry: 1,
            heads: self.kv_heads,
            row: RowFormat { dtype: options.cache_dtype, width: self.head_width, bf16_tail: 0 },
        };
        CacheSpec { page_tokens: 16, pools: vec![pool("k"), pool("v")], state: Vec::new() }
    }

    fn query_width(&self) -> usize {
        self.outline.num_attention_heads * self.head_width
    }

    fn kv_width(&self) -> usize {
        self.kv_heads * self.head_width
    }
}

struct Linear<A: Allocator> {
    matrix: A::Matrix,
    bias: Option<A::Vector>,
}

/// Applies several linear maps to one input.
fn project<B: Backend, const N: usize>(
    pass: &mut Pass<'_, B>,
    input: &B::Rows,
    mut maps: [(&Linear<B>, &mut B::Rows); N],
) {
    pass.matmul(input, &mut maps.each_mut().map(|(linear, out)| (&linear.matrix, &mut **out)));
    for (linear, out) in maps {
        if let Some(bias) = &linear.bias {
            pass.add_bias(out, bias);
        }
    }
}

struct Layer<A: Allocator> {
    attention_norm: A::Vector,
    query: Linear<A>,
    key: Linear<A>,
    value: Linear<A>,
    output: Linear<A>,
    mlp_norm: A::Vector,
    gate: Linear<A>,
    up: Linear<A>,
    down: Linear<A>,
    keys: Paged,
    values: Paged,
}

impl<A: Allocator> Layer<A> {
    fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        layer: usize,
    ) -> Result<Self, LoadError> {
        let Outline { hidden_size: hidden, attention_bias, .. } = config.outline;
        let Keys { intermediate_size: inner, mlp_bias, .. } = config.keys;
        let at = format!("model.layers.{layer}");
        let mut linear = |name: &str, outputs, inputs, biased: bool| {
            let matrix = loader.matrix(&format!("{at}.{name}"), outputs, inputs)?;
            let bias = biased.then(|| loader.vector(&format!("{at}.{name}.bias"), &[outputs]));
            Ok::<_, LoadError>(Linear { matrix, bias: bias.transpose()? })
        };
        Ok(Self {
            query: linear("self_attn.q_proj", config.query_width(), hidden, attention_bias)?,
            key: linear("self_attn.k_proj", config.kv_width(), hidden, attention_bias)?,
            value: linear("self_attn.v_proj", config.kv_width(), hidden, attention_bias)?,
            output: linear("self_attn.o_proj", hidden, config.query_width(), attention_bias)?,
            gate: linear("mlp.gate_proj", inner, hidden, mlp_bias)?,
            up: linear("mlp.up_proj", inner, hidden, mlp_bias)?,
            down: linear("mlp.down_proj", hidden, inner, mlp_bias)?,
            attention_norm: loader.gain(&format!("{at}.input_layernorm"), hidden)?,
            mlp_norm: loader.gain(&format!("{at}.post_attention_layernorm"), hidden)?,
            keys: layout.paged(KEYS, layer),
            values: layout.paged(VALUES, layer),
        })
    }
}

pub struct Llama<A: Allocator> {
    layers: Vec<Layer<A>>,
    frequencies: A::Vector,
    rope: Rope,
    eps: f32,
    normed: A::Rows,
    update: A::Rows,
    angles: A::Rows,
    query: A::Rows,
    key: A::Rows,
    value: A::Rows,
    attended: A::Rows,
    gate: A::Rows,
    up: A::Rows,
}

impl<A: Allocator> Llama<A> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Self, LoadError> {
        let Config { outline, keys, head_width, .. } = config;
        let layers =
            (0..outline.num_hidden_layers).map(|at| Layer::load(config, loader, layout, at));
        let layers = layers.collect::<Result<_, _>>()?;
        let frequencies = loader.device.vector(&config.rotary.frequencies(*head_width))?;
        let mut rows = |width| loader.device.rows(tokens, width);
        Ok(Self {
            layers,
            frequencies,
            rope: Rope {
                head_width: *head_width,
                first_channel: 0,
                pairing: Pairing::Halves,
                backwards: false,
            },
            eps: outline.rms_norm_eps,
            normed: rows(outline.hidden_size)?,
            update: rows(outline.hidden_size)?,
            angles: rows(*head_width)?,
            query: rows(config.query_width())?,
            key: rows(config.kv_width())?,
            value: rows(config.kv_width())?,
            attended: rows(config.query_width())?,
            gate: rows(keys.intermediate_size)?,
            up: rows(keys.intermediate_size)?,
        })
    }
}

impl<B: Backend> Llama<B> {
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, residual: &mut B::Rows) {
        let Self { normed, update, angles, query, key, value, attended, gate, up, .. } = self;
        pass.angles(&self.frequencies, 1, angles);
        for (number, layer) in self.layers.iter().enumerate() {
            pass.enter_layer(number, self.layers.len());
            pass.rms_norm(residual, &layer.attention_norm, self.eps, normed);
            pass.trace("attention input", normed);
            project(
                pass,
                normed,
                [(&layer.query, query), (&layer.key, key), (&layer.value, value)],
            );
            pass.rope(query, angles, self.rope);
            pass.rope(key, angles, self.rope);
            for (name, rows) in [("query", &*query), ("key", key), ("value", value)] {
                pass.trace(name, rows);
            }
            pass.store(key, layer.keys);
            pass.store(value, layer.values);
            if pass.ends_with_cache() {
                return;
            }
            pass.attend(query, layer.keys, layer.values, attended);
            pass.trace("attention", attended);
            project(pass, attended, [(&layer.output, update)]);
            pass.trace("attention output", update);
            pass.add(residual, update);

            pass.rms_norm(residual, &layer.mlp_norm, self.eps, normed);
            pass.trace("mlp input", normed);
            project(pass, normed, [(&layer.gate, gate), (&layer.up, up)]);
            pass.swiglu(gate, up, f32::INFINITY);
            project(pass, gate, [(&layer.down, update)]);
            pass.trace("mlp", update);
            pass.add(residual, update);
            pass.trace("residual", residual);
        }
    }
}
