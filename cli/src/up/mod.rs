//! `baton up`: a router and its workers as processes on this machine.

mod daemon;
pub mod gpus;

use std::{
    ffi::OsString,
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use baton_service::{Files, LoadFormat, ModelError, ROUTER_PORT, ServiceError, Sourced};
use daemon::{Daemon, Launch};
use futures::future::{join_all, select_all};

/// The default of `--drain-seconds` here is short, since someone is usually waiting at the
/// terminal.
const DRAIN_SECONDS: u32 = 2;
const CHAT_EXAMPLE: &str = r#"{"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 64}"#;
const TOKEN_IDS_EXAMPLE: &str = r#"{"prompt": [10, 20, 30], "max_tokens": 16}"#;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Service(#[from] ServiceError),
    #[error(transparent)]
    Keys(#[from] baton_service::SettingsError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Backend(#[from] baton_kernels::BackendError),
    #[error(
        "the workers need {needed} CUDA cards, and there are {found}; see --prefill, --decode, their layouts or --tp, and --cards"
    )]
    TooFewGpus { needed: usize, found: usize },
    #[error("cannot run {program}, which must be beside `baton`: {source}")]
    Spawn { program: PathBuf, source: io::Error },
    #[error("{name} did not start: {reason}")]
    DidNotStart { name: String, reason: String },
    #[error("it starts its own workers; give --{0}-workers to baton-router instead")]
    OtherWorkers(&'static str),
}

pub fn run(settings: Sourced) -> Result<(), Error> {
    for (role, named) in [
        ("prefill", &settings.cluster.prefill_workers),
        ("decode", &settings.cluster.decode_workers),
    ] {
        if !named.is_empty() {
            return Err(Error::OtherWorkers(role));
        }
    }
    // A port that is taken is reported now, rather than after a download.
    drop(baton_service::bind(&settings, ROUTER_PORT, settings.security.api_guard())?);
    settings.security.keys.as_deref().map(baton_service::read_keys).transpose()?;
    let devices = gpus::assign(&settings)?;
    settings.model.find(Files::All)?;

    // Children are told to die with the thread that started them, so that must be this one.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(ServiceError::from)?;
    let result = runtime.block_on(async {
        let termination = baton_service::termination()?;
        let mut daemons = Vec::new();
        let result = tokio::select! {
            result = supervise(&settings, devices, &mut daemons) => result,
            () = termination => Ok(()),
        };
        // The router goes first, so that it does not report its workers lost.
        if let Some(mut last) = daemons.pop() {
            last.stop(settings.process.drain_time()).await;
        }
        join_all(daemons.iter_mut().map(|daemon| daemon.stop(settings.process.drain_time()))).await;
        result
    });
    runtime.shutdown_background();
    result
}

/// Returns only if the cluster cannot start.
async fn supervise(
    settings: &Sourced,
    devices: Vec<Vec<String>>,
    daemons: &mut Vec<Daemon>,
) -> Result<(), Error> {
    let token = settings.security.cluster_token.clone();
    let token = token.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
    let serving = Arc::new(tokio::sync::Notify::new());
    let launch = |role, name, mut flags: Vec<String>, port| {
        if settings.process.drain_seconds.is_none() {
            flags.push(format!("--drain-seconds={DRAIN_SECONDS}"));
        }
        // Our own flags come first, so that those added here override them.
        let inherited = std::env::args_os().skip(2);
        let arguments = inherited.chain(flags.into_iter().map(OsString::from)).collect();
        Daemon::start(Launch {
            role,
            name,
            arguments,
            port,
            token: token.clone(),
            serving: serving.clone(),
            passes_hangups: role == "router" && settings.security.keys.is_some(),
        })
    };

    let mut router_flags = Vec::new();
    let mut devices = devices.into_iter();
    for (role, count) in
        [("prefill", settings.cluster.prefill), ("decode", settings.cluster.decode)]
    {
        for name in (0..count).map(|number| format!("{role}-{number}")) {
            let mut flags = devices.next().unwrap_or_default();
            flags.extend(["--host=127.0.0.1".into(), format!("--worker-id={name}")]);
            let worker = launch(role, name, flags, 0).await?;
            router_flags.push(format!("--{role}-workers={}", worker.address));
            daemons.push(worker);
        }
    }
    let port = settings.process.port.unwrap_or(ROUTER_PORT);
    let router = launch("router", "router".into(), router_flags, port).await?;
    let scheme = if settings.security.tls_cert.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{}", reachable(router.address));
    daemons.push(router);

    let exits = select_all(daemons.iter_mut().map(|daemon| Box::pin(daemon.early_exit())));
    tokio::select! {
        (error, ..) = exits => return Err(error),
        () = serving.notified() => welcome(&url, settings),
    }
    join_all(daemons.iter_mut().map(Daemon::keep_alive)).await;
    Ok(())
}

pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}

fn welcome(url: &str, settings: &Sourced) {
    let (_, needs_key) = settings.security.api_guard();
    let key = if needs_key { " -H \"Authorization: Bearer $BATON_API_KEY\"" } else { "" };
    let (route, body) = match settings.model.load_format {
        LoadFormat::Auto => ("chat/completions", CHAT_EXAMPLE),
        LoadFormat::Dummy => ("completions", TOKEN_IDS_EXAMPLE),
    };
    let _ = writeln!(
        io::stdout(),
        "Baton is ready at {url}\nTry:\n  curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d '{body}'",
    );
}
