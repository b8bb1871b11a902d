//! The Llama family: grouped-query attention and a gated MLP in every layer.

use baton_kernels::{Backend, Paged, Pairing, Rope, RowFormat};
use serde::Deserialize;

use super::{Capacity, Model, rope::Rotary, size};
use crate::{
    Layout, LoadError, Options,
    cache::{CacheSpec, PoolSpec},
    checkpoint::JsonFile,
    loader::Loader,
};

const KEYS: usize = 0;
const VALUES: usize = 1;

#[derive(Deserialize)]
pub struct Keys {
    #[serde(deserialize_with = "size")]
    pub vocab_size: usize,
    #[serde(deserialize_with = "size")]
    pub max_position_embeddings: usize,
    #[serde(deserialize_with = "size")]
    hidden_size: usize,
    #[serde(deserialize_with = "size")]
    intermediate_size: usize,
    #[serde(deserialize_with = "size")]
    num_hidden_layers: usize,
    #[serde(deserialize_with = "size")]
    num_attention_heads: usize,
    num_key_value_heads: Option<u16>,
    head_dim: Option<u16>,
    rms_norm_eps: f32,
    hidden_act: Option<String>,
    sliding_window: Option<usize>,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
}

pub struct Config {
    pub keys: Keys,
    kv_heads: usize,
    head_width: usize,
    rotary: Rotary,
}

impl Config {
    pub fn parse(file: &JsonFile) -> Result<Self, LoadError> {
        let keys: Keys = file.parse()?;
        let heads = keys.num_attention_heads;
        let kv_heads = keys.num_key_value_heads.map_or(heads, usize::from);
        let head_width = keys.head_dim.map_or(keys.hidden_size / heads, usize::from);
        file.require(
            heads.is_multiple_of(kv_heads),
            "num_key_value_heads must divide num_attention_heads",
        )?;
        file.require(head_width > 0 && head_width.is_multiple_of(2), "head_dim must be even")?;
        if let Some(activation) = keys.hidden_act.as_ref().filter(|name| *name != "silu") {
            return Err(file.unsupported(format!("hidden_act is {activation:?}, not silu")));
        }
        if keys.sliding_window.is_some_and(|window| window < keys.max_position_embeddings) {
            return Err(file.unsupported("it has a sliding_window"));
        }
        Ok(Self { keys, kv_heads, head_width, rotary: Rotary::parse(file)? })
    }

    pub fn cache(&self, options: &Options) -> CacheSpec {
        let pool = |name| PoolSpec {
            name,
            layers: self.keys.num_hidden_layers,
            tokens_per_entry: 1,
            heads: self.kv_heads,
            row: RowFormat { dtype: options.cache_dtype, width: self.head_width, bf16_tail: 0 },
        };
        CacheSpec { page_tokens: 16, pools: vec![pool("k"), pool("v")], state: Vec::new() }
    }

    fn query_width(&self) -> usize {
        self.keys.num_attention_heads * self.head_width
    }

    fn kv_width(&self) -> usize {
        self.kv_heads * self.head_width
    }
}

struct Linear<B: Backend> {
    matrix: B::Matrix,
    bias: Option<B::Vector>,
}

/// Applies several linear maps to one input.
fn project<B: Backend, const N: usize>(
    backend: &mut B,
    input: &B::Rows,
    mut maps: [(&Linear<B>, &mut B::Rows); N],
) {
    backend.matmul(input, &mut maps.each_mut().map(|(linear, out)| (&linear.matrix, &mut **out)));
    for (linear, out) in maps {
        if let Some(bias) = &linear.bias {
            backend.add_bias(out, bias);
        }
    }
}

struct Layer<B: Backend> {
    attention_norm: B::Vector,
    query: Linear<B>,
    key: Linear<B>,
    value: Linear<B>,
    output: Linear<B>,
    mlp_norm: B::Vector,
    gate: Linear<B>,
    up: Linear<B>,
    down: Linear<B>,
    keys: Paged,
    values: Paged,
}

impl<B: Backend> Layer<B> {
    fn load(
        config: &Config,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        layer: usize,
    ) -> Result<Self, LoadError> {
        let Keys {
            hidden_size: hidden, intermediate_size: inner, attention_bias, mlp_bias, ..
        } = config.keys;
        let at = format!("model.layers.{layer}");
        let mut linear = |name: &str, outputs, inputs, biased: bool| {
            let matrix = loader.matrix(&format!("{at}.{name}"), outputs, inputs)?;
            let bias = biased.then(|| loader.vector(&format!("{at}.{name}.bias"), outputs));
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
            attention_norm: loader.vector(&format!("{at}.input_layernorm.weight"), hidden)?,
            mlp_norm: loader.vector(&format!("{at}.post_attention_layernorm.weight"), hidden)?,
            keys: layout.paged(KEYS, layer),
            values: layout.paged(VALUES, layer),
        })
    }
}

struct Buffers<B: Backend> {
    residual: B::Rows,
    normed: B::Rows,
    update: B::Rows,
    angles: B::Rows,
    query: B::Rows,
    key: B::Rows,
    value: B::Rows,
    attended: B::Rows,
    gate: B::Rows,
    up: B::Rows,
    logits: B::Rows,
}

pub struct Llama<B: Backend> {
    embedding: B::Matrix,
    layers: Vec<Layer<B>>,
    norm: B::Vector,
    /// Absent when the embedding serves as the head.
    head: Option<B::Matrix>,
    frequencies: B::Vector,
    rope: Rope,
    eps: f32,
    buffers: Buffers<B>,
}

impl<B: Backend> Llama<B> {
    pub fn load(
        config: &Config,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        capacity: Capacity,
    ) -> Result<Self, LoadError> {
        let Keys { vocab_size, hidden_size: hidden, intermediate_size: inner, .. } = config.keys;
        let embedding = loader.matrix("model.embed_tokens", vocab_size, hidden)?;
        let layers = (0..config.keys.num_hidden_layers)
            .map(|layer| Layer::load(config, loader, layout, layer))
            .collect::<Result<_, _>>()?;
        let norm = loader.vector("model.norm.weight", hidden)?;
        let untied = !config.keys.tie_word_embeddings;
        let head = untied.then(|| loader.matrix("lm_head", vocab_size, hidden)).transpose()?;

        let backend = &mut *loader.backend;
        let mut rows = |width| backend.rows(capacity.tokens, width);
        let buffers = Buffers {
            residual: rows(hidden)?,
            normed: rows(hidden)?,
            update: rows(hidden)?,
            angles: rows(config.head_width)?,
            query: rows(config.query_width())?,
            key: rows(config.kv_width())?,
            value: rows(config.kv_width())?,
            attended: rows(config.query_width())?,
            gate: rows(inner)?,
            up: rows(inner)?,
            logits: backend.rows(capacity.sequences, vocab_size)?,
        };
        Ok(Self {
            embedding,
            layers,
            norm,
            head,
            frequencies: backend.vector(&config.rotary.frequencies(config.head_width))?,
            rope: Rope {
                head_width: config.head_width,
                first_channel: 0,
                pairing: Pairing::Halves,
            },
            eps: config.keys.rms_norm_eps,
            buffers,
        })
    }
}

impl<B: Backend> Model<B> for Llama<B> {
    fn forward(&mut self, backend: &mut B, wants_logits: bool) -> &B::Rows {
        let Buffers {
            residual,
            normed,
            update,
            angles,
            query,
            key,
            value,
            attended,
            gate,
            up,
            logits,
        } = &mut self.buffers;
        backend.embed(&self.embedding, residual);
        backend.angles(&self.frequencies, angles);

        for (number, layer) in (1..).zip(&self.layers) {
            backend.rms_norm(residual, &layer.attention_norm, self.eps, normed);
            project(
                backend,
                normed,
                [(&layer.query, query), (&layer.key, key), (&layer.value, value)],
            );
            backend.rope(query, angles, self.rope);
            backend.rope(key, angles, self.rope);
            backend.store(key, layer.keys);
            backend.store(value, layer.values);
            if number == self.layers.len() && !wants_logits {
                return logits;
            }
            backend.attend(query, layer.keys, layer.values, attended);
            project(backend, attended, [(&layer.output, update)]);
            backend.add(residual, update);

            backend.rms_norm(residual, &layer.mlp_norm, self.eps, normed);
            project(backend, normed, [(&layer.gate, gate), (&layer.up, up)]);
            backend.swiglu(gate, up);
            project(backend, gate, [(&layer.down, update)]);
            backend.add(residual, update);
        }

        backend.select_outputs(residual, update);
        backend.rms_norm(update, &self.norm, self.eps, normed);
        backend.matmul(normed, &mut [(self.head.as_ref().unwrap_or(&self.embedding), logits)]);
        logits
    }
}
