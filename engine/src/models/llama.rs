//! The Llama family: grouped-query attention and a gated MLP in every layer.

use std::ops::Range;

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

    pub fn can_split(&self, ranks: usize) -> bool {
        self.kv_heads.is_multiple_of(ranks) && ranks <= self.keys.intermediate_size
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

impl<A: Allocator> Linear<A> {
    /// A map to this rank's outputs.
    fn spreading(
        loader: &mut Loader<'_, A>,
        name: &str,
        shape: [usize; 2],
        own: Range<usize>,
        biased: bool,
    ) -> Result<Self, LoadError> {
        let matrix = loader.outputs(name, shape, own.clone())?;
        let bias = biased.then(|| loader.part_of_vector(&format!("{name}.bias"), &shape[..1], own));
        Ok(Self { matrix, bias: bias.transpose()? })
    }

    /// A map from this rank's inputs. The sum over ranks must have the bias once.
    fn gathering(
        loader: &mut Loader<'_, A>,
        name: &str,
        shape: [usize; 2],
        own: Range<usize>,
        biased: bool,
    ) -> Result<Self, LoadError> {
        let (matrix, biased) = (loader.inputs(name, shape, own)?, biased && loader.rank.index == 0);
        let bias = biased.then(|| loader.vector(&format!("{name}.bias"), &shape[..1]));
        Ok(Self { matrix, bias: bias.transpose()? })
    }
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
        let (queries, cached) = (config.query_width(), config.kv_width());
        let (heads, channels) = (loader.rank.share(queries), loader.rank.channels(inner));
        let mut attention = |name, outputs, own| {
            let name = format!("{at}.self_attn.{name}");
            Linear::spreading(loader, &name, [outputs, hidden], own, attention_bias)
        };
        // Every rank caches every head, so that their caches are alike.
        let (key, value) =
            (attention("k_proj", cached, 0..cached)?, attention("v_proj", cached, 0..cached)?);
        let query = attention("q_proj", queries, heads.clone())?;
        let mut mlp = |name| {
            let name = format!("{at}.mlp.{name}");
            Linear::spreading(loader, &name, [inner, hidden], channels.clone(), mlp_bias)
        };
        let (gate, up) = (mlp("gate_proj")?, mlp("up_proj")?);
        let mut gathering = |name, inputs, own, biased| {
            Linear::gathering(loader, &format!("{at}.{name}"), [hidden, inputs], own, biased)
        };
        Ok(Self {
            query,
            key,
            value,
            output: gathering("self_attn.o_proj", queries, heads, attention_bias)?,
            gate,
            up,
            down: gathering("mlp.down_proj", inner, channels, mlp_bias)?,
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
    /// The cached heads that this rank's queries read.
    kv_heads: Range<usize>,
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
        let rank = loader.rank;
        let (queries, inner) =
            (config.query_width() / rank.count, rank.channels(keys.intermediate_size).len());
        let mut rows = |width| loader.device.rows(tokens, width);
        Ok(Self {
            layers,
            frequencies,
            rope: Rope {
                head_width: *head_width,
                first_channel: 0,
                pairing: Pairing::Halves,
                inverse: false,
            },
            kv_heads: rank.share(config.kv_heads),
            eps: outline.rms_norm_eps,
            normed: rows(outline.hidden_size)?,
            update: rows(outline.hidden_size)?,
            angles: rows(*head_width)?,
            query: rows(queries)?,
            key: rows(config.kv_width())?,
            value: rows(config.kv_width())?,
            attended: rows(queries)?,
            gate: rows(inner)?,
            up: rows(inner)?,
        })
    }
}

impl<B: Backend> Llama<B> {
    pub fn forward(&mut self, pass: &mut Pass<'_, B>, residual: &mut B::Rows) {
        let Self { normed, update, angles, query, key, value, attended, gate, up, .. } = self;
        pass.rope_angles(&self.frequencies, 1, angles);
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
            let [keys, values] =
                [layer.keys, layer.values].map(|all| all.narrowed(self.kv_heads.clone()));
            pass.attend_gqa(query, keys, values, attended);
            pass.trace("attention", attended);
            project(pass, attended, [(&layer.output, update)]);
            pass.all_reduce(update);
            pass.trace("attention output", update);
            pass.add(residual, update);

            pass.rms_norm(residual, &layer.mlp_norm, self.eps, normed);
            pass.trace("mlp input", normed);
            project(pass, normed, [(&layer.gate, gate), (&layer.up, up)]);
            pass.swiglu(gate, up, f32::INFINITY);
            project(pass, gate, [(&layer.down, update)]);
            pass.all_reduce(update);
            pass.trace("mlp", update);
            pass.add(residual, update);
            pass.trace("residual", residual);
        }
    }
}
