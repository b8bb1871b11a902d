//! One child process, from its start through its restarts to its end.

use std::{
    ffi::OsString,
    io::{self, Write},
    net::SocketAddr,
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use baton_service::{LISTENING_ON, SERVING};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, ChildStderr, Command},
    signal::unix,
    sync::Notify,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::Error;

const LISTEN_TIMEOUT: Duration = Duration::from_secs(30);
/// A worker may take some seconds to write its cache to disk.
const STOP_GRACE: Duration = Duration::from_secs(25);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Launch {
    pub role: &'static str,
    pub name: String,
    pub arguments: Vec<OsString>,
    /// Once a daemon has a port it keeps it, since the others know it by that.
    pub port: u16,
    pub token: String,
    /// Notified when a router says that the cluster is healthy.
    pub serving: Arc<Notify>,
    /// Whether a SIGHUP to the supervisor is meant for this daemon.
    pub passes_hangups: bool,
}

pub struct Daemon {
    pub address: SocketAddr,
    launch: Launch,
    process: Process,
    hangups: Option<unix::Signal>,
}

struct Process {
    child: Child,
    /// Gives the line with which the process failed, if there was one.
    log: JoinHandle<Option<String>>,
}

impl Daemon {
    /// Returns when the daemon has its port. It may still be loading the model then.
    pub async fn start(mut launch: Launch) -> Result<Self, Error> {
        let (process, address) = launch.spawn().await?;
        launch.port = address.port();
        let hangups = launch.passes_hangups.then(baton_service::hangups).transpose()?;
        Ok(Self { address, launch, process, hangups })
    }

    /// Resolves if the daemon exits while the cluster is starting.
    pub async fn early_exit(&mut self) -> Error {
        Error::DidNotStart { reason: self.process.exit().await, name: self.launch.name.clone() }
    }

    pub async fn keep_alive(&mut self) {
        let mut pause = FIRST_PAUSE;
        loop {
            let started = Instant::now();
            self.pass_hangups().await;
            let reason = self.process.exit().await;
            tracing::warn!("{} has stopped, and is being restarted: {reason}", self.launch.name);
            // The pause before a restart grows only for a process that failed by itself, or lasted
            // no time.
            let failed = self.process.child.wait().await.is_ok_and(|end| end.code() == Some(1));
            if !failed && started.elapsed() > pause {
                pause = FIRST_PAUSE;
            }
            self.process = loop {
                sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
                match self.launch.spawn().await {
                    Ok((process, _)) => break process,
                    Err(error) => tracing::warn!("{error}"),
                }
            };
        }
    }

    /// Returns at the latest when the process has ended.
    async fn pass_hangups(&mut self) {
        while let Some(hangups) = &mut self.hangups {
            tokio::select! {
                _ = hangups.recv() => self.process.signal(Signal::HUP),
                _ = self.process.child.wait() => return,
            }
        }
    }

    pub async fn stop(&mut self, drain_time: Duration) {
        self.process.signal(Signal::TERM);
        // A frozen process cannot obey until it is woken.
        self.process.signal(Signal::CONT);
        let child = &mut self.process.child;
        if timeout(drain_time + STOP_GRACE, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
    }
}

impl Launch {
    async fn spawn(&self) -> Result<(Process, SocketAddr), Error> {
        let binary = format!("baton-{}", self.role);
        let program = std::env::current_exe().unwrap_or_default().with_file_name(&binary);
        let mut child = Command::new(&program)
            .args(&self.arguments)
            .args([format!("--port={}", self.port), format!("--supervisor={}", std::process::id())])
            // The token goes in the environment, since any user of the machine can read arguments.
            .env("BATON_CLUSTER_TOKEN", &self.token)
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C then reaches only the supervisor, which stops the others in order.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .map_err(|source| Error::Spawn { program, source })?;
        let output = child.stdout.take();
        let log = tokio::spawn(relay(child.stderr.take(), binary));
        let mut process = Process { child, log };

        let announced = timeout(LISTEN_TIMEOUT, async {
            let mut lines = BufReader::new(output?).lines();
            let address = lines.next_line().await.ok()??.strip_prefix(LISTENING_ON)?.parse().ok();
            // UCX logs to standard output.
            let serving = self.serving.clone();
            tokio::spawn(async move {
                while let Ok(Some(line)) = lines.next_line().await {
                    if line == SERVING { serving.notify_one() } else { log_line(&line) }
                }
            });
            address
        });
        let reason = match announced.await {
            Ok(Some(address)) => return Ok((process, address)),
            Ok(None) => timeout(STOP_GRACE, process.exit()).await.ok(),
            Err(_) => None,
        };
        let reason = reason.unwrap_or_else(|| "it did not say where it listens".into());
        Err(Error::DidNotStart { name: self.name.clone(), reason })
    }
}

impl Process {
    fn signal(&self, signal: Signal) {
        if let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process(pid, signal);
        }
    }

    /// Waits for the process to end, and says why it did. Once it has returned, it must not be
    /// called again.
    async fn exit(&mut self) -> String {
        let status = self.child.wait().await.map_or_else(|e| e.to_string(), |end| end.to_string());
        (&mut self.log).await.ok().flatten().unwrap_or(status)
    }
}

/// Copies a child's log to ours, and returns its fatal error instead of printing it, since several
/// children often have the same one.
async fn relay(log: Option<ChildStderr>, binary: String) -> Option<String> {
    let mut lines = BufReader::new(log?).split(b'\n');
    let prefix = binary + ": ";
    let mut failure = None;
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        match line.strip_prefix(&prefix) {
            Some(reason) => failure = Some(reason.to_owned()),
            None => log_line(&line),
        }
    }
    failure
}

/// One write, so that nothing else lands in the middle of the line.
fn log_line(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}
