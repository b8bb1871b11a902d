//! Rotary position embeddings (RoPE): their frequencies, from either spelling of a config's keys.

use std::f32::consts::TAU;

use baton_kernels::{Allocator, Backend, BackendError};
use serde::Deserialize;

use crate::{LoadError, checkpoint::JsonFile, models::Pass};

#[derive(Deserialize)]
struct Keys {
    rope_theta: Option<f32>,
    rope_scaling: Option<Parameters>,
    rope_parameters: Option<Parameters>,
}

#[derive(Default, Deserialize)]
struct Parameters {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    attention_factor: Option<f32>,
    mscale: Option<f32>,
    truncate: Option<bool>,
}

#[derive(Clone, Copy)]
enum Scaling {
    None,
    Linear { factor: f32 },
    Llama3 { factor: f32, original: f32, low: f32, high: f32 },
    Yarn { factor: f32, original: f32, fast: f32, slow: f32 },
}

#[derive(Clone, Copy)]
pub struct RopeConfig {
    theta: f32,
    scaling: Scaling,
}

/// The rotation of each token of a step, which all layers share.
pub struct RopeTable<A: Allocator> {
    /// `[rotary width / 2]`.
    frequencies: A::Vector,
    /// `[tokens, rotary width]`: the cosines, and then the sines.
    pub angles: A::Rows,
}

impl Parameters {
    /// Also gives theta, which may stand beside them.
    fn read(config: &JsonFile) -> Result<(Self, f32), LoadError> {
        let keys: Keys = config.parse()?;
        let given = keys.rope_scaling.or(keys.rope_parameters).unwrap_or_default();
        let theta = given.rope_theta.or(keys.rope_theta).unwrap_or(10_000.0);
        Ok((given, theta))
    }
}

impl RopeConfig {
    pub fn parse(config: &JsonFile) -> Result<Self, LoadError> {
        let (given, theta) = Parameters::read(config)?;
        let positive = |value: Option<f32>, key: &str| {
            let error = || config.invalid(format!("RoPE needs a positive {key}"));
            value.filter(|value| *value > 0.0).ok_or_else(error)
        };
        let original =
            || positive(given.original_max_position_embeddings, "original_max_position_embeddings");
        let scaling = match given.rope_type.or(given.r#type).as_deref() {
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear { factor: positive(given.factor, "factor")? },
            Some("llama3") => Scaling::Llama3 {
                factor: positive(given.factor, "factor")?,
                original: original()?,
                low: positive(given.low_freq_factor, "low_freq_factor")?,
                high: positive(given.high_freq_factor, "high_freq_factor")?,
            },
            Some("yarn") => Scaling::Yarn {
                factor: positive(given.factor, "factor")?,
                original: original()?,
                fast: positive(given.beta_fast.or(Some(32.0)), "beta_fast")?,
                slow: positive(given.beta_slow.or(Some(1.0)), "beta_slow")?,
            },
            Some(other) => return Err(config.unsupported(format!("RoPE scaling is {other:?}"))),
        };
        Ok(Self { theta: positive(Some(theta), "rope_theta")?, scaling })
    }

    /// For families whose YaRN also scales the attention logits (`mscale`), which is not done here.
    pub fn parse_without_yarn(config: &JsonFile) -> Result<Self, LoadError> {
        match Self::parse(config)? {
            Self { scaling: Scaling::Yarn { .. }, .. } => {
                Err(config.unsupported("RoPE scaling is yarn"))
            }
            rope => Ok(rope),
        }
    }

    /// Also gives the factor by which YaRN wants the rotary channels of queries and keys scaled.
    pub fn parse_with_gain(config: &JsonFile) -> Result<(Self, f32), LoadError> {
        let rope = Self::parse(config)?;
        let Scaling::Yarn { factor, .. } = rope.scaling else { return Ok((rope, 1.0)) };
        let (given, _) = Parameters::read(config)?;
        if given.mscale.is_some() || given.truncate == Some(false) {
            return Err(config.unsupported("its YaRN has mscale, or is not truncated"));
        }
        Ok((rope, given.attention_factor.unwrap_or(1.0 + 0.1 * libm::logf(factor.max(1.0)))))
    }

    pub fn unscaled(self) -> Self {
        Self { scaling: Scaling::None, ..self }
    }

    pub fn with_theta(self, theta: f32) -> Self {
        Self { theta, ..self }
    }

    /// A table for heads with `width` rotary channels.
    pub fn table<A: Allocator>(
        self,
        device: &mut A,
        tokens: usize,
        width: usize,
    ) -> Result<RopeTable<A>, BackendError> {
        let frequencies = device.vector(&self.frequencies(width))?;
        Ok(RopeTable { frequencies, angles: device.rows(tokens, width)? })
    }

    /// One frequency for each pair of `width` channels.
    fn frequencies(self, width: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            let base = 1.0 / libm::powf(self.theta, (2 * pair) as f32 / width as f32);
            match self.scaling {
                Scaling::None => base,
                Scaling::Linear { factor } => base / factor,
                Scaling::Llama3 { factor, original, low, high } => {
                    let kept = ((original * base / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * base / factor + kept * base
                }
                Scaling::Yarn { factor, original, fast, slow } => {
                    let pair_with = |turns: f32| {
                        width as f32 * libm::logf(original / (TAU * turns))
                            / (2.0 * libm::logf(self.theta))
                    };
                    let low = pair_with(fast).floor().max(0.0);
                    let high = pair_with(slow).ceil().min(width as f32 - 1.0);
                    let kept =
                        1.0 - ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
                    let slowed =
                        1.0 / (factor * libm::powf(self.theta, (2 * pair) as f32 / width as f32));
                    slowed * (1.0 - kept) + base * kept
                }
            }
        };
        (0..width / 2).map(frequency).collect()
    }
}

impl<B: Backend> RopeTable<B> {
    /// Computes the angles of this step's positions. It must come before the first layer.
    pub fn fill(&mut self, pass: &mut Pass<'_, B>) {
        pass.rope_angles(&self.frequencies, 1, &mut self.angles);
    }

    /// Computes into `out` the angles of each position rounded down to a multiple of `ratio`.
    pub fn fill_grouped(&self, pass: &mut Pass<'_, B>, ratio: usize, out: &mut B::Rows) {
        pass.rope_angles(&self.frequencies, ratio, out);
    }
}
