//! What every process has: an address, a state folder, logs and a way to stop.

use std::{env, net::IpAddr, num::NonZeroU64, path::PathBuf, time::Duration};

use clap::{ArgAction, Args};

use crate::choices::LogFormat;

#[derive(Args, Clone)]
#[command(next_help_heading = "Every process")]
pub struct ProcessSettings {
    /// A TOML file whose keys are these flags' names
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub host: IpAddr,

    /// 0 takes a free port [default: 30001 for the router, 30002 for prefill, 30003 for decode]
    #[arg(long)]
    pub port: Option<u16>,

    /// A worker's name in logs, metrics and the audit log [default: its role, host and port]
    #[arg(long, value_name = "NAME")]
    pub worker_id: Option<String>,

    /// How long a process that is told to stop lets its replies finish or move [default: 30, or 2
    /// under baton up]
    #[arg(long, value_name = "N")]
    pub drain_seconds: Option<u32>,

    /// Holds the logs, the captures and the disk cache [default: $XDG_STATE_HOME/baton, or
    /// ~/.local/state/baton]
    #[arg(long, value_name = "FOLDER")]
    pub state_dir: Option<PathBuf>,

    /// The oldest audit logs are removed once their folder is larger than this
    #[arg(long, value_name = "N", default_value = "1024")]
    pub audit_mb: NonZeroU64,

    /// One of error, warn, info, debug and trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: tracing::Level,

    /// How each line of the log is written
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,

    /// Where spans go, by OTLP: over gRPC, or over HTTP if the URL has a path or port 4318
    #[arg(long, value_name = "URL", value_parser = crate::spans::parse_endpoint)]
    pub otlp_endpoint: Option<url::Url>,

    /// Lets a test pause the worker through named pipes under STATE_DIR/failpoints
    #[arg(long, hide = true, action = ArgAction::Set, default_value_t = false)]
    pub failpoints: bool,

    /// The process that started this one, and without which it stops
    #[arg(long, hide = true, value_name = "PID")]
    pub supervisor: Option<i32>,
}

impl ProcessSettings {
    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(default_state_dir)
    }

    pub fn drain_time(&self) -> Duration {
        Duration::from_secs(self.drain_seconds.unwrap_or(30).into())
    }
}

pub fn default_state_dir() -> PathBuf {
    let named = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty());
    let usual = || env::home_dir().unwrap_or_default().join(".local/state");
    named.map_or_else(usual, PathBuf::from).join("baton")
}
