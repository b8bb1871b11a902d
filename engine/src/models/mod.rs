//! The model families, each written once against [`Backend`].

mod llama;
mod rope;

use baton_kernels::Backend;
use serde::Deserialize;

use crate::{Layout, LoadError, Options, cache::CacheSpec, checkpoint::JsonFile, loader::Loader};

pub trait Model<B: Backend>: Send {
    /// Runs the batch that the backend has begun, and returns the logits that it asks for. If it
    /// `wants_logits` for no token, work that leaves nothing in the cache may be left out.
    fn forward(&mut self, backend: &mut B, wants_logits: bool) -> &B::Rows;
}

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

pub enum Architecture {
    Llama(llama::Config),
}

impl Architecture {
    pub fn parse(config: &JsonFile) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Kind {
            model_type: String,
        }

        match config.parse::<Kind>()?.model_type.as_str() {
            "llama" | "mistral" => llama::Config::parse(config).map(Self::Llama),
            other => {
                Err(config.unsupported(format!("model_type is {other:?}, not llama or mistral")))
            }
        }
    }

    pub fn vocabulary(&self) -> usize {
        match self {
            Self::Llama(config) => config.keys.vocab_size,
        }
    }

    pub fn max_positions(&self) -> usize {
        match self {
            Self::Llama(config) => config.keys.max_position_embeddings,
        }
    }

    pub fn cache(&self, options: &Options) -> CacheSpec {
        match self {
            Self::Llama(config) => config.cache(options),
        }
    }

    pub fn load<B: Backend>(
        &self,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        capacity: Capacity,
    ) -> Result<Box<dyn Model<B>>, LoadError> {
        Ok(match self {
            Self::Llama(config) => Box::new(llama::Llama::load(config, loader, layout, capacity)?),
        })
    }
}
