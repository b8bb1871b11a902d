//! What the router knows of the model: everything but its weights.

use baton_service::ModelFolder;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    error::StartError,
    text::{Template, Vocabulary},
};

pub struct Model {
    pub name: String,
    pub vocabulary: Vocabulary,
    pub template: Option<Template>,
    pub end_tokens: Vec<u32>,
    pub defaults: SamplingDefaults,
    /// When the router started, in Unix seconds.
    pub created: i64,
}

/// From `generation_config.json`.
#[derive(Default, Deserialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<i64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
}

impl Model {
    pub fn load(folder: &ModelFolder, name: &str) -> Result<Self, StartError> {
        let json = |file| match folder.read_if_present(file)? {
            Some(text) => serde_json::from_str(&text).map_err(StartError::in_file(file)),
            None => Ok(Value::Object(Default::default())),
        };
        let (config, generation) = (json("config.json")?, json("generation_config.json")?);
        let tokenizer_config = json("tokenizer_config.json")?;
        let vocabulary = Vocabulary::parse(&folder.read("tokenizer.json")?)
            .map_err(StartError::in_file("tokenizer.json"))?;
        let template =
            Template::find(folder.read_if_present("chat_template.jinja")?, &tokenizer_config)
                .map_err(StartError::in_file("chat template"))?;

        let named = Template::special_token(&tokenizer_config["eos_token"]);
        let mut end_tokens: Vec<u32> =
            named.and_then(|text| vocabulary.id_of(text)).into_iter().collect();
        for ids in [&generation["eos_token_id"], &config["eos_token_id"]] {
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            end_tokens.extend(ids.iter().filter_map(|id| u32::deserialize(id).ok()));
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let defaults = SamplingDefaults::deserialize(&generation)
            .map_err(StartError::in_file("generation_config.json"))?;
        let created = jiff::Timestamp::now().as_second();
        Ok(Self { name: name.into(), vocabulary, template, end_tokens, defaults, created })
    }
}
