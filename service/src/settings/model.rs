//! Which model the cluster serves. The router and every worker must agree on it.

use std::num::NonZeroUsize;

use clap::Args;

use crate::{Files, LoadFormat, ModelError, ModelFolder, ModelSource};

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelSettings {
    /// A Hugging Face id or a folder
    #[arg(long = "model", value_name = "MODEL")]
    #[arg(default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub id_or_folder: String,

    /// The branch, the tag or the commit of a model on the hub [default: main]
    #[arg(long, value_name = "REVISION")]
    pub revision: Option<String>,

    /// Where the weights come from. `dummy` makes random ones from config.json alone, for
    /// measurements
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = LoadFormat::Auto)]
    pub load_format: LoadFormat,

    /// The most tokens in a prompt and its reply [default: the model's own limit]
    #[arg(long, value_name = "N")]
    pub max_context: Option<NonZeroUsize>,
}

impl ModelSettings {
    /// The model's folder, downloaded if need be. Of `files`, dummy weights need only some.
    pub fn find(&self, files: Files) -> Result<ModelFolder, ModelError> {
        let files = self.load_format.files(files);
        let folder = self.source().find(files)?;
        folder.check_can_serve(files).map(|()| folder)
    }

    pub fn source(&self) -> ModelSource<'_> {
        ModelSource { id_or_folder: &self.id_or_folder, revision: self.revision.as_deref() }
    }
}
