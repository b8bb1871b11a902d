use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use baton_kernels::{BackendError, Parallelism};

/// Why a model cannot be served.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: std::io::Error },
    #[error("{} is not valid: {reason}", path.display())]
    Invalid { path: PathBuf, reason: String },
    #[error("{} is not supported: {reason}", path.display())]
    Unsupported { path: PathBuf, reason: String },
    #[error("the checkpoint in {} has no tensor {name}", folder.display())]
    MissingTensor { folder: PathBuf, name: String },
    #[error("tensor {name} in {} {problem}", path.display())]
    BadTensor { path: PathBuf, name: String, problem: String },
    #[error("a cache of {0} tokens is too large to address")]
    CacheTooLarge(usize),
    #[error(
        "{layout} with --sum-parts {parts} cannot run this model, as {reason}; these would work: {working}"
    )]
    Layout { layout: Parallelism, parts: usize, reason: &'static str, working: String },
    #[error(
        "a card has {free} bytes free, and its share of the model needs {needed} before any cache; give the worker more cards, or lower --chunk-tokens or --max-running"
    )]
    GpuTooSmall { free: usize, needed: usize },
    #[error("the cache needs {bytes} bytes, and {place} has {free} for it; lower --cache-tokens")]
    CacheDoesNotFit { bytes: usize, free: usize, place: &'static str },
    #[error(transparent)]
    Backend(#[from] BackendError),
}

impl LoadError {
    pub(crate) fn reading(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |source| Self::Read { path: path.into(), source }
    }
}

/// Why one request ended without its answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("{0}")]
    Invalid(String),
    #[error("{tokens} tokens do not fit in a context of {limit}")]
    TooLong { tokens: usize, limit: usize },
    #[error("the worker's queue is full")]
    Overloaded,
    #[error("no cache pages came free within {0:?}")]
    QueueTimeout(Duration),
    #[error("the model's tables could not be read from the disk within {0:?}")]
    SlowTables(Duration),
    #[error("the reply went unread for {0:?}")]
    Unread(Duration),
    #[error("the model produced a NaN or an infinity at position {0}")]
    NotFinite(usize),
    #[error("{0}")]
    Constraint(String),
    #[error("page {page} of the prompt has another CRC here than on {peer}")]
    Disputed { peer: Arc<str>, page: usize },
    #[error("the worker has thrown away all its pages")]
    Purged,
    #[error("the engine has stopped")]
    Stopped,
}
