//! The flags with which a command is told its model, and the formats of its cache.

use std::path::Path;

use baton_kernels::CacheDtype;
use baton_service::{Dtype, Files, LoadFormat, ModelError, ModelFolder, ModelSource};
use baton_worker::cache_dtype;

#[derive(clap::Args)]
#[group(skip)]
pub struct Checkpoint {
    /// A Hugging Face id or a folder
    pub model: String,
    /// Where the weights come from. With `dummy` they are random, and follow from config.json
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = LoadFormat::Auto)]
    load_format: LoadFormat,
    /// The branch, the tag or the commit of a model on the hub [default: main]
    #[arg(long)]
    revision: Option<String>,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct CacheFormats {
    /// The format of cached keys and values
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = Dtype::Bf16)]
    cache_dtype: Dtype,
    /// The format of cached index keys [default: bf16, or f32 if the cache is f32]
    #[arg(long, value_enum, value_name = "FORMAT")]
    index_dtype: Option<Dtype>,
}

impl Checkpoint {
    pub fn is_dummy(&self) -> bool {
        self.load_format == LoadFormat::Dummy
    }

    pub fn find(&self) -> Result<ModelFolder, ModelError> {
        self.source().find(self.load_format.files(Files::All))
    }

    pub fn find_headers(&self, scratch: &Path) -> Result<ModelFolder, ModelError> {
        self.source().find_headers(self.load_format, scratch)
    }

    fn source(&self) -> ModelSource<'_> {
        ModelSource { id_or_folder: &self.model, revision: self.revision.as_deref() }
    }
}

impl CacheFormats {
    pub fn cache(&self) -> CacheDtype {
        cache_dtype(self.cache_dtype)
    }

    pub fn index(&self) -> CacheDtype {
        cache_dtype(self.index_dtype.unwrap_or(self.cache_dtype.of_index_keys()))
    }
}
