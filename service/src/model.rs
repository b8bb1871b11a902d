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
const OPTIONAL: [&str; 7] = [
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "additional_chat_templates/tool_use.jinja",
    "encoding/encoding_dsv4.py",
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

    /// The small files that are used if the model has them.
    fn optional(self) -> impl Iterator<Item = &'static str> {
        OPTIONAL.into_iter().chain([if self == Self::Config { TOKENIZER } else { WEIGHT_INDEX }])
    }
}

/// A folder, or a Hugging Face id and the branch, the tag or the commit of it.
#[derive(Clone, Copy)]
pub struct ModelSource<'a> {
    pub id_or_folder: &'a str,
    pub revision: Option<&'a str>,
}

pub struct ModelFolder {
    path: PathBuf,
    /// The text of `tokenizer.json` as it was hashed, so that a later change to the file has no
    /// effect.
    tokenizer: Option<String>,
    digest: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("model {0:?} is neither a folder nor a Hugging Face id of the form OWNER/NAME")]
    NotFound(String),
    #[error("--revision {0:?} must be a branch, a tag or a commit, of a model on the hub")]
    Revision(String),
    #[error("model {model:?} is not a folder, and its {file} cannot be downloaded: {reason}")]
    Download { model: String, file: String, reason: String },
    #[error("cannot read {path}: {source}")]
    Unreadable { path: PathBuf, source: io::Error },
}

impl ModelSource<'_> {
    /// The hub is asked only if its cache on this machine lacks some of the files.
    pub fn find(self, files: Files) -> Result<ModelFolder, ModelError> {
        let Some(repository) = self.repository()? else {
            return ModelFolder::open(self.id_or_folder.into());
        };
        let download = || {
            let snapshot = self.download_small_files(&repository, files)?;
            if files == Files::All {
                shards(&snapshot.folder)
                    .iter()
                    .try_for_each(|file| self.fetch_required(&snapshot, file))?;
            }
            Ok(snapshot.folder)
        };
        let found = cached(&repository, files).map_or_else(download, Ok);
        ModelFolder::open(found.or_else(|error| stand_in(&repository, files, error))?)
    }

    /// As [`Self::find`], but of weights that are not here only the headers are downloaded. They
    /// go into `scratch`, as files with holes where their weights would be.
    pub fn find_headers(
        self,
        format: LoadFormat,
        scratch: &Path,
    ) -> Result<ModelFolder, ModelError> {
        let files = format.files(Files::All);
        let lacks_weights =
            |repository: &Repository| files == Files::All && cached(repository, files).is_none();
        let Some(repository) = self.repository()?.filter(lacks_weights) else {
            return self.find(files);
        };
        let download = || {
            let snapshot = self.download_small_files(&repository, files)?;
            for file in [CONFIG, TOKENIZER, WEIGHT_INDEX]
                .into_iter()
                .filter(|file| snapshot.folder.join(file).exists())
            {
                fs::copy(snapshot.folder.join(file), scratch.join(file))
                    .map_err(self.failed(file))?;
            }
            for file in shards(&snapshot.folder) {
                snapshot.fetch_header(&file, &scratch.join(&file)).map_err(self.failed(&file))?;
            }
            Ok(scratch.into())
        };
        ModelFolder::open(download().or_else(|error| stand_in(&repository, files, error))?)
    }

    /// `None` for a folder.
    fn repository(self) -> Result<Option<Repository>, ModelError> {
        let is_folder = Path::new(self.id_or_folder).is_dir();
        let named =
            |revision| Repository::named(self.id_or_folder, revision).filter(|_| !is_folder);
        match (named(self.revision), self.revision) {
            (Some(repository), _) => Ok(Some(repository)),
            (None, None) if is_folder => Ok(None),
            (None, Some(revision)) if is_folder || named(None).is_some() => {
                Err(ModelError::Revision(revision.into()))
            }
            (None, _) => Err(ModelError::NotFound(self.id_or_folder.into())),
        }
    }

    fn download_small_files<'r>(
        self,
        repository: &'r Repository,
        files: Files,
    ) -> Result<Snapshot<'r>, ModelError> {
        // Weights that are here stay in use, although the branch may have moved on.
        let current =
            repository.cached().filter(|snapshot| has_required(&snapshot.folder, Files::All));
        let snapshot =
            current.map_or_else(|| repository.latest(CONFIG), Ok).map_err(self.failed(CONFIG))?;
        for file in files.optional() {
            snapshot.fetch(file).map_err(self.failed(file))?;
        }
        files.required().iter().try_for_each(|file| self.fetch_required(&snapshot, file))?;
        Ok(snapshot)
    }

    fn fetch_required(self, snapshot: &Snapshot<'_>, file: &str) -> Result<(), ModelError> {
        let found = snapshot.fetch(file).map_err(self.failed(file))?;
        if found { Ok(()) } else { Err(self.failed(file)("the hub does not have it")) }
    }

    fn failed<E: ToString>(self, file: &str) -> impl Fn(E) -> ModelError {
        move |reason| ModelError::Download {
            model: self.id_or_folder.into(),
            file: file.into(),
            reason: reason.to_string(),
        }
    }
}

impl ModelFolder {
    fn open(path: PathBuf) -> Result<Self, ModelError> {
        let mut folder = Self { path, tokenizer: None, digest: String::new() };
        let config = folder.read(CONFIG)?;
        folder.tokenizer = folder.read_if_present(TOKENIZER)?;
        let mut hasher = blake3::Hasher::new();
        hasher.update(config.as_bytes()).update(folder.tokenizer().unwrap_or_default().as_bytes());
        folder.digest = hasher.finalize().to_hex()[..32].into();
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn read(&self, name: &str) -> Result<String, ModelError> {
        let path = self.path.join(name);
        let text =
            fs::read_to_string(&path).map_err(|source| ModelError::Unreadable { path, source })?;
        Ok(text.strip_prefix('\u{FEFF}').map(String::from).unwrap_or(text))
    }

    pub fn read_if_present(&self, name: &str) -> Result<Option<String>, ModelError> {
        self.path.join(name).exists().then(|| self.read(name)).transpose()
    }

    /// Only a model with dummy weights may be served without a tokenizer.
    pub(crate) fn check_can_serve(&self, files: Files) -> Result<(), ModelError> {
        let needs_none = files == Files::Config || self.tokenizer.is_some();
        if needs_none { Ok(()) } else { self.read(TOKENIZER).map(drop) }
    }

    pub fn tokenizer(&self) -> Option<&str> {
        self.tokenizer.as_deref()
    }

    /// A hash of the config and the tokenizer, by which a router and a worker check that they mean
    /// the same by each token id.
    pub fn digest(&self) -> &str {
        &self.digest
    }
}

/// The revision's folder, if nothing of it is left to ask the hub for.
fn cached(repository: &Repository, files: Files) -> Option<PathBuf> {
    let is_whole = |snapshot: &Snapshot| {
        has_required(&snapshot.folder, files)
            && files.optional().all(|file| snapshot.is_settled(file))
    };
    repository.cached().filter(is_whole).map(|snapshot| snapshot.folder)
}

/// A cached folder that will do in place of a download that has failed.
fn stand_in(
    repository: &Repository,
    files: Files,
    error: ModelError,
) -> Result<PathBuf, ModelError> {
    // A router must choose the commit that the workers of its host choose.
    let with =
        |files| repository.stand_ins().find(|snapshot| has_required(&snapshot.folder, files));
    let Some(Snapshot { folder, .. }) = with(Files::All).or_else(|| with(files)) else {
        return Err(error);
    };
    tracing::warn!("{error}; the files in {} are used as they are", folder.display());
    Ok(folder)
}

fn has_required(folder: &Path, files: Files) -> bool {
    let is_present = |name: &str| folder.join(name).exists();
    files.required().iter().all(|name| is_present(name))
        && (files != Files::All || shards(folder).iter().all(|name| is_present(name)))
}

/// The names of the weight files. A faulty index gives none, and the engine says what is wrong with
/// it.
fn shards(folder: &Path) -> BTreeSet<String> {
    let Ok(index) = fs::read(folder.join(WEIGHT_INDEX)) else { return [WEIGHTS.into()].into() };
    let index: serde_json::Value = serde_json::from_slice(&index).unwrap_or_default();
    let names = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
    let plain =
        |name: &&str| Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
    names.filter_map(|name| name.as_str()).filter(plain).map(String::from).collect()
}
