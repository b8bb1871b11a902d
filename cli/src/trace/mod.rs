//! `baton trace`.

mod input;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use baton_engine::{Blueprint, Observation, Options, Trace};
use baton_service::{Device, Dtype, Speculate};
use baton_worker::{cache_dtype, speculation};
use input::Input;
use serde_json::{Value, json};

use crate::{Failure, checkpoint::Checkpoint, devices::GpuArguments};

#[derive(clap::Args)]
#[command(after_help = "Give --device, --cache-dtype or --index-dtype two values, as in \
                        `--cache-dtype f32,fp8`, to compare two runs.")]
pub struct Arguments {
    #[command(flatten)]
    checkpoint: Checkpoint,
    #[command(flatten)]
    input: Input,
    /// What computes the model
    #[arg(long, value_enum, value_delimiter = ',', default_value = "auto")]
    device: Vec<Device>,
    #[command(flatten)]
    gpus: GpuArguments,
    /// The format of cached keys and values
    #[arg(long, value_enum, value_name = "FORMAT", value_delimiter = ',', default_value = "bf16")]
    cache_dtype: Vec<Dtype>,
    /// The format of cached index keys [default: bf16, or f32 if the cache is f32]
    #[arg(long, value_enum, value_name = "FORMAT", value_delimiter = ',')]
    index_dtype: Vec<Dtype>,
    /// The relative distance beyond which two runs have parted
    #[arg(long, default_value_t = 1e-5)]
    tolerance: f64,
    /// Also show what this drafter guesses after the last token
    #[arg(long, value_enum, value_name = "DRAFTER", default_value_t = Speculate::Off)]
    speculate: Speculate,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let runs =
        arguments.device.len().max(arguments.cache_dtype.len()).max(arguments.index_dtype.len());
    if runs > 2 {
        return Err("at most two runs can be compared".into());
    }
    let folder = arguments.checkpoint.find()?;
    let tokens = arguments.input.tokens(&folder)?;
    let trace = |run| -> Result<_, Failure> {
        Ok(Blueprint::read(folder.path(), arguments.options(run, tokens.len())?)?.trace(&tokens)?)
    };
    let Trace { observations: first, draft } = trace(0)?;
    let second = (runs == 2).then(|| trace(1)).transpose()?.map(|own| own.observations);
    let (draft, confidences): (Vec<_>, Vec<_>) =
        draft.iter().map(|own| (own.token, own.confidence)).unzip();
    if arguments.json {
        let operations = operations(&first, second.as_deref());
        let report =
            json!({"operations": operations, "draft": draft, "draft_confidences": confidences});
        writeln!(io::stdout(), "{report}")?;
    } else {
        print(&first, second.as_deref(), arguments.tolerance)?;
        if arguments.speculate != Speculate::Off {
            writeln!(
                io::stdout(),
                "The draft is {draft:?}, with the confidences {confidences:.3?}."
            )?;
        }
    }
    let spoilt = first.iter().chain(second.iter().flatten()).any(is_spoilt);
    Ok(if spoilt { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

impl Arguments {
    fn options(&self, run: usize, tokens: usize) -> Result<Options, Failure> {
        let of_run = |values: &[Dtype]| values.get(run).or(values.first()).copied();
        let cache = of_run(&self.cache_dtype).unwrap_or(Dtype::Bf16);
        let device = self.device.get(run).or(self.device.first()).copied().unwrap_or(Device::Auto);
        let target = self.gpus.target(device, Some(1))?;
        Ok(Options {
            dummy_weights: self.checkpoint.is_dummy(),
            cache_dtype: cache_dtype(cache),
            index_dtype: cache_dtype(of_run(&self.index_dtype).unwrap_or(cache.of_index_keys())),
            speculation: speculation(self.speculate),
            ..Options::for_one_sequence(tokens.max(1), target)
        })
    }
}

fn operations(first: &[Observation], second: Option<&[Observation]>) -> Vec<Value> {
    let describe = |(at, seen): (usize, &Observation)| {
        json!({
            "layer": seen.layer,
            "operation": seen.operation,
            "rms": seen.rms(),
            "largest": seen.largest,
            "nans": seen.nans,
            "infinities": seen.infinities,
            "distance": second.and_then(|second| second.get(at)).map(|other| seen.distance(other)),
        })
    };
    first.iter().enumerate().map(describe).collect()
}

fn print(first: &[Observation], second: Option<&[Observation]>, tolerance: f64) -> io::Result<()> {
    let distances: Vec<_> =
        first.iter().zip(second.unwrap_or_default()).map(|(a, b)| a.distance(b)).collect();
    let mut out = io::stdout().lock();
    let compared = if second.is_some() { "    distance" } else { "" };
    writeln!(out, "layer  operation                 rms     largest     NaN     inf{compared}")?;
    for (at, seen @ Observation { operation, largest, nans, infinities, .. }) in
        first.iter().enumerate()
    {
        let layer = seen.layer.map(|layer| layer.to_string()).unwrap_or_default();
        let distance = distances.get(at).map(|d| format!("{d:>12.2e}")).unwrap_or_default();
        let rms = seen.rms();
        writeln!(
            out,
            "{layer:>5}  {operation:<17}{rms:>12.4e}{largest:>12.4e}{nans:>8}{infinities:>8}{distance}"
        )?;
    }
    if let Some(seen) = first.iter().chain(second.unwrap_or_default()).find(|seen| is_spoilt(seen))
    {
        writeln!(out, "The first NaN or infinity is in {}.", name(seen))?;
    }
    match first.iter().zip(&distances).find(|(_, distance)| **distance > tolerance) {
        Some((seen, distance)) => {
            writeln!(out, "The runs first part at {}, by {distance:.2e}.", name(seen))
        }
        None if second.is_some() => writeln!(out, "The runs agree to within {tolerance:e}."),
        None => Ok(()),
    }
}

fn is_spoilt(seen: &Observation) -> bool {
    seen.nans + seen.infinities > 0
}

fn name(Observation { layer, operation, .. }: &Observation) -> String {
    layer.map_or(format!("the {operation}"), |layer| format!("layer {layer}'s {operation}"))
}
