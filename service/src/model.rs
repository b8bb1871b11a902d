//! Finds a model's files, and downloads them from the Hugging Face hub if they are not here.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Component, Path, PathBuf},
};

use hf_hub::{
    Cache,
    api::sync::{ApiBuilder, ApiError, ApiRepo},
};

const REQUIRED: [&str; 2] = ["config.json", "tokenizer.json"];
const OPTIONAL: [&str; 3] =
    ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"];
const WEIGHTS: &str = "model.safetensors";
const WEIGHT_INDEX: &str = "model.safetensors.index.json";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Files {
    All,
    WithoutWeights,
}

pub struct ModelFolder(PathBuf);

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("model {0:?} is neither a folder nor a Hugging Face id of the form OWNER/NAME")]
    NotFound(String),
    #[error("model {model:?} is not a folder, and its {file} cannot be downloaded: {reason}")]
    Download { model: String, file: String, reason: String },
    #[error("cannot read {path}: {source}")]
    Unreadable { path: PathBuf, source: io::Error },
}

impl ModelFolder {
    /// The hub is asked only if its cache on this machine lacks some of the files.
    pub fn find(model: &str, files: Files) -> Result<Self, ModelError> {
        if Path::new(model).is_dir() {
            return Ok(Self(model.into()));
        }
        if !is_hub_id(model) {
            return Err(ModelError::NotFound(model.into()));
        }
        let cached = Cache::from_env().model(model.into()).get(REQUIRED[0]);
        match cached.as_deref().and_then(Self::around).filter(|folder| folder.has(files)) {
            Some(folder) => Ok(folder),
            None => Hub::open(model)?.download(files),
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn read(&self, name: &str) -> Result<String, ModelError> {
        let path = self.0.join(name);
        fs::read_to_string(&path).map_err(|source| ModelError::Unreadable { path, source })
    }

    pub fn read_if_present(&self, name: &str) -> Result<Option<String>, ModelError> {
        self.0.join(name).exists().then(|| self.read(name)).transpose()
    }

    /// Equal for a router and a worker that mean the same by each token id.
    pub fn digest(&self) -> Result<String, ModelError> {
        let mut hasher = blake3::Hasher::new();
        for name in REQUIRED {
            hasher.update(self.read(name)?.as_bytes());
        }
        Ok(hasher.finalize().to_hex()[..32].into())
    }

    fn around(file: &Path) -> Option<Self> {
        file.parent().map(|folder| Self(folder.into()))
    }

    fn has(&self, files: Files) -> bool {
        let present = |name: &str| self.0.join(name).exists();
        REQUIRED.into_iter().all(present)
            && (files == Files::WithoutWeights || self.shards().iter().all(|name| present(name)))
    }

    /// A faulty index gives no names here; the engine says what is wrong with it.
    fn shards(&self) -> BTreeSet<String> {
        let Ok(index) = self.read(WEIGHT_INDEX) else { return [WEIGHTS.into()].into() };
        let index: serde_json::Value = serde_json::from_str(&index).unwrap_or_default();
        let names = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        let plain =
            |name: &&str| Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
        names.filter_map(|name| name.as_str()).filter(plain).map(String::from).collect()
    }
}

struct Hub<'a> {
    model: &'a str,
    repository: ApiRepo,
}

impl<'a> Hub<'a> {
    fn open(model: &'a str) -> Result<Self, ModelError> {
        let token = std::env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token());
        let api = ApiBuilder::from_env().with_token(token).with_retries(3).build();
        let api = api.map_err(|error| failure(model, REQUIRED[0], &error))?;
        Ok(Self { model, repository: api.model(model.into()) })
    }

    fn download(&self, files: Files) -> Result<ModelFolder, ModelError> {
        let config = self.get(REQUIRED[0])?;
        let folder = ModelFolder::around(&config);
        let folder = folder.ok_or_else(|| ModelError::NotFound(self.model.into()))?;
        for name in OPTIONAL.into_iter().chain([WEIGHT_INDEX]) {
            self.get_if_present(name)?;
        }
        // The tokenizer follows the optional files, so that it marks them as done.
        self.get(REQUIRED[1])?;
        if files == Files::All {
            folder.shards().iter().try_for_each(|name| self.get(name).map(drop))?;
        }
        Ok(folder)
    }

    fn get(&self, name: &str) -> Result<PathBuf, ModelError> {
        self.repository.get(name).map_err(|error| failure(self.model, name, &error))
    }

    fn get_if_present(&self, name: &str) -> Result<(), ModelError> {
        match self.repository.get(name) {
            Err(error) if status_of(&error) != Some(404) => Err(failure(self.model, name, &error)),
            _ => Ok(()),
        }
    }
}

fn is_hub_id(model: &str) -> bool {
    let plain = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').is_some_and(|(owner, name)| plain(owner) && plain(name))
}

fn status_of(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::RequestError(request) => match **request {
            ureq::Error::Status(status, _) => Some(status),
            ureq::Error::Transport(_) => None,
        },
        _ => None,
    }
}

fn failure(model: &str, file: &str, error: &ApiError) -> ModelError {
    let reason = match status_of(error) {
        Some(401 | 403 | 404) => "the hub has no such file, or it needs HF_TOKEN".into(),
        _ => error.to_string(),
    };
    ModelError::Download { model: model.into(), file: file.into(), reason }
}
