//! `baton manuals`, which writes what a package and the docs derive from the flags.

use std::{fs, io, path::PathBuf, process::ExitCode};

use baton_service::{FOREIGN_FLAGS, METRICS, Sourced};
use clap::{Arg, Command};
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Arguments {
    folder: PathBuf,
}

pub fn run(Arguments { folder }: Arguments, mut baton: Command) -> io::Result<ExitCode> {
    fs::create_dir_all(&folder)?;
    let baton_pages = baton.clone();
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut baton, "baton", &folder)?;
    }
    clap_mangen::generate_to(without_help(baton_pages), &folder)?;
    for role in ["router", "prefill", "decode"] {
        let daemon = Command::new(format!("baton-{role}"))
            .about(format!("The {role} daemon of a Baton cluster"));
        clap_mangen::generate_to(
            Sourced::command(daemon.version(env!("CARGO_PKG_VERSION"))),
            &folder,
        )?;
    }
    let settings = Sourced::command(Command::new("baton"));
    fs::write(
        folder.join("settings.md"),
        String::from_iter(settings.get_arguments().filter(|arg| !arg.is_hide_set()).map(row)),
    )?;
    fs::write(
        folder.join("metrics.md"),
        String::from_iter(METRICS.iter().map(|(name, help)| format!("| `{name}` | {help} |\n"))),
    )?;
    let foreign = |(names, advice): &(&str, &str)| {
        format!("| `{}` | {advice} |\n", names.replace(' ', "`, `"))
    };
    fs::write(folder.join("foreign.md"), String::from_iter(FOREIGN_FLAGS.iter().map(foreign)))?;
    Ok(ExitCode::SUCCESS)
}

fn without_help(command: Command) -> Command {
    command.disable_help_subcommand(true).mut_subcommands(without_help)
}

fn row(arg: &Arg) -> String {
    let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let (help, described) =
        help.trim_end_matches(']').split_once(" [default: ").unwrap_or((&help, ""));
    let default = arg
        .get_default_values()
        .first()
        .map_or(described.into(), |value| format!("`{}`", value.display()));
    let words = Vec::from_iter(
        arg.get_possible_values().iter().map(|word| format!("`{}`", word.get_name())),
    );
    let words = if words.is_empty() || arg.is_hide_possible_values_set() {
        String::new()
    } else {
        format!(". One of {}", words.join(", "))
    };
    format!("| `{}` | {default} | {help}{words} |\n", arg.get_long().unwrap_or_default())
}
