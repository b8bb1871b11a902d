//! `baton inspect`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use baton_engine::{Blueprint, CardCost, DrafterCost, Holding, Inspection, LayoutCost, Options};
use baton_service::Speculate;
use baton_worker::speculation;
use clap::value_parser;
use serde_json::json;

use crate::{
    Failure,
    checkpoint::{CacheFormats, Checkpoint},
};

/// The share of a GPU that is left for activations and the driver.
const HEADROOM: f64 = 0.1;
/// A layout is recommended for decode only if one request can be this long.
const USUAL_CONTEXT: usize = 128 << 10;
const GIB: f64 = (1u64 << 30) as f64;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    checkpoint: Checkpoint,
    #[command(flatten)]
    formats: CacheFormats,
    /// The drafter that is counted in the totals
    #[arg(long, value_enum, value_name = "DRAFTER", default_value_t = Speculate::Off)]
    speculate: Speculate,
    /// The GPUs of one worker
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(1..=256))]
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
    let folder = arguments.checkpoint.find_headers(scratch.path())?;
    let options = Options {
        dummy_weights: arguments.checkpoint.is_dummy(),
        cache_dtype: arguments.formats.cache(),
        index_dtype: arguments.formats.index(),
        speculation: speculation(arguments.speculate),
        ..Options::for_one_sequence(1, baton_engine::Target::Cpu { ranks: 1, threads: 1 })
    };
    let blueprint = Blueprint::read(folder.path(), options)?;
    let (model, layouts) = (blueprint.inspect()?, blueprint.layouts(arguments.cards.into())?);
    let text = if arguments.json {
        arguments.json(&model, &layouts)
    } else {
        arguments.prose(&model, &layouts)
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

impl Arguments {
    /// The tokens of cache that fit in all, if the weights do.
    fn tokens_that_fit(&self, layout: &LayoutCost) -> Option<u64> {
        // By default there are two snapshots for each request, as large as its own state.
        let states = 3 * usize::from(self.max_running).div_ceil(layout.caches);
        let on_card = |card: &CardCost| {
            let taken = (card.weight_bytes + states * card.bytes_per_request) as f64;
            let free = f64::from(self.card_gb) * GIB * (1.0 - HEADROOM) - taken;
            (free > 0.0).then(|| free as u64 / card.bytes_per_token.max(1) as u64)
        };
        Some(layout.cards.iter().map(on_card).min()?? * layout.caches as u64)
    }

    /// Prefill wants the least exchange. Decode wants the most cache, but no pipeline while another
    /// layout holds a usual context, since a pipeline reads its experts one card at a time.
    fn recommend<'a>(&self, model: &Inspection, layouts: &'a [LayoutCost]) -> Option<[&'a str; 2]> {
        let fitting = || layouts.iter().filter_map(|own| Some((own, self.tokens_that_fit(own)?)));
        let (prefill, _) = fitting()
            .min_by_key(|(own, _)| (own.cards.len() == 1, own.exchanged_bytes_per_token))?;
        let (decode, _) = fitting().max_by_key(|&(own, tokens)| {
            let holds_enough =
                tokens / own.caches as u64 >= model.max_context.min(USUAL_CONTEXT) as u64;
            (holds_enough, holds_enough && own.cards.len() == 1, tokens)
        })?;
        Some([&prefill.layout, &decode.layout])
    }

    fn json(&self, model: &Inspection, layouts: &[LayoutCost]) -> String {
        let mut report = json!(model);
        report["bytes_per_token"] = number(total(&model.per_token));
        report["bytes_per_request"] = number(total(&model.per_request));
        // The first is the tensor-parallel one, if the model can be split so.
        let tokens = layouts.first().and_then(|own| self.tokens_that_fit(own));
        report["fit"] = json!({"cards": self.cards, "card_gb": self.card_gb, "fits": tokens.is_some(), "cache_tokens": tokens});
        let describe = |own: &LayoutCost| {
            json!({
                "layout": own.layout,
                "sum_parts": own.sum_parts,
                "weight_bytes_per_card": own.most_weight_bytes(),
                "cache_tokens": self.tokens_that_fit(own),
                "exchanged_bytes_per_token": own.exchanged_bytes_per_token,
            })
        };
        report["layouts"] = layouts.iter().map(describe).collect();
        report["recommended"] = json!(
            self.recommend(model, layouts)
                .map(|[prefill, decode]| json!({"prefill": prefill, "decode": decode}))
        );
        report.to_string()
    }

    fn prose(&self, model: &Inspection, layouts: &[LayoutCost]) -> String {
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
        let tables = model.host_table_bytes;
        let unused = (
            "not loaded".to_owned(),
            model.total_bytes.saturating_sub(model.formats.values().sum::<u64>() + tables),
        );
        let formats = model.formats.clone().into_iter().chain([unused]);
        lines.extend(formats.map(|(name, bytes)| detail(&name, bytes as f64)));
        if tables > 0 {
            lines.push(format!(
                "host tables    {} bytes are mapped, and want as much free RAM once on each host",
                grouped(tables as f64)
            ));
        }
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
        let Self { cards, card_gb, max_running, .. } = self;
        let spare = HEADROOM * 100.0;
        lines.push(format!(
            "{cards} x {card_gb} GiB     with {max_running} requests and {spare}% kept spare"
        ));
        lines.push(format!(
            "  layout{:>30}{:>24}{:>26}",
            "bytes of weights a card", "tokens of cache", "bytes exchanged a token"
        ));
        lines.extend(layouts.iter().map(|own| {
            let tokens = self
                .tokens_that_fit(own)
                .map_or("the weights do not fit".into(), |own| grouped(own as f64));
            let exchanged = grouped(own.exchanged_bytes_per_token as f64);
            format!(
                "{}{tokens:>24}{exchanged:>26}",
                detail(&own.layout, own.most_weight_bytes() as f64)
            )
        }));
        if let Some([prefill, decode]) = self.recommend(model, layouts) {
            lines.push(format!(
                "recommended    --prefill-layout {prefill} --decode-layout {decode}"
            ));
        }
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
