//! Finds a model's files, and downloads them from the Hugging Face hub if they are not here.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Component, Path, PathBuf},
};

use crate::{
    LoadFormat,
    hub::{Repository, Snapshot},
};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const OPTIONAL: [&str; 4] = [
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer_config.json",
    "hf_quant_config.json",
];
const WEIGHTS: &str = "model.safetensors";
const WEIGHT_INDEX: &str = "model.safetensors.index.json";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Files {
    All,
    WithoutWeights,
    /// As `WithoutWeights`, but the tokenizer may be missing too.
    Config,
}

impl LoadFormat {
    /// The files that a process needs, if with a real checkpoint it needs `usual`.
    pub fn files(self, usual: Files) -> Files {
        if self == Self::Dummy { Files::Config } else { usual }
    }
}

impl Files {
    fn required(self) -> &'static [&'static str] {
        if self == Self::Config { &[CONFIG] } else { &[CONFIG, TOKENIZER] }
    }
}

pub struct ModelFolder {
    path: PathBuf,
    files: Files,
}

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
        if let Some(folder) = Self::on_this_machine(model, files) {
            return Ok(folder);
        }
        let repository = Repository::named(model).ok_or(ModelError::NotFound(model.into()))?;
        let (snapshot, folder) = Self::download_small_files(model, &repository, files)?;
        if files == Files::All {
            folder.shards().iter().try_for_each(|file| fetch_required(model, &snapshot, file))?;
        }
        Ok(folder)
    }

    /// As [`Self::find`], but of weights that are not here only the headers are downloaded. They
    /// go into `scratch`, as files with holes where their weights would be.
    pub fn find_headers(
        model: &str,
        format: LoadFormat,
        scratch: &Path,
    ) -> Result<Self, ModelError> {
        if format == LoadFormat::Dummy {
            return Self::find(model, Files::Config);
        }
        if let Some(whole) = Self::on_this_machine(model, Files::All) {
            return Ok(whole);
        }
        let repository = Repository::named(model).ok_or(ModelError::NotFound(model.into()))?;
        let (snapshot, folder) = Self::download_small_files(model, &repository, Files::All)?;
        for file in
            [CONFIG, WEIGHT_INDEX].into_iter().filter(|file| folder.path.join(file).exists())
        {
            fs::copy(folder.path.join(file), scratch.join(file)).map_err(failed(model, file))?;
        }
        for file in folder.shards() {
            snapshot.fetch_header(&file, &scratch.join(&file)).map_err(failed(model, &file))?;
        }
        Ok(Self { path: scratch.into(), files: Files::All })
    }

    fn on_this_machine(model: &str, files: Files) -> Option<Self> {
        if Path::new(model).is_dir() {
            return Some(Self { path: model.into(), files });
        }
        Repository::named(model)?.cached().map(|path| Self { path, files }).filter(Self::is_whole)
    }

    fn download_small_files<'a>(
        model: &str,
        repository: &'a Repository,
        files: Files,
    ) -> Result<(Snapshot<'a>, Self), ModelError> {
        let snapshot = repository.latest(CONFIG).map_err(failed(model, CONFIG))?;
        // The optional files are fetched first, so a folder that has the required ones is complete.
        let last = if files == Files::Config { TOKENIZER } else { WEIGHT_INDEX };
        for file in OPTIONAL.into_iter().chain([last]) {
            snapshot.fetch(file).map_err(failed(model, file))?;
        }
        files.required().iter().try_for_each(|file| fetch_required(model, &snapshot, file))?;
        let folder = Self { path: snapshot.folder.clone(), files };
        Ok((snapshot, folder))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read(&self, name: &str) -> Result<String, ModelError> {
        let path = self.path.join(name);
        let text =
            fs::read_to_string(&path).map_err(|source| ModelError::Unreadable { path, source })?;
        Ok(text.strip_prefix('\u{FEFF}').map(String::from).unwrap_or(text))
    }

    pub fn read_if_present(&self, name: &str) -> Result<Option<String>, ModelError> {
        self.path.join(name).exists().then(|| self.read(name)).transpose()
    }

    /// The text of `tokenizer.json`. Only a model with dummy weights may have none.
    pub fn tokenizer(&self) -> Result<Option<String>, ModelError> {
        match self.files {
            Files::Config => self.read_if_present(TOKENIZER),
            _ => self.read(TOKENIZER).map(Some),
        }
    }

    /// A hash of the config and the tokenizer, by which a router and a worker check that they mean
    /// the same by each token id.
    pub fn digest(&self) -> Result<String, ModelError> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.read(CONFIG)?.as_bytes());
        hasher.update(self.tokenizer()?.unwrap_or_default().as_bytes());
        Ok(hasher.finalize().to_hex()[..32].into())
    }

    fn is_whole(&self) -> bool {
        let present = |name: &str| self.path.join(name).exists();
        self.files.required().iter().all(|name| present(name))
            && (self.files != Files::All || self.shards().iter().all(|name| present(name)))
    }

    /// The names of the weight files. A faulty index gives none, and the engine says what is wrong
    /// with it.
    fn shards(&self) -> BTreeSet<String> {
        let Ok(index) = self.read(WEIGHT_INDEX) else { return [WEIGHTS.into()].into() };
        let index: serde_json::Value = serde_json::from_str(&index).unwrap_or_default();
        let names = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        let plain =
            |name: &&str| Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
        names.filter_map(|name| name.as_str()).filter(plain).map(String::from).collect()
    }
}

fn fetch_required(model: &str, snapshot: &Snapshot<'_>, file: &str) -> Result<(), ModelError> {
    let found = snapshot.fetch(file).map_err(failed(model, file))?;
    if found { Ok(()) } else { Err(failed(model, file)("the hub does not have it")) }
}

fn failed<E: ToString>(model: &str, file: &str) -> impl Fn(E) -> ModelError {
    |reason| ModelError::Download {
        model: model.into(),
        file: file.into(),
        reason: reason.to_string(),
    }
}
