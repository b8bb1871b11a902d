//! `baton bench transfer`: rooms between two processes, with no model behind them.

mod pages;
pub mod side;

use std::{
    io::{self, BufRead, BufReader, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Command, Stdio},
};

use clap::{ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use crate::Failure;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Which of UCX's transports to time
    #[arg(long, value_enum, value_delimiter = ',', default_value = "shm,tcp")]
    transport: Vec<Transport>,
    #[command(flatten)]
    load: Load,
    /// Print one line of JSON for each result
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Transport {
    Shm,
    Tcp,
    /// Whatever the UCX_* variables select, such as a NIC
    Environment,
}

#[derive(Clone, clap::Args)]
pub struct Load {
    /// The sizes of the pages, of which no two are adjacent at the receiver
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "32,256")]
    #[arg(value_parser = value_parser!(u16).range(1..=1024))]
    page_kib: Vec<u16>,
    /// The size of each room
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u16).range(1..=1024))]
    mib: u16,
    /// The rooms whose median is given. One more goes first, to warm up
    #[arg(long, value_name = "N", default_value_t = 9, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
}

#[derive(Serialize, Deserialize)]
struct Rates {
    transport: String,
    page_kib: u16,
    bare_gb_s: f64,
    verified_gb_s: f64,
}

pub fn run(Arguments { transport, load, json }: Arguments) -> Result<(), Failure> {
    if !json {
        writeln!(io::stdout(), "transport      page KiB   bare GB/s   verified GB/s")?;
    }
    transport.into_iter().try_for_each(|transport| measure(transport, &load, json))
}

/// Sends one small room between two processes, as the UCX variables say, and gives its transport.
pub fn try_a_room() -> Result<String, Failure> {
    let mut bench = Command::new(std::env::current_exe()?);
    bench.args(
        "bench transfer --transport environment --page-kib 32 --mib 1 --rounds 1 --json".split(' '),
    );
    let output = bench.output()?;
    let rates =
        serde_json::from_slice::<Rates>(&output.stdout).ok().filter(|_| output.status.success());
    let complaint = || {
        String::from_utf8_lossy(&output.stderr)
            .lines()
            .next()
            .unwrap_or("the transfer failed")
            .into()
    };
    rates.map(|rates| rates.transport).ok_or_else(complaint)
}

fn measure(transport: Transport, load: &Load, json: bool) -> Result<(), Failure> {
    let side = |socket: UnixStream, flags: &[&str]| {
        let sizes: Vec<_> = load.page_kib.iter().map(u16::to_string).collect();
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench", "side"]).args(flags).arg(format!("--page-kib={}", sizes.join(",")));
        command.args([format!("--mib={}", load.mib), format!("--rounds={}", load.rounds)]);
        match transport {
            Transport::Shm => command.env("UCX_TLS", "sm").env("UCX_NET_DEVICES", "lo"),
            Transport::Tcp => command.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo"),
            Transport::Environment => &mut command,
        };
        let output = if flags.is_empty() { Stdio::piped() } else { io::stderr().into() };
        command.stdin(OwnedFd::from(socket)).stdout(output).spawn()
    };
    let (one, other) = UnixStream::pair()?;
    let mut sender = side(one, &["--sends"])?;
    let mut receiver = side(other, &[])?;
    for line in receiver.stdout.take().into_iter().flat_map(|output| BufReader::new(output).lines())
    {
        let line = line?;
        match serde_json::from_str(&line) {
            Ok(Rates { .. }) if json => writeln!(io::stdout(), "{line}"),
            Ok(Rates { transport, page_kib, bare_gb_s: bare, verified_gb_s: verified }) => {
                writeln!(io::stdout(), "{transport:<14}{page_kib:>9}{bare:>12.2}{verified:>16.2}")
            }
            // UCX logs to standard output.
            Err(_) => writeln!(io::stderr(), "{line}"),
        }?;
    }
    let succeeded = sender.wait()?.success() & receiver.wait()?.success();
    succeeded.then_some(()).ok_or_else(|| "the transfer failed".into())
}
