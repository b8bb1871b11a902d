//! The tokens that a trace runs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use baton_service::ModelFolder;
use serde::Deserialize;

use crate::{Failure, remote::Remote};

#[derive(clap::Args)]
pub struct Input {
    /// The text to run, as it is
    #[arg(long, group = "source", default_value = "The quick brown fox jumps over the lazy dog.")]
    prompt: String,
    /// A file with the text to run instead
    #[arg(long, group = "source", value_name = "FILE")]
    file: Option<PathBuf>,
    /// Token ids to run instead
    #[arg(long, group = "source", value_name = "ID,...", value_delimiter = ',')]
    tokens: Vec<u32>,
    /// A file with token ids, as a JSON list or separated by commas or spaces
    #[arg(long, group = "source", value_name = "FILE")]
    tokens_file: Option<PathBuf>,
    /// A file with the JSON body of a chat, responses or messages request. The server at --url
    /// makes its prompt
    #[arg(long, group = "source", value_name = "FILE")]
    request: Option<PathBuf>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Deserialize)]
struct Tokenized {
    tokens: Vec<u32>,
}

impl Input {
    pub fn tokens(&self, folder: &ModelFolder) -> Result<Vec<u32>, Failure> {
        if let Some(path) = &self.request {
            let Tokenized { tokens } =
                self.remote.post("/tokenize", read(path)?.as_bytes(), &[])?;
            return Ok(tokens);
        }
        if let Some(path) = &self.tokens_file {
            return ids(&read(path)?).map_err(|why| format!("{}: {why}", path.display()).into());
        }
        if !self.tokens.is_empty() {
            return Ok(self.tokens.clone());
        }
        let text = self.file.as_deref().map_or_else(|| Ok(self.prompt.clone()), read)?;
        let tokenizer =
            folder.tokenizer().ok_or("the model has no tokenizer.json; give --tokens")?;
        Ok(tokenizers::Tokenizer::from_bytes(tokenizer)?.encode_fast(text, true)?.get_ids().into())
    }
}

fn read(path: &Path) -> Result<String, String> {
    let text = fs::read_to_string(path);
    let text = text.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(text.trim_start_matches('\u{FEFF}').into())
}

fn ids(text: &str) -> Result<Vec<u32>, String> {
    let words = text.split(|c: char| c.is_whitespace() || "[,]".contains(c));
    let id = |word: &str| {
        word.parse().map_err(|_| format!("{:?} is not a token id", format!("{word:.40}")))
    };
    words.filter(|word| !word.is_empty()).map(id).collect()
}
