//! The command that starts a cluster on one machine, talks to it and checks its records.

mod audit;
mod bench;
mod chat;
mod checkpoint;
mod connect;
mod devices;
mod doctor;
mod inspect;
mod logs;
mod manuals;
mod probe;
mod remote;
mod replay;
mod request;
mod selftest;
mod soak;
mod status;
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
    /// Print a coding agent's settings for a running cluster
    Connect(connect::Arguments),
    /// Show a running cluster's workers, rates and events. Exits 1 if it is degraded
    Status(status::Arguments),
    /// Load any OpenAI-compatible server with agents, and check its replies. Exits 1 if one is bad
    Soak(soak::Arguments),
    /// Check a model's config and headers, and say how much memory it needs
    Inspect(inspect::Arguments),
    /// Run a prompt and show each operation's results. Exits 1 if there is a NaN
    Trace(trace::Arguments),
    /// Compare every kernel with the reference, or a model's bits across batches. Exits 1 if one is
    /// wrong
    Selftest(selftest::Arguments),
    /// Measure a part of Baton
    #[command(subcommand)]
    Bench(bench::Arguments),
    /// Read the request log
    #[command(subcommand)]
    Request(request::Arguments),
    /// Compute a reply again. Exits 0 if it is the same, 1 if it differs, and 2 if it cannot tell
    Replay(replay::Arguments),
    /// Read the audit log
    #[command(subcommand)]
    Audit(audit::Arguments),
    /// Write the man pages, the shell completions and the docs' tables into a folder
    #[command(hide = true)]
    Manuals(manuals::Arguments),
}

/// These take the daemons' settings, which have a parser of their own since a file may hold them
/// too.
const WITH_SETTINGS: [(&str, &str); 3] = [
    ("up", "Run a router and its workers on this machine"),
    (
        "doctor",
        "Check that this machine can run a cluster with these settings, and say how to mend it",
    ),
    ("probe", "Exit 1 unless the worker at --host and --port is working"),
];

fn main() -> ExitCode {
    let first = std::env::args_os().nth(1).unwrap_or_default();
    if let Some((name, about)) = WITH_SETTINGS.into_iter().find(|(name, _)| first == *name) {
        return baton_service::run(
            Command::new(format!("baton {name}")).about(about),
            1,
            |settings| match name {
                "up" => up::run(settings).map_err(Failure::from),
                "doctor" => doctor::run(settings).map_err(Failure::from),
                _ => probe::run(settings),
            },
        );
    }
    let listed = WITH_SETTINGS
        .map(|(name, about)| Sourced::command(Command::new(name).about(about)).display_order(0));
    let command = Cli::command().subcommands(listed);
    let matches = command.clone().get_matches();
    let result = match Cli::from_arg_matches(&matches).unwrap_or_else(|usage| usage.exit()) {
        Cli::Chat(arguments) => chat::run(arguments).map_err(Failure::from),
        Cli::Connect(arguments) => connect::run(arguments).map_err(Failure::from),
        Cli::Status(arguments) => status::run(arguments).map_err(Failure::from),
        Cli::Soak(arguments) => soak::run(arguments),
        Cli::Manuals(arguments) => manuals::run(arguments, command).map_err(Failure::from),
        Cli::Inspect(arguments) => inspect::run(arguments),
        Cli::Trace(arguments) => trace::run(arguments),
        Cli::Selftest(arguments) => selftest::run(arguments),
        Cli::Bench(arguments) => bench::run(arguments),
        Cli::Request(arguments) => request::run(arguments),
        Cli::Replay(arguments) => replay::run(arguments),
        Cli::Audit(arguments) => audit::run(arguments),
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
