//! The command that starts a cluster on one machine, talks to it and checks its records.

mod audit;
mod bench;
mod chat;
mod inspect;
mod selftest;
mod trace;
mod up;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use baton_service::Sourced;
use clap::{Command, CommandFactory, FromArgMatches, Parser};

/// The typed errors of several crates, of which a command only prints the message.
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A prefill/decode serving cluster for language models
#[derive(Parser)]
#[command(name = "baton", version)]
enum Cli {
    /// Talk to a running cluster
    Chat(chat::Arguments),
    /// Check a model's config and headers, and say how much memory it needs
    Inspect(inspect::Arguments),
    /// Run a prompt and show each operation's results. Exits 1 if there is a NaN
    Trace(trace::Arguments),
    /// Compare every kernel with the reference, and time it. Exits 1 if one is wrong
    Selftest(selftest::Arguments),
    /// Measure a part of Baton
    #[command(subcommand)]
    Bench(bench::Arguments),
    /// Read the audit log
    #[command(subcommand)]
    Audit(audit::Arguments),
}

fn main() -> ExitCode {
    let up = |name| Command::new(name).about("Run a router and its workers on this machine");
    // The daemons' settings have a parser of their own, since a file may hold them too.
    if std::env::args_os().nth(1).is_some_and(|first| first == "up") {
        return baton_service::run(up("baton up"), 1, up::run);
    }
    let matches =
        Cli::command().subcommand(Sourced::command(up("up")).display_order(0)).get_matches();
    let result = match Cli::from_arg_matches(&matches).unwrap_or_else(|usage| usage.exit()) {
        Cli::Chat(arguments) => chat::run(arguments).map_err(Failure::from),
        Cli::Inspect(arguments) => inspect::run(arguments),
        Cli::Trace(arguments) => trace::run(arguments),
        Cli::Selftest(arguments) => selftest::run(arguments),
        Cli::Bench(arguments) => bench::run(arguments),
        Cli::Audit(arguments) => audit::run(arguments).map_err(Failure::from),
    };
    result.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "baton: {error}");
        ExitCode::from(2)
    })
}

/// `text` without the control characters that would steer a terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{FFFD}")
}
