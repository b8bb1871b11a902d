use std::{
    fs,
    ops::Deref,
    path::Path,
    process::{Child, Command, ExitStatus},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::{Client, Failpoint, eventually, program_in, programs};

/// A program that is stopped when this is dropped. A test that fails shows its log.
pub struct Process {
    child: Child,
    log: NamedTempFile,
    /// Otherwise a mismatch in its log fails the test, although the cluster would hide it.
    expects_mismatch: bool,
}

/// `baton up` on a free port, with a state folder of its own.
pub struct Cluster {
    pub client: Client,
    pub supervisor: Process,
    state: TempDir,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        Self::spawn(command.stdout(appending(&log)), log)
    }

    /// Only its standard error goes to `log`.
    pub(crate) fn spawn(command: &mut Command, log: NamedTempFile) -> Self {
        Self {
            child: command.stderr(appending(&log)).spawn().unwrap(),
            log,
            expects_mismatch: false,
        }
    }

    pub fn expect_mismatch(&mut self) {
        self.expects_mismatch = true;
    }

    /// Waits for it to end by itself.
    pub fn exit(&mut self) -> ExitStatus {
        eventually("it exited", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    /// Waits for a line that starts with `prefix`, and gives the rest of it.
    pub fn announcement(&mut self, prefix: &str) -> String {
        let mut found = None;
        eventually(prefix, || {
            assert_eq!(self.child.try_wait().unwrap(), None, "it has exited");
            let log = self.log();
            found = log
                .split_inclusive('\n')
                .find_map(|line| line.strip_prefix(prefix)?.strip_suffix('\n').map(String::from));
            found.is_some()
        });
        found.unwrap()
    }

    pub fn stop(&mut self, with: Signal) -> ExitStatus {
        if self.child.try_wait().unwrap().is_none() {
            signal(self.pid(), with);
            signal(self.pid(), Signal::CONT);
        }
        self.child.wait().unwrap()
    }
}

fn appending(log: &NamedTempFile) -> fs::File {
    fs::File::options().append(true).open(log).unwrap()
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop(Signal::TERM);
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        } else if !self.expects_mismatch {
            let log = self.log();
            assert!(!log.contains("a check has mismatched"), "{log}");
        }
    }
}

impl Cluster {
    /// `flags` are split at spaces.
    pub fn up(model: &str, flags: &str) -> Self {
        Self::up_with(model, flags, &[])
    }

    pub fn up_with(model: &str, flags: &str, variables: &[(&str, &str)]) -> Self {
        Self::up_from(&programs(), model, flags, variables)
    }

    /// With the binaries in `folder`, which may be of another version.
    pub fn up_from(folder: &Path, model: &str, flags: &str, variables: &[(&str, &str)]) -> Self {
        let state = tempfile::tempdir().unwrap();
        let mut command = program_in(folder, "baton");
        command.args(["up", "--port=0", "--poison-pages=true", "--model", model]);
        command.arg("--state-dir").arg(state.path()).args(flags.split_whitespace());
        let mut supervisor = Process::start(command.envs(variables.iter().copied()));
        let url = supervisor.announcement("Baton is ready at ");
        Self { client: Client { url, key: None }, supervisor, state }
    }

    pub fn state(&self) -> &Path {
        self.state.path()
    }

    pub fn pid_of(&self, worker: &str) -> u32 {
        self.worker(worker)["pid"].as_u64().unwrap() as u32
    }

    /// Lets `worker` compute so many more tokens, and then pauses it.
    pub fn pause_after(&self, worker: &str, tokens: usize) -> Failpoint {
        Failpoint::arm(self, self.state(), worker, tokens)
    }

    pub fn audit(&self) -> Value {
        crate::audit([self.state().into()])
    }

    /// Every record of the audit log.
    pub fn records(&self) -> Vec<Value> {
        crate::json_lines(&self.state().join("audit"))
    }
}

impl Deref for Cluster {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// For processes that the test started, itself or through `baton up`.
pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}
