//! Which family runs each `model_type`.

use serde::Deserialize;

use super::{Family, deepseek_v4, deepseek_v41, glm, llama, qwen3};
use crate::{LoadError, checkpoint::JsonFile, drafter::Drafter};

type Parse = fn(&JsonFile, Drafter) -> Result<Box<dyn Family>, LoadError>;

const FAMILIES: &[(&str, Parse)] = &[
    ("deepseek_v4", parse_as::<deepseek_v4::Config>),
    ("deepseek_v41", parse_as::<deepseek_v41::Config>),
    ("glm_moe_dsa", parse_as::<glm::Config>),
    ("llama", parse_as::<llama::Config>),
    ("mistral", parse_as::<llama::Config>),
    ("qwen3", parse_as::<qwen3::Config>),
    ("qwen3_moe", parse_as::<qwen3::Config>),
];

fn parse_as<F: Family>(file: &JsonFile, drafter: Drafter) -> Result<Box<dyn Family>, LoadError> {
    Ok(Box::new(F::parse(file, drafter)?))
}

/// Reads a `config.json` as the family that its `model_type` names.
pub fn parse(file: &JsonFile, drafter: Drafter) -> Result<Box<dyn Family>, LoadError> {
    #[derive(Deserialize)]
    struct Keys {
        model_type: String,
    }

    let Keys { model_type } = file.parse()?;
    let Some((_, parse)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known = Vec::from_iter(FAMILIES.iter().map(|(name, _)| *name)).join(", ");
        return Err(file.unsupported(format!("model_type is {model_type:?}; Baton runs {known}")));
    };
    parse(file, drafter)
}
