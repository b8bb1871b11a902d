//! `baton doctor`: checks what a cluster with these settings needs of this host, and changes nothing.

use std::{
    fmt::Display,
    io::{self, Write},
    net::{SocketAddr, TcpListener},
    path::Path,
};

use baton_engine::{Blueprint, Options, Target};
use baton_kernels::{Backend, Cuda};
use baton_service::{ModelFolder, ROUTER_PORT, Sourced};
use baton_transfer::{Reach, Ucx};
use rustix::{fs::Access, process::Resource};

use crate::printable;

const GB: f64 = 1e9;

enum Verdict {
    Fine(String),
    /// What is amiss, and how to mend it.
    Doubtful(String, &'static str),
    Broken(String, &'static str),
}

use Verdict::{Broken, Doubtful, Fine};

#[derive(Debug, thiserror::Error)]
#[error("{0} of the checks failed")]
pub struct Failed(usize);

fn broken<E: Display>(remedy: &'static str) -> impl Fn(E) -> Verdict {
    move |error| Broken(error.to_string(), remedy)
}

pub fn run(settings: Sourced) -> Result<(), Failed> {
    let mut failures = 0;
    let mut tell = |subject: &str, verdict: Result<Verdict, Verdict>| {
        let (mark, finding, remedy) = match verdict.unwrap_or_else(|verdict| verdict) {
            Fine(finding) => ("ok", finding, None),
            Doubtful(finding, remedy) => ("warn", finding, Some(remedy)),
            Broken(finding, remedy) => ("FAIL", finding, Some(remedy)),
        };
        failures += usize::from(mark == "FAIL");
        let remedy =
            remedy.map(|remedy| format!("\n{:15}to mend it: {remedy}", "")).unwrap_or_default();
        let _ = writeln!(io::stdout(), "{mark:<5}{subject:<10}{}{remedy}", printable(&finding));
    };
    // UCX must start before any thread does.
    let reach = if settings.host.is_loopback() { Reach::ThisHost } else { Reach::Network };
    let resources = Ucx::start(reach).map(|ucx| ucx.resources());

    tell("config", config(&settings));
    tell("state", Ok(state(&settings.state_dir())));
    tell("ports", ports(&settings));
    let has_rdma =
        resources.iter().flatten().any(|name| name.contains("verbs") || name.contains("mlx5"));
    tell(
        "ucx",
        Ok(match resources {
            Ok(resources) => Fine(resources.join(", ")),
            Err(error) if settings.prefill == 0 => {
                Fine(format!("not needed with --prefill 0 ({error})"))
            }
            Err(error) => {
                Broken(error.to_string(), "install libucx0, and check UCX_TLS and UCX_NET_DEVICES")
            }
        }),
    );
    tell("memlock", Ok(memlock(has_rdma)));
    match baton_worker::options(&settings) {
        Ok(options) => {
            tell("driver", driver(&options.target));
            match model(&settings, options.clone()) {
                Ok((finding, weights, cache)) => {
                    tell("model", Ok(Fine(finding)));
                    tell("memory", memory(&settings, &options.target, weights, cache));
                }
                Err(verdict) => tell("model", Err(verdict)),
            }
        }
        Err(error) => {
            tell("driver", Err(broken("install NVIDIA's driver, or set --device cpu")(error)))
        }
    }
    if failures == 0 { Ok(()) } else { Err(Failed(failures)) }
}

fn config(settings: &Sourced) -> Result<Verdict, Verdict> {
    let remedy = "set all of a group of TLS settings, to PEM files that this user can read";
    settings.credentials().and(settings.public_tls()).map_err(broken(remedy))?;
    let stray = Sourced::stray_variables();
    if !stray.is_empty() {
        return Ok(Doubtful(stray.join("; "), "rename or unset the variable"));
    }
    let given =
        settings.effective().into_iter().filter(|setting| setting.source != "default").count();
    Ok(Fine(format!("{given} settings are given, and all are valid")))
}

fn state(folder: &Path) -> Verdict {
    let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    match rustix::fs::access(existing, Access::WRITE_OK) {
        Ok(()) if existing.is_dir() => Fine(format!("{} can be written", folder.display())),
        _ => Broken(
            format!("{} cannot be written", folder.display()),
            "run as its owner, or choose another --state-dir",
        ),
    }
}

fn ports(settings: &Sourced) -> Result<Verdict, Verdict> {
    let remedy = "stop what has the port, unless that is Baton itself, or change --port or --host";
    let listener = baton_service::bind(settings, ROUTER_PORT, ("api-key", &settings.api_key))
        .map_err(broken(remedy))?;
    let own = listener.local_addr().map_err(broken(remedy))?;
    let named = settings
        .prefill_workers
        .iter()
        .chain(&settings.decode_workers)
        .filter_map(|own| own.parse().ok());
    let is_taken = |address: &SocketAddr| {
        TcpListener::bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    Ok(match Vec::from_iter(named.filter(is_taken).map(|address| address.to_string())).join(", ") {
        taken if taken.is_empty() => Fine(format!("{own} is free")),
        taken => Doubtful(format!("something listens on the workers' {taken}"), remedy),
    })
}

fn memlock(has_rdma: bool) -> Verdict {
    match rustix::process::getrlimit(Resource::Memlock).current {
        None => Fine("unlimited".into()),
        Some(bytes) if !has_rdma => {
            Fine(format!("{} KiB, which is enough without RDMA", bytes >> 10))
        }
        Some(bytes) => Doubtful(
            format!("{} KiB, and RDMA locks the whole pool", bytes >> 10),
            "use Baton's systemd units, or set `ulimit -l unlimited`",
        ),
    }
}

fn driver(target: &Target) -> Result<Verdict, Verdict> {
    let Target::Cuda(cards) = target else { return Ok(Fine("the CPU is used".into())) };
    let ranks = Cuda::ranks(cards)
        .map_err(broken("install what it names, or change --cards, --tp or --device"))?;
    Ok(Fine(format!(
        "{} x {}; `baton selftest` checks the kernels",
        ranks.len(),
        ranks[0].device().kernels
    )))
}

/// With the bytes of each rank's weights and of its cache. It downloads no weights.
fn model(settings: &Sourced, options: Options) -> Result<(String, usize, usize), Verdict> {
    let remedy =
        "give --model a whole checkpoint's folder or its id on the hub, and settings that suit it";
    let scratch = tempfile::tempdir().map_err(broken("make the temporary folder writable"))?;
    let folder =
        ModelFolder::find_headers(&settings.model, scratch.path()).map_err(broken(remedy))?;
    let blueprint = Blueprint::read(folder.path(), options).map_err(broken(remedy))?;
    let weights = blueprint.model_bytes().map_err(broken(remedy))?;
    let finding = format!(
        "{} has every tensor; the pool holds {} tokens",
        settings.model,
        blueprint.cache_tokens()
    );
    Ok((finding, weights, blueprint.cache_bytes()))
}

fn memory(
    settings: &Sourced,
    target: &Target,
    weights: usize,
    cache: usize,
) -> Result<Verdict, Verdict> {
    let remedy =
        "lower --cache-tokens or --host-cache-mb, run fewer workers here, or raise --tp on cards";
    let on_host = match target {
        Target::Cpu { ranks, .. } => ranks * (weights + cache),
        Target::Cuda(cards) if weights + cache > cards.free_bytes().map_err(broken(remedy))? => {
            return Err(Broken(
                format!(
                    "each card needs {:.1} GB, and has less free",
                    (weights + cache) as f64 / GB
                ),
                remedy,
            ));
        }
        Target::Cuda(_) => cache,
    };
    let each = on_host as f64 + f64::from(settings.host_cache_mb) * f64::from(1 << 20);
    let (workers, total) =
        (f64::from(settings.prefill + settings.decode), baton_engine::host_memory_bytes() as f64);
    let finding = format!(
        "{workers} workers need up to {:.1} GB of the host's {:.1}",
        workers * each / GB,
        total / GB
    );
    Ok(if workers * each <= total { Fine(finding) } else { Broken(finding, remedy) })
}
