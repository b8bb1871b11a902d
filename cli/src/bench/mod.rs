//! `baton bench`.

mod model;
mod table;
pub mod transfer;

use std::process::ExitCode;

use clap::Subcommand;

use crate::Failure;

#[derive(Subcommand)]
pub enum Arguments {
    /// Time a model's steps and each of their kernels, beside what the device can do at best
    Model(model::Arguments),
    /// Time rooms between two processes on this machine, with and without their checksums
    Transfer(transfer::Arguments),
    /// One end of `transfer`, with the other on standard input
    #[command(hide = true)]
    Side {
        #[arg(long)]
        sends: bool,
        #[command(flatten)]
        load: transfer::Load,
    },
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    match arguments {
        Arguments::Model(arguments) => model::run(&arguments)?,
        Arguments::Transfer(arguments) => transfer::run(arguments)?,
        Arguments::Side { sends, load } => transfer::side::run(sends, &load)?,
    }
    Ok(ExitCode::SUCCESS)
}
