//! Rotary frequencies, from either spelling of a config's RoPE keys.

use std::f32::consts::TAU;

use serde::Deserialize;

use crate::{LoadError, checkpoint::JsonFile};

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
}

#[derive(Clone, Copy)]
enum Scaling {
    None,
    Linear { factor: f32 },
    Llama3 { factor: f32, original: f32, low: f32, high: f32 },
}

#[derive(Clone, Copy)]
pub struct Rotary {
    theta: f32,
    scaling: Scaling,
}

impl Rotary {
    pub fn parse(config: &JsonFile) -> Result<Self, LoadError> {
        let keys: Keys = config.parse()?;
        let given = keys.rope_scaling.or(keys.rope_parameters).unwrap_or_default();
        let positive = |value: Option<f32>, key: &str| {
            let error = || config.invalid(format!("RoPE needs a positive {key}"));
            value.filter(|value| *value > 0.0).ok_or_else(error)
        };
        let scaling = match given.rope_type.or(given.r#type).as_deref() {
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear { factor: positive(given.factor, "factor")? },
            Some("llama3") => Scaling::Llama3 {
                factor: positive(given.factor, "factor")?,
                original: positive(
                    given.original_max_position_embeddings,
                    "original_max_position_embeddings",
                )?,
                low: positive(given.low_freq_factor, "low_freq_factor")?,
                high: positive(given.high_freq_factor, "high_freq_factor")?,
            },
            Some(other) => return Err(config.unsupported(format!("RoPE scaling is {other:?}"))),
        };
        let theta = given.rope_theta.or(keys.rope_theta).or(Some(10_000.0));
        Ok(Self { theta: positive(theta, "rope_theta")?, scaling })
    }

    /// One frequency for each pair of `width` channels.
    pub fn frequencies(self, width: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            let base = 1.0 / libm::powf(self.theta, (2 * pair) as f32 / width as f32);
            match self.scaling {
                Scaling::None => base,
                Scaling::Linear { factor } => base / factor,
                Scaling::Llama3 { factor, original, low, high } => {
                    let kept = ((original * base / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * base / factor + kept * base
                }
            }
        };
        (0..width / 2).map(frequency).collect()
    }
}
