//! Compiles a grammar in a process of its own first, which can be limited and killed.
//!
//! llguidance's compiler cannot be interrupted, and small schemas can keep it busy for minutes.

use std::{
    io::{self, Read},
    os::unix::process::ExitStatusExt,
    process::{ExitCode, Stdio},
    time::Duration,
};

use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar, toktrie::ApproximateTokEnv};
use rustix::process::{Resource, Rlimit, setrlimit};
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};
use tonic::{Result, Status};

/// As a program's only argument, this makes it the trial.
pub const ARGUMENT: &str = "--try-grammar";
/// The compiler recurses through references and their nesting. Only what it touches is resident.
pub const STACK_BYTES: usize = 1 << 30;
const HEAP_BYTES: u64 = 1 << 30;
/// A trial's limit in processor time, so that its verdict does not depend on the load.
const SECONDS: u64 = 5;
const PATIENCE: Duration = Duration::from_secs(60);
const NICENESS: i32 = 3;

/// Succeeds if the compiler comes to an end within the limits, whether or not the grammar is sound.
/// Dropping the future kills the trial.
pub async fn pass(lark: &str) -> Result<()> {
    let busy = |error: io::Error| {
        Status::resource_exhausted(format!("a grammar cannot be compiled now: {error}"))
    };
    let mut command = Command::new("/proc/self/exe");
    command.arg(ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = command.kill_on_drop(true).spawn().map_err(busy)?;
    let run = async {
        if let Some(mut input) = child.stdin.take() {
            input.write_all(lark.as_bytes()).await?;
        }
        child.wait().await
    };
    let status = timeout(PATIENCE, run).await.map_err(io::Error::from).flatten().map_err(busy)?;
    match status.signal() {
        None if status.success() => Ok(()),
        None => Err(busy(io::Error::other("its trial could not start"))),
        Some(_) => Err(Status::failed_precondition(format!(
            "it takes more than {SECONDS} s or {} MiB to compile",
            HEAP_BYTES >> 20
        ))),
    }
}

pub fn main() -> ExitCode {
    run().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> io::Result<()> {
    for (resource, limit) in [
        (Resource::Cpu, SECONDS),
        (Resource::Data, STACK_BYTES as u64 + HEAP_BYTES),
        (Resource::Core, 0),
    ] {
        let limit =
            rustix::process::getrlimit(resource).maximum.map_or(limit, |most| most.min(limit));
        setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    }
    rustix::process::nice(NICENESS)?;
    let mut lark = String::new();
    io::stdin().read_to_string(&mut lark)?;
    let compile = move || {
        // What the compiler spends on the real vocabulary is bounded by its own limits.
        let factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env())
            .map_err(io::Error::other)?;
        let _ =
            Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark))).compute_mask();
        Ok(())
    };
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(compile)?.join().unwrap_or(Ok(()))
}
