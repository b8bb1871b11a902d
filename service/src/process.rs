//! How a process starts, listens and ends.

use std::{
    env,
    fmt::Display,
    io::{self, Write},
    net::{SocketAddr, TcpListener},
    process::ExitCode,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use clap::Command;
use rustix::process::{Pid, Resource, Rlimit, Signal};
use tokio::{
    runtime::Runtime,
    signal::unix::{self, SignalKind, signal},
};

use crate::{Settings, SettingsError, Sourced};

pub const ROUTER_PORT: u16 = 30001;
pub const PREFILL_PORT: u16 = 30002;
pub const DECODE_PORT: u16 = 30003;
/// Starts the first line that a daemon prints on standard output. Its address follows.
pub const LISTENING_ON: &str = "listening on ";
/// The line that a router prints there for its supervisor, when the cluster is first healthy.
pub const SERVING: &str = "serving";
/// Connections that may wait to be accepted. The standard library's 128 is less than one burst.
const BACKLOG: i32 = 4096;

/// Until [`termination`] takes the signals over, one that asks the process to stop ends it at once.
static IS_STARTING: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));

#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    #[error("cannot listen on {address}: {source}; choose another with --port or --host")]
    Listen { address: SocketAddr, source: io::Error },
    #[error("{address} is reachable from other hosts: set --{secret}, or else --no-auth")]
    Unguarded { address: SocketAddr, secret: &'static str },
    #[error("cannot set the process up: {0}")]
    System(#[from] io::Error),
}

/// Reads the settings, starts the log and runs `main`. A failure becomes one line and status 1.
///
/// `skipped` is the number of subcommands before the flags.
pub fn run<E: Display>(
    command: Command,
    skipped: usize,
    main: impl FnOnce(Sourced) -> Result<(), E>,
) -> ExitCode {
    let name = command.get_name().to_owned();
    let arguments: Vec<_> = env::args_os().skip(skipped).collect();
    let result = match Sourced::parse(command.bin_name(&name), &arguments) {
        Ok(settings) if !prepare(&settings) => return ExitCode::FAILURE,
        Ok(settings) => main(settings).map_err(|error| error.to_string()),
        Err(SettingsError::Usage(usage)) => usage.exit(),
        Err(error) => Err(error.to_string()),
    };
    crate::log::flush();
    result.map_or_else(
        |error| {
            // The line is written in one call, so that a supervisor that stops this process now
            // cannot get half of it.
            let _ = io::stderr().write_all(format!("{name}: {error}\n").as_bytes());
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Starts the log and sets the process's limits and signals. Returns false if its supervisor has
/// already gone.
fn prepare(settings: &Settings) -> bool {
    crate::log::start(settings);
    crate::failpoints::enable(&settings.process);

    // Each client takes a descriptor, and the usual soft limit is 1,024.
    let Rlimit { maximum, .. } = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    // A container's first process ignores every signal that it has no handler for.
    if rustix::process::getpid().is_init() {
        for signal in [Signal::INT, Signal::TERM].map(Signal::as_raw) {
            let starting = IS_STARTING.clone();
            let _ =
                signal_hook::flag::register_conditional_shutdown(signal, 128 + signal, starting);
        }
    }

    let Some(supervisor) = settings.process.supervisor else {
        for stray in Sourced::stray_variables() {
            tracing::warn!("{stray}");
        }
        return true;
    };
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).is_ok()
        && Pid::as_raw(rustix::process::getppid()) == supervisor
}

/// Takes the daemon's port and says which it is.
pub fn listen(
    settings: &Settings,
    default_port: u16,
    secret: (&'static str, bool),
) -> Result<TcpListener, ServiceError> {
    let listener = bind(settings, default_port, secret)?;
    let _ = writeln!(io::stdout(), "{LISTENING_ON}{}", listener.local_addr()?);
    Ok(listener)
}

/// `secret` is the setting that guards the port, by its name and whether it is set.
pub fn bind(
    settings: &Settings,
    default_port: u16,
    secret: (&'static str, bool),
) -> Result<TcpListener, ServiceError> {
    let address =
        SocketAddr::new(settings.process.host, settings.process.port.unwrap_or(default_port));
    if !address.ip().is_loopback() && !secret.1 && !settings.security.no_auth {
        return Err(ServiceError::Unguarded { address, secret: secret.0 });
    }
    let listener =
        crate::systemd::kept_listener(address).map_or_else(|| TcpListener::bind(address), Ok);
    let listener = listener.map_err(|source| ServiceError::Listen { address, source })?;
    rustix::net::listen(&listener, BACKLOG).map_err(io::Error::from)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub fn runtime(threads: usize) -> Result<Runtime, ServiceError> {
    crate::log::stop_blocking();
    Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?)
}

/// Catches SIGHUP from now on.
pub fn hangups() -> Result<unix::Signal, ServiceError> {
    Ok(signal(SignalKind::hangup())?)
}

/// Catches SIGINT and SIGTERM from now on, and resolves at the first of them.
pub fn termination() -> Result<impl Future<Output = ()>, ServiceError> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    IS_STARTING.store(false, Ordering::SeqCst);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
