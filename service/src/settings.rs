//! Every setting of every process. A process ignores those that are for another.

use std::{
    env,
    net::IpAddr,
    num::{NonZeroU64, NonZeroUsize},
    path::PathBuf,
    time::Duration,
};

use clap::{ArgAction, Args, ValueEnum, builder::NonEmptyStringValueParser, value_parser};

use crate::choices::*;

#[derive(Args, Clone)]
pub struct Settings {
    /// A TOML file whose keys are these flags' names
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// A Hugging Face id or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,

    /// Where the weights come from. `dummy` makes random ones from config.json alone, for measurements
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = LoadFormat::Auto)]
    pub load_format: LoadFormat,

    /// The model's name in the API [default: as --model]
    #[arg(long, value_name = "NAME")]
    pub served_model_name: Option<String>,

    /// Whether a model that can think does so when a request does not say
    #[arg(long, value_enum, default_value_t = Switch::On)]
    pub thinking: Switch,

    /// How hard it thinks when a request does not say
    #[arg(long, value_enum, value_name = "EFFORT", default_value_t = Effort::High)]
    pub reasoning_effort: Effort,

    /// The revision of DeepSeek-V4's prompt format [default: as the checkpoint says, or original]
    #[arg(long, value_enum, value_name = "REVISION")]
    pub v4_revision: Option<Revision>,

    /// A Jinja template to use instead of the model's own. DeepSeek-V4 takes none
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,

    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub host: IpAddr,

    /// 0 takes a free port [default: 30001 for the router, 30002 for prefill, 30003 for decode]
    #[arg(long)]
    pub port: Option<u16>,

    /// The key that clients must send. It is needed beyond loopback
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,

    /// The key for routes that change the cluster [default: --api-key on loopback, and else they are refused]
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub admin_key: Option<String>,

    /// The secret between the router and the workers. Workers need it beyond loopback
    #[arg(long, value_name = "TOKEN", value_parser = NonEmptyStringValueParser::new())]
    pub cluster_token: Option<String>,

    /// The certificate chain, in PEM, with which the router serves HTTPS
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,

    /// The private key of --tls-cert
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,

    /// This process's certificate for mutual TLS on gRPC. It must have the DNS name baton
    #[arg(long, value_name = "FILE")]
    pub cluster_tls_cert: Option<PathBuf>,

    /// The private key of --cluster-tls-cert
    #[arg(long, value_name = "FILE")]
    pub cluster_tls_key: Option<PathBuf>,

    /// The authority that signed the certificates of all the cluster's processes
    #[arg(long, value_name = "FILE")]
    pub cluster_tls_ca: Option<PathBuf>,

    /// Listen beyond loopback without a key or a token
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = false, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub no_auth: bool,

    /// How many prefill workers `baton up` starts. With 0, decode computes prompts itself
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(..=64))]
    pub prefill: u16,

    /// How many decode workers `baton up` starts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=64))]
    pub decode: u16,

    /// Where the router finds prefill workers. A DNS name stands for all its addresses
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    pub prefill_workers: Vec<String>,

    /// Where the router finds decode workers
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    pub decode_workers: Vec<String>,

    /// A worker's name in logs, metrics and the audit log [default: its role, host and port]
    #[arg(long, value_name = "NAME")]
    pub worker_id: Option<String>,

    /// What computes the model
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,

    /// How many ranks share one worker's model
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    pub tp: u16,

    /// The CUDA cards to use, one for each rank of each worker [default: the first ones]
    #[arg(long, value_name = "N,...", value_delimiter = ',', action = ArgAction::Set)]
    pub cards: Vec<u16>,

    /// Round activations to FP8 or FP4, for sm_120's faster tensor core instructions
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = false, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub block_scaled_mma: bool,

    /// Whether UCX is given a card's own memory, rather than a copy on the host
    #[arg(long, value_enum, value_name = "MODE", default_value_t = GpuDirect::Auto)]
    pub gpudirect: GpuDirect,

    /// Holds compiled CUDA kernels [default: STATE_DIR/kernels]
    #[arg(long, value_name = "FOLDER")]
    pub kernel_cache: Option<PathBuf>,

    /// Compute threads of each worker [default: one for each core, and half of them while the other role is busy]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// The format of cached keys and values
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = Dtype::Bf16)]
    pub cache_dtype: Dtype,

    /// The format of cached index keys [default: bf16, or f32 if the cache is f32]
    #[arg(long, value_enum, value_name = "FORMAT")]
    pub index_dtype: Option<Dtype>,

    /// Tokens in each worker's cache [default: what fits on its cards, or in an eighth of the memory]
    #[arg(long, value_name = "N")]
    pub cache_tokens: Option<NonZeroUsize>,

    /// The most tokens in a prompt and its reply [default: the model's own limit]
    #[arg(long, value_name = "N")]
    pub max_context: Option<NonZeroUsize>,

    /// The most prompt tokens in one step [default: 256 on a CPU; on a card, 4096 from 36 GiB, 2048 from 12, and else 512]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65536))]
    pub chunk_tokens: Option<u32>,

    /// The most requests that one worker computes at once
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u16).range(1..=4096))]
    pub max_running: u16,

    /// The most requests that may wait for each decode worker; more are answered 429
    #[arg(long, value_name = "N", default_value_t = 512)]
    pub max_queued: u16,

    /// How long a request may wait for pages
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    pub queue_seconds: u32,

    /// A worker whose step has lasted this long is unhealthy. On several cards it aborts them and stops
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = value_parser!(u32).range(2..))]
    pub stall_seconds: u32,

    /// How long a process that is told to stop lets its replies finish or move [default: 30, or 2 under baton up]
    #[arg(long, value_name = "N")]
    pub drain_seconds: Option<u32>,

    /// Decode computes a prompt itself if it lacks fewer tokens than this. 0 means never
    #[arg(long, value_name = "TOKENS", default_value_t = 8)]
    pub local_prefill_below: usize,

    /// Snapshots of a request's state that each worker's device keeps [default: twice --max-running]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(2..))]
    pub cache_snapshots: Option<u16>,

    /// Megabytes of host memory in which each worker keeps prefixes
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub host_cache_mb: u32,

    /// Megabytes of disk in which each worker keeps prefixes, under STATE_DIR/cache
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub disk_cache_mb: u32,

    /// How the router chooses among workers
    #[arg(long, value_enum, value_name = "POLICY", default_value_t = Placement::CacheAware)]
    pub placement: Placement,

    /// How replies are guessed ahead, which changes no token
    #[arg(long, value_name = "DRAFTER", default_value = "off")]
    pub speculate: Speculate,

    /// Holds the audit log and the disk cache [default: $XDG_STATE_HOME/baton, or ~/.local/state/baton]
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

    /// Fills new pages with NaN, so that a read of an unwritten row fails its request
    #[arg(long, hide = true, action = ArgAction::Set, default_value_t = false)]
    pub poison_pages: bool,

    /// Starts without testing the CUDA kernels, for an emulated card that executes nothing
    #[arg(long, hide = true, action = ArgAction::Set, default_value_t = false)]
    pub skip_self_test: bool,

    /// The process that started this one, and without which it stops
    #[arg(long, hide = true, value_name = "PID")]
    pub supervisor: Option<i32>,
}

impl Settings {
    /// Names whose values are never shown.
    pub(crate) const SECRETS: [&str; 3] = ["admin-key", "api-key", "cluster-token"];

    pub fn model_name(&self) -> &str {
        self.served_model_name.as_deref().unwrap_or(&self.model)
    }

    pub fn threads(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.threads.map_or_else(cores, usize::from)
    }

    pub fn index_dtype(&self) -> Dtype {
        self.index_dtype.unwrap_or(self.cache_dtype.of_index_keys())
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(default_state_dir)
    }

    pub fn drain_time(&self) -> Duration {
        Duration::from_secs(self.drain_seconds.unwrap_or(30).into())
    }

    pub fn cache_snapshots(&self) -> u16 {
        self.cache_snapshots.unwrap_or(2 * self.max_running)
    }

    pub fn kernel_cache(&self) -> PathBuf {
        self.kernel_cache.clone().unwrap_or_else(|| self.state_dir().join("kernels"))
    }

    /// The value in force of a setting whose default depends on others or on the machine.
    pub(crate) fn derived(&self, name: &str) -> Option<String> {
        match name {
            "served-model-name" => Some(self.model_name().into()),
            "threads" => Some(self.threads().to_string()),
            "index-dtype" => Some(self.index_dtype().to_possible_value()?.get_name().into()),
            "state-dir" => Some(self.state_dir().display().to_string()),
            "kernel-cache" => Some(self.kernel_cache().display().to_string()),
            "cache-snapshots" => Some(self.cache_snapshots().to_string()),
            "drain-seconds" => Some(self.drain_time().as_secs().to_string()),
            _ => None,
        }
    }
}

pub fn default_state_dir() -> PathBuf {
    let named = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty());
    let usual = || env::home_dir().unwrap_or_default().join(".local/state");
    named.map_or_else(usual, PathBuf::from).join("baton")
}
