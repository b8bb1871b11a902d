//! Starts real clusters for the tests, and talks to them as a user would.

// A test that cannot go on should stop where it is.
#![allow(clippy::unwrap_used)]

mod checkpoint;
mod client;
mod cluster;
mod dry;
mod endless;
mod failpoint;
mod flash;
mod fleet;
mod golden;
mod ledger;
mod memory;
mod records;
pub mod release;
mod scripted;
mod sessions;

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

pub use checkpoint::Checkpoint;
pub use client::{Client, Output};
pub use cluster::{Cluster, Process, signal};
pub use dry::{GPU, background_reply, dry_cluster, emulator};
pub use endless::EndlessReply;
pub use failpoint::{FAILPOINTS, Failpoint};
pub use flash::flash;
pub use fleet::Fleet;
pub use golden::{Case, check_goldens, check_near_goldens, golden_cases};
pub use ledger::{Entry, Ledger, late_setup};
pub use memory::{change_weight_in_memory, flip_in_memory, restore_weight_in_memory};
pub use records::{json_lines, request_line};
pub use scripted::{Line, Scripted};
pub use sessions::Sessions;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// A V4 that was trained to recite reasoning and tool calls.
pub const AGENT: &str = "dsv4-tiny-agent";
pub const TINY_V4: &str = "dsv4-tiny-bf16";
pub const TINY_GLM: &str = "glm5-tiny-bf16";
pub const DSPARK: &str = "dsv4-tiny-dspark";
pub const V41: &str = "dsv41-tiny";
pub const TINY_MODELS: [&str; 5] =
    [TINY_V4, "dsv4-tiny-native", "dsv4-tiny-nvfp4", TINY_GLM, "glm52-tiny-bf16"];
/// These have the formats and the layers of further releases. Most tests leave them out, for time.
pub const MORE_MODELS: [&str; 4] =
    ["qwen3-tiny", "qwen3-moe-tiny", "glm5-tiny-nvfp4", "glm5-tiny-ct"];
/// No test measures time. This only keeps one that has failed from hanging.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// The folder of a model in `tests/fixtures/models`. A whole path stands for itself.
pub fn fixture(name: &str) -> String {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/models").join(name).display().to_string()
}

/// The folder of a real model's `config.json` in `tests/fixtures/shapes`, for dummy weights.
pub fn shapes(name: &str) -> String {
    format!("{}/fixtures/shapes/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The folder that holds Baton's programs.
pub fn programs() -> PathBuf {
    std::env::current_exe().unwrap().parent().and_then(Path::parent).unwrap().into()
}

/// One of Baton's programs, untouched by the settings of whoever runs the tests.
pub fn program(name: &str) -> Command {
    program_in(&programs(), name)
}

fn program_in(folder: &Path, name: &str) -> Command {
    let path = folder.join(name);
    assert!(path.exists(), "{} is not built; run the tests with `make test`", path.display());
    isolated(Command::new(path))
}

/// For a command that is, or starts, one of Baton's programs.
pub fn isolated(mut command: Command) -> Command {
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("BATON_") {
            command.env_remove(name);
        }
    }
    // Every prompt goes through a room, unless a test says otherwise.
    command.env("BATON_LOCAL_PREFILL_BELOW", "0");
    command
        .env("BATON_DRAIN_SECONDS", "2")
        .env("BATON_DEVICE", "cpu")
        .env("BATON_SPOT_CHECK", "0")
        .env("XDG_STATE_HOME", programs().join("state"))
        .env("BATON_KERNEL_CACHE", programs().join("kernels"));
    command
}

/// The output of `baton`, which must succeed. `arguments` are split at spaces.
pub fn baton(arguments: &str) -> String {
    let output = program("baton").args(arguments.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The exit code of `baton`, and all that it printed.
pub fn try_baton(arguments: &str) -> (i32, String) {
    let output = program("baton").args(arguments.split_whitespace()).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

/// The summary of `baton audit verify`, which must pass.
pub fn audit(folders: impl IntoIterator<Item = PathBuf>) -> serde_json::Value {
    let output =
        program("baton").args(["audit", "verify", "--json"]).args(folders).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Runs a command that must fail, and returns the one line that it must print.
pub fn complaint(command: &mut Command) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut process = Process::spawn(command.stdout(Stdio::null()), log);
    let status = process.exit();
    let text = process.log();
    // The caller may run the command again, for its output.
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let lines: Vec<_> = text.lines().filter(|line| !line.contains(" INFO ")).collect();
    assert!(!status.success() && lines.len() == 1, "{status:?}: {text}");
    lines[0].into()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs `job` on every item at once.
pub fn at_once<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    job: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| job(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Token ids that depend only on `seed`, and that every test model has.
pub fn prompt(seed: usize, tokens: usize) -> Vec<u32> {
    let mut state = seed as u64 + 1;
    let next = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        20 + (state >> 33) as u32 % 360
    };
    (0..tokens).map(next).collect()
}
