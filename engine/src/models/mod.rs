//! The model families, each written once against [`Backend`].

mod glm;
mod llama;
mod mlp;
mod mtp;
mod pass;
mod rope;
mod v4;

use baton_kernels::{Allocator, Backend, Shapes};
pub use pass::Pass;
use serde::Deserialize;

use crate::{Layout, LoadError, Options, cache::CacheSpec, checkpoint::JsonFile, loader::Loader};

/// The most that one step holds.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub tokens: usize,
    pub sequences: usize,
}

/// A size from a config: at least 1, and small enough that products of a few cannot overflow.
fn size<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    const LARGEST: usize = 1 << 24;
    match usize::deserialize(deserializer)? {
        size @ 1..=LARGEST => Ok(size),
        size => Err(serde::de::Error::custom(format!("{size} is not between 1 and {LARGEST}"))),
    }
}

/// What the config of every family says.
#[derive(Clone, Deserialize)]
pub struct Outline {
    pub model_type: String,
    #[serde(deserialize_with = "size")]
    pub vocab_size: usize,
    #[serde(deserialize_with = "size")]
    pub max_position_embeddings: usize,
    #[serde(deserialize_with = "size")]
    pub hidden_size: usize,
    #[serde(deserialize_with = "size")]
    pub num_hidden_layers: usize,
    #[serde(deserialize_with = "size")]
    pub num_attention_heads: usize,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    /// Whether the MTP block is run, as one more layer.
    #[serde(skip)]
    has_mtp: bool,
}

impl Outline {
    fn layers_with_mtp(&self) -> usize {
        self.num_hidden_layers + usize::from(self.has_mtp)
    }
}

pub struct Architecture {
    pub outline: Outline,
    family: Family,
}

enum Family {
    Llama(llama::Config),
    V4(v4::Config),
    Glm(glm::Config),
}

/// A model's weights and buffers on a device.
pub struct Model<A: Allocator> {
    embedding: A::Matrix,
    trunk: Trunk<A>,
    norm: A::Vector,
    /// The last norm of the MTP block, if that is run.
    mtp_norm: Option<A::Vector>,
    /// Only the first rank finds logits.
    leads: bool,
    /// Absent when the embedding serves as the head.
    head: Option<A::Matrix>,
    eps: f32,
    hidden: A::Rows,
    outputs: A::Rows,
    logits: A::Rows,
}

enum Trunk<A: Allocator> {
    Llama(Box<llama::Llama<A>>),
    V4(Box<v4::V4<A>>),
    Glm(Box<glm::Glm<A>>),
}

impl Architecture {
    pub fn parse(file: &JsonFile, has_mtp: bool) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Kind {
            model_type: String,
            #[serde(default)]
            num_nextn_predict_layers: usize,
        }

        let Kind { model_type, num_nextn_predict_layers: blocks } = file.parse()?;
        let outline = || file.parse().map(|outline| Outline { has_mtp, ..outline });
        let family = match model_type.as_str() {
            "llama" | "mistral" => Family::Llama(llama::Config::parse(file)?),
            "deepseek_v4" => Family::V4(v4::Config::parse(file, outline()?)?),
            "glm_moe_dsa" => Family::Glm(glm::Config::parse(file, outline()?)?),
            other => {
                let known = "deepseek_v4, glm_moe_dsa, llama and mistral";
                return Err(
                    file.unsupported(format!("model_type is {other:?}; Baton runs {known}"))
                );
            }
        };
        file.only("hidden_act", "silu")?;
        if has_mtp && (blocks == 0 || matches!(family, Family::Llama(_))) {
            let advice = "it has no MTP block for --speculate mtp; ngram works with any model";
            return Err(file.unsupported(advice));
        }
        let outline = outline()?;
        file.require(outline.rms_norm_eps > 0.0, "rms_norm_eps must be positive")?;
        Ok(Self { outline, family })
    }

    /// Refuses a number of ranks that the model cannot be split over.
    pub fn check_ranks(&self, ranks: usize) -> Result<(), LoadError> {
        let works = |&ranks: &usize| match &self.family {
            Family::Llama(config) => config.can_split(ranks),
            Family::V4(config) => config.can_split(ranks),
            Family::Glm(config) => config.can_split(ranks),
        };
        if works(&ranks) {
            return Ok(());
        }
        Err(LoadError::Ranks {
            ranks,
            working: (1..=self.outline.num_attention_heads).filter(works).collect(),
        })
    }

    /// The sizes that a device compiles kernels for.
    pub fn shapes(&self, options: &Options) -> Shapes {
        let pools = self.cache(options).pools;
        let (keys, index_keys) = (pools[0].row, pools[1].row);
        match &self.family {
            Family::Llama(_) => Shapes { keys, value_width: keys.width, index_keys: None },
            Family::V4(_) => Shapes { keys, value_width: keys.width, index_keys: Some(index_keys) },
            Family::Glm(config) => {
                Shapes { keys, value_width: config.keys.kv_lora_rank, index_keys: Some(index_keys) }
            }
        }
    }

    pub fn cache(&self, options: &Options) -> CacheSpec {
        match &self.family {
            Family::Llama(config) => config.cache(options),
            Family::V4(config) => config.cache(options),
            Family::Glm(config) => config.cache(options),
        }
    }

    pub fn load<A: Allocator>(
        &self,
        loader: &mut Loader<'_, A>,
        layout: &Layout,
        capacity: Capacity,
    ) -> Result<Model<A>, LoadError> {
        let Outline { vocab_size, hidden_size, rms_norm_eps, tie_word_embeddings, .. } =
            self.outline;
        let [embedding, norm, head] = match self.family {
            Family::V4(_) => ["embed", "norm", "head"],
            Family::Llama(_) | Family::Glm(_) => ["model.embed_tokens", "model.norm", "lm_head"],
        };
        let mtp_norm = match self.family {
            Family::V4(_) => "mtp.0.norm".into(),
            _ => format!("model.layers.{}.shared_head.norm", self.outline.num_hidden_layers),
        };
        let (tokens, leads) = (capacity.tokens, loader.rank.index == 0);
        Ok(Model {
            embedding: loader.matrix(embedding, vocab_size, hidden_size)?,
            trunk: match &self.family {
                Family::Llama(c) => {
                    Trunk::Llama(llama::Llama::load(c, loader, layout, tokens)?.into())
                }
                Family::V4(c) => Trunk::V4(v4::V4::load(c, loader, layout, tokens)?.into()),
                Family::Glm(c) => Trunk::Glm(glm::Glm::load(c, loader, layout, tokens)?.into()),
            },
            norm: loader.gain(norm, hidden_size)?,
            mtp_norm: self
                .outline
                .has_mtp
                .then(|| loader.gain(&mtp_norm, hidden_size))
                .transpose()?,
            leads,
            head: (leads && !tie_word_embeddings)
                .then(|| loader.matrix(head, vocab_size, hidden_size))
                .transpose()?,
            eps: rms_norm_eps,
            hidden: loader.device.rows(tokens, hidden_size)?,
            outputs: loader.device.rows(capacity.sequences, hidden_size)?,
            logits: loader.device.rows(if leads { capacity.sequences } else { 1 }, vocab_size)?,
        })
    }
}

impl<B: Backend> Model<B> {
    /// Runs the batch that the backend has begun, and returns the logits that it asks for.
    pub fn forward(&mut self, pass: &mut Pass<'_, B>) -> &B::Rows {
        pass.embed(&self.embedding, &mut self.hidden);
        pass.trace("embedding", &self.hidden);
        match &mut self.trunk {
            Trunk::Llama(trunk) => trunk.forward(pass, &mut self.hidden),
            Trunk::V4(trunk) => trunk.forward(pass, &mut self.hidden),
            Trunk::Glm(trunk) => trunk.forward(pass, &mut self.hidden),
        }
        pass.leave_layers();
        self.find_logits(pass, false);
        if self.mtp_norm.is_some() {
            self.guess(&mut Pass::new(&mut **pass, false, None));
        }
        &self.logits
    }

    /// Runs the MTP block. Logits may be asked for only of tokens that the trunk will see next.
    pub fn guess(&mut self, pass: &mut Pass<'_, B>) -> &B::Rows {
        pass.embed(&self.embedding, &mut self.hidden);
        match &mut self.trunk {
            Trunk::Llama(_) => {}
            Trunk::V4(trunk) => trunk.guess(pass, &mut self.hidden),
            Trunk::Glm(trunk) => trunk.guess(pass, &mut self.hidden),
        }
        self.find_logits(pass, true);
        &self.logits
    }

    fn find_logits(&mut self, pass: &mut Pass<'_, B>, of_mtp: bool) {
        if self.leads && pass.wants_logits() {
            let norm = self.mtp_norm.as_ref().filter(|_| of_mtp).unwrap_or(&self.norm);
            pass.select_outputs(&self.hidden, &mut self.outputs);
            pass.rms_norm(&self.outputs, norm, self.eps, &mut self.hidden);
            let head = self.head.as_ref().unwrap_or(&self.embedding);
            pass.matmul(&self.hidden, &mut [(head, &mut self.logits)]);
            pass.trace("logits", &self.logits);
        }
    }
}
