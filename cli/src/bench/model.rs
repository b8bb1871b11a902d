//! `baton bench model`: a model's steps by themselves, with no scheduler and no network.

use std::{
    io::{self, Write},
    num::NonZeroUsize,
};

use baton_engine::{Blueprint, Measurement, Options, Target};
use baton_kernels::{Ceilings, Cpu, Cuda, Split};
use baton_service::CardLayout;
use clap::value_parser;
use serde_json::json;

use super::table;
use crate::{
    Failure,
    checkpoint::{CacheFormats, Checkpoint},
    devices,
};

const DEFAULT_CONTEXT: usize = 32_768;
const DEFAULT_PROMPTS: [usize; 2] = [8192, 32_768];
const MOST_TOKENS: i64 = 1 << 24;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    checkpoint: Checkpoint,
    /// Run only so many of the model's first layers
    #[arg(long, value_name = "N")]
    layers: Option<NonZeroUsize>,
    #[command(flatten)]
    devices: devices::Arguments,
    /// How many ranks share the model
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    tp: u16,
    /// How the ranks share it, such as pp4 or dp4 [default: tp with --tp ranks]
    #[arg(long, conflicts_with = "tp")]
    layout: Option<CardLayout>,
    /// How many parts each sum is cut into [default: the least that the layout needs]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    sum_parts: Option<u16>,
    /// Run only the first rank, with its exchange looped back
    #[arg(long)]
    one_rank: bool,
    /// The rows of each decode step. Beyond 80 they are shared among 80 streams. 0 skips decode
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,8,32,80,320")]
    #[arg(value_parser = value_parser!(u16).range(..=4096))]
    rows: Vec<u16>,
    /// The tokens of each stream [default: 32768, or the model's limit if that is lower]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(64..=MOST_TOKENS))]
    context: Option<u32>,
    /// The tokens of each prompt. 0 skips prefill [default: 8192,32768, up to the model's limit]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u32).range(..=MOST_TOKENS))]
    prefill: Vec<u32>,
    /// Run every layer on every token of a prompt, as prompt logprobs do
    #[arg(long)]
    full_pass: bool,
    /// The most prompt tokens in one step [default: as a worker's]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65536))]
    chunk_tokens: Option<u32>,
    /// The decode steps whose median is given. One more goes first, to warm up
    #[arg(long, value_name = "N", default_value_t = 9, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    #[command(flatten)]
    formats: CacheFormats,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// A decode step or a prompt, and what it cost.
pub struct Case {
    pub is_decode: bool,
    /// The step's rows, or the prompt's length.
    pub tokens: usize,
    pub context: usize,
    pub measured: Measurement,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let folder = arguments.checkpoint.find()?;
    let options = arguments.options()?;
    let limit = Blueprint::read(folder.path(), options.clone())?.inspect()?.max_context;
    let context = arguments.context.map_or(DEFAULT_CONTEXT.min(limit), |given| given as usize);
    let mut prompts = Vec::from_iter(arguments.prefill.iter().map(|&tokens| tokens as usize));
    if prompts.is_empty() {
        prompts.extend(DEFAULT_PROMPTS.map(|tokens| tokens.min(limit)));
        prompts.dedup();
    }

    let ceilings = ceilings(&options.target)?;
    let max_context = prompts.iter().copied().chain([context]).max();
    let chunk_tokens = options.chunk_tokens;
    let blueprint = Blueprint::read(folder.path(), Options { max_context, ..options })?;
    let layers = blueprint.inspect()?.layers;
    let mut bench = blueprint.provision()?.bench()?;
    let mut report = json!({
        "version": 1,
        "model": arguments.checkpoint.model,
        "dummy_weights": arguments.checkpoint.is_dummy(),
        "layers": layers,
        "tp": arguments.layout().cards(),
        "layout": arguments.layout().to_string(),
        "one_rank": arguments.one_rank,
        "chunk_tokens": chunk_tokens,
        "device": bench.device().kind,
        "kernels": bench.device().kernels,
        "ceilings": ceilings,
    });
    if !arguments.json {
        writeln!(io::stdout(), "{}", table::heading(&report, &ceilings))?;
    }

    let decodes = arguments.rows.iter().map(|&rows| (true, usize::from(rows), context));
    let prefills = prompts.into_iter().map(|tokens| (false, tokens, tokens));
    let mut cases = Vec::new();
    for (is_decode, tokens, context) in decodes.chain(prefills).filter(|case| case.1 > 0) {
        let measured = match is_decode {
            true => bench.decode(tokens, context, arguments.rounds.into())?,
            false => bench.prefill(tokens, arguments.full_pass)?,
        };
        let case = Case { is_decode, tokens, context, measured };
        if !arguments.json {
            writeln!(io::stdout(), "\n{}", table::of_case(&case, &ceilings))?;
        }
        cases.push(case);
    }
    if arguments.json {
        for (name, is_decode) in [("decode", true), ("prefill", false)] {
            let own = cases.iter().filter(|case| case.is_decode == is_decode);
            report[name] = own.map(Case::json).collect();
        }
        writeln!(io::stdout(), "{report}")?;
    }
    Ok(())
}

impl Arguments {
    fn layout(&self) -> CardLayout {
        self.layout.unwrap_or(CardLayout::Tensor(self.tp))
    }

    fn options(&self) -> Result<Options, Failure> {
        let layout = self.layout();
        let target = self.devices.target(Some(if self.one_rank { 1 } else { layout.cards() }))?;
        let default_chunk_tokens = target.default_chunk_tokens()?;
        Ok(Options {
            dummy_weights: self.checkpoint.is_dummy(),
            cache_dtype: self.formats.cache(),
            index_dtype: self.formats.index(),
            cache_tokens: None,
            chunk_tokens: self.chunk_tokens.map_or(default_chunk_tokens, |given| given as usize),
            max_running: self.rows.iter().copied().fold(1, u16::max).into(),
            layers: self.layers.map(NonZeroUsize::get),
            looped_ranks: self.one_rank.then_some(layout.cards().into()),
            split: baton_worker::split(layout),
            sum_parts: self.sum_parts.map_or(layout.least_sum_parts(), usize::from),
            ..Options::for_one_sequence(1, target)
        })
    }
}

impl Case {
    fn json(&self) -> serde_json::Value {
        let mut fields = json!(self.measured);
        fields[if self.is_decode { "rows" } else { "tokens" }] = self.tokens.into();
        fields["context"] = self.context.into();
        fields["tokens_per_second"] = (self.tokens as f64 / self.measured.seconds).into();
        fields
    }
}

/// The first device's peak rates, measured before the model fills it.
fn ceilings(target: &Target) -> Result<Ceilings, Failure> {
    Ok(match target {
        Target::Cpu { threads, .. } => Cpu::new(*threads)?.ceilings(),
        Target::Cuda(gpus) => {
            let mut first = gpus.clone();
            first.ordinals.truncate(1);
            Cuda::ranks(&first, Split::Tensor)?[0].ceilings()?
        }
    })
}
