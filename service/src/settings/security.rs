//! The keys and certificates that guard the API and the gRPC between processes.

use std::path::PathBuf;

use clap::{ArgAction, Args, builder::NonEmptyStringValueParser};

#[derive(Args, Clone)]
#[command(next_help_heading = "Security")]
pub struct SecuritySettings {
    /// A key that clients must send; the flag may be repeated. This or --keys is needed beyond
    /// loopback
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Vec<String>,

    /// A TOML file of named keys, with their weights, priorities and limits. SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    pub keys: Option<PathBuf>,

    /// The key for routes that change the cluster [default: --api-key on loopback; beyond it, those
    /// routes are refused]
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub admin_key: Vec<String>,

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

    /// The web pages that may use the API, such as https://chat.example.com. `*` allows all
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',')]
    pub cors_origins: Vec<String>,

    /// Listen beyond loopback without a key or a token
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = false, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub no_auth: bool,
}

impl SecuritySettings {
    /// The setting that guards the router's port, and whether it or `--keys` is set.
    pub fn api_guard(&self) -> (&'static str, bool) {
        ("api-key", !self.api_key.is_empty() || self.keys.is_some())
    }
}
