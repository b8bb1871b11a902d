//! `baton inspect`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use baton_engine::{Blueprint, DrafterCost, Holding, Inspection, Options};
use baton_service::{Dtype, LoadFormat, ModelSource, Speculate};
use baton_worker::{cache_dtype, speculation};
use clap::value_parser;
use serde_json::json;

use crate::Failure;

/// The share of a GPU that is left for activations and the driver.
const HEADROOM: f64 = 0.1;
const GIB: f64 = (1u64 << 30) as f64;

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face id or a folder
    model: String,
    /// With `dummy`, the tensors follow from config.json, and those that are never loaded are left
    /// out
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = LoadFormat::Auto)]
    load_format: LoadFormat,
    /// The branch, the tag or the commit of a model on the hub [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// The format of cached keys and values
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = Dtype::Bf16)]
    cache_dtype: Dtype,
    /// The format of cached index keys [default: bf16, or f32 if the cache is f32]
    #[arg(long, value_enum, value_name = "FORMAT")]
    index_dtype: Option<Dtype>,
    /// The drafter that is counted in the totals
    #[arg(long, value_enum, value_name = "DRAFTER", default_value_t = Speculate::Off)]
    speculate: Speculate,
    /// The GPUs of one worker
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    cards: u16,
    /// The memory of each GPU, in GiB
    #[arg(long, value_name = "N", default_value_t = 96, value_parser = value_parser!(u16).range(1..))]
    card_gb: u16,
    /// The requests that run at once
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_running: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let scratch = tempfile::tempdir()?;
    let folder =
        ModelSource { id_or_folder: &arguments.model, revision: arguments.revision.as_deref() }
            .find_headers(arguments.load_format, scratch.path())?;
    let index_dtype = arguments.index_dtype.unwrap_or(arguments.cache_dtype.of_index_keys());
    let options = Options {
        dummy_weights: arguments.load_format == LoadFormat::Dummy,
        cache_dtype: cache_dtype(arguments.cache_dtype),
        index_dtype: cache_dtype(index_dtype),
        speculation: speculation(arguments.speculate),
        ..Options::for_one_sequence(1, baton_engine::Target::Cpu { ranks: 1, threads: 1 })
    };
    let model = Blueprint::read(folder.path(), options)?.inspect()?;
    let text = if arguments.json { arguments.json(&model) } else { arguments.prose(&model) };
    writeln!(io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

impl Arguments {
    /// The tokens of cache that fit, if the weights do. GPUs share the weights, and each has all
    /// of the cache.
    fn tokens_that_fit(&self, model: &Inspection) -> Option<u64> {
        let weights = model.formats.values().sum::<u64>() as f64 / f64::from(self.cards);
        // By default there are two snapshots for each request, as large as its own state.
        let state = 3.0 * total(&model.per_request) * f64::from(self.max_running);
        let free = f64::from(self.card_gb) * GIB * (1.0 - HEADROOM) - weights - state;
        (free > 0.0).then(|| (free / total(&model.per_token).max(1.0)) as u64)
    }

    fn json(&self, model: &Inspection) -> String {
        let mut report = json!(model);
        report["bytes_per_token"] = number(total(&model.per_token));
        report["bytes_per_request"] = number(total(&model.per_request));
        let tokens = self.tokens_that_fit(model);
        report["fit"] = json!({"cards": self.cards, "card_gb": self.card_gb, "fits": tokens.is_some(), "cache_tokens": tokens});
        report.to_string()
    }

    fn prose(&self, model: &Inspection) -> String {
        let Inspection { architecture, layers, hidden_size, attention_heads, .. } = model;
        let mut lines = vec![
            format!(
                "architecture   {architecture}: {layers} layers, {hidden_size} wide, {attention_heads} heads"
            ),
            format!("vocabulary     {} tokens", grouped(model.vocabulary as f64)),
            format!("context        {} tokens", grouped(model.max_context as f64)),
            format!(
                "checkpoint     {} bytes in {} tensors",
                grouped(model.total_bytes as f64),
                grouped(model.tensors as f64)
            ),
        ];
        let unused = (
            "not loaded".to_owned(),
            model.total_bytes.saturating_sub(model.formats.values().sum()),
        );
        let formats = model.formats.clone().into_iter().chain([unused]);
        lines.extend(formats.map(|(name, bytes)| detail(&name, bytes as f64)));
        for (title, holdings) in
            [("per token  ", &model.per_token), ("per request", &model.per_request)]
        {
            lines.push(format!("{title}    {} bytes", grouped(total(holdings))));
            lines.extend(holdings.iter().map(|Holding { name, format, bytes }| {
                detail(&format!("{name} {}", format.as_deref().unwrap_or_default()), *bytes)
            }));
        }
        lines.push(
            "drafters       bytes of weights, and more for each token and each request".into(),
        );
        lines.extend(model.drafters.iter().map(|cost| {
            let DrafterCost { name, weight_bytes, bytes_per_token, bytes_per_request } = *cost;
            let [token, request] =
                [bytes_per_token, bytes_per_request].map(|own| grouped(own as f64));
            format!("{}{token:>10}{request:>12}", detail(name, weight_bytes as f64))
        }));
        let fit = match self.tokens_that_fit(model) {
            Some(tokens) => format!("room for {} tokens of cache", grouped(tokens as f64)),
            None => "the weights do not fit".into(),
        };
        let Self { cards, card_gb, max_running, .. } = self;
        let spare = HEADROOM * 100.0;
        lines.push(format!(
            "{cards} x {card_gb} GiB     {fit}, with {max_running} requests and {spare}% kept spare"
        ));
        lines.join("\n")
    }
}

fn total(holdings: &[Holding]) -> f64 {
    holdings.iter().fold(0.0, |sum, holding| sum + holding.bytes)
}

fn detail(name: &str, bytes: f64) -> String {
    format!("  {name:<18}{:>18}", grouped(bytes))
}

/// A whole number is written as one.
fn number(value: f64) -> serde_json::Value {
    if value.fract() == 0.0 { json!(value as u64) } else { json!(value) }
}

fn grouped(value: f64) -> String {
    let mut text = value.to_string();
    let whole = text.find('.').unwrap_or(text.len());
    for at in (1..whole).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}
