//! `baton doctor`: checks what a cluster with these settings needs of this host, and changes
//! nothing.

use std::{
    fmt::Display,
    io::{self, Write},
    net::{SocketAddr, TcpListener},
    path::Path,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use baton_engine::{Blueprint, LoadError, Options, Provision, Target};
use baton_kernels::{Backend, Cuda, Finding, Gpus, SelfTest};
use baton_proto::Role;
use baton_service::{ROUTER_PORT, Sourced};
use baton_transfer::{NetworkScope, Ucx};
use rustix::{fs::Access, process::Resource};

use crate::printable;

const GB: f64 = 1e9;
const MEMORY_REMEDY: &str =
    "lower --cache-tokens or --host-cache-mb, run fewer workers here, or give each more GPUs";
const TEMPORARY_REMEDY: &str = "make the temporary folder writable";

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
    let mut report_check = |subject: &str, verdict: Result<Verdict, Verdict>| {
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
    let ucx = Ucx::start(NetworkScope::of(settings.process.host));

    report_check("config", config(&settings));
    report_check("state", Ok(state(&settings.process.state_dir())));
    report_check("ports", ports(&settings));
    report_check(
        "ucx",
        Ok(match &ucx {
            Ok(ucx) => Fine(format!("{} with {}", ucx.version_text(), ucx.resources().join(", "))),
            Err(error) if settings.cluster.prefill == 0 => {
                Fine(format!("not needed with --prefill 0 ({error})"))
            }
            Err(error) => {
                Broken(error.to_string(), "install libucx0, and check UCX_TLS and UCX_NET_DEVICES")
            }
        }),
    );
    report_check("memlock", Ok(memlock(ucx.as_ref().is_ok_and(Ucx::has_rdma))));
    let ucx = ucx.ok().filter(|_| settings.cluster.prefill > 0);
    if ucx.is_some() {
        report_check("put", put());
    }
    let roles =
        [(Role::Prefill, settings.cluster.prefill), (Role::Decode, settings.cluster.decode)];
    let mut host_bytes = Some(0.0);
    let mut table_bytes = 0.0;
    for (role, workers) in roles.into_iter().filter(|&(_, workers)| workers > 0) {
        let worker = format!("{} as {}", role.name(), settings.compute.layout(role));
        let checked = driver(&settings, role, ucx.as_ref()).map_err(|verdict| ("driver", verdict));
        let provision = checked.and_then(|(finding, options)| {
            report_check("driver", Ok(Fine(format!("{worker}: {finding}"))));
            model(&settings, options)
        });
        match provision {
            Ok(provision) => {
                let (name, tokens) = (&settings.model.id_or_folder, provision.cache_tokens());
                let finding = format!(
                    "{worker}: {name} has every tensor; the KV cache holds {tokens} tokens"
                );
                report_check("model", Ok(Fine(finding)));
                table_bytes = provision.host_table_bytes() as f64;
                let each = provision.host_bytes() as f64
                    + f64::from(settings.kv_cache.host_cache_mb) * f64::from(1 << 20);
                host_bytes = host_bytes.map(|sum| sum + f64::from(workers) * each);
            }
            Err((subject, verdict)) => {
                report_check(subject, Err(verdict));
                host_bytes = None;
                break;
            }
        }
    }
    if let Some(bytes) = host_bytes {
        report_check("memory", Ok(memory(bytes)));
        if table_bytes > 0.0 {
            report_check("tables", Ok(tables(table_bytes, bytes)));
        }
    }
    if host_bytes.is_some() {
        report_check("router", router());
        // With named workers, `baton up` is not what starts them.
        if settings.cluster.decode_workers.is_empty() {
            let remedy = "give the workers fewer cards, or run some on another host";
            if let Err(error) = crate::up::gpus::assign(&settings) {
                report_check("cards", Err(broken(remedy)(error)));
            }
        }
    }
    if failures == 0 { Ok(()) } else { Err(Failed(failures)) }
}

fn config(settings: &Sourced) -> Result<Verdict, Verdict> {
    let remedy = "set all of a group of TLS settings, to PEM files that this user can read";
    settings.security.credentials().and(settings.security.public_tls()).map_err(broken(remedy))?;
    let stray = Sourced::stray_variables();
    if !stray.is_empty() {
        return Ok(Doubtful(stray.join("; "), "rename or unset the variable"));
    }
    let given =
        settings.effective().into_iter().filter(|setting| setting.source != "default").count();
    Ok(Fine(format!("{given} settings are given, and all are valid")))
}

/// Only the router knows what it would refuse, so it is asked.
fn router() -> Result<Verdict, Verdict> {
    let program = std::env::current_exe().unwrap_or_default().with_file_name("baton-router");
    let mut router = Command::new(program);
    let ran = router.args(std::env::args_os().skip(2)).arg("--only-check=true").output();
    let ran = ran.map_err(broken("put baton-router beside baton"))?;
    if ran.status.success() {
        return Ok(Fine("its keys, its tokenizer and its chat format can be used".into()));
    }
    let log = String::from_utf8_lossy(&ran.stderr);
    let (_, reason) = log.split_once("baton-router: ").unwrap_or(("", &log));
    Err(Broken(reason.trim().into(), "change the setting or the file that it names"))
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
    let listener = baton_service::bind(settings, ROUTER_PORT, settings.security.api_guard())
        .map_err(broken(remedy))?;
    let own = listener.local_addr().map_err(broken(remedy))?;
    let named = settings
        .cluster
        .prefill_workers
        .iter()
        .chain(&settings.cluster.decode_workers)
        .filter_map(|own| own.parse().ok());
    let is_taken = |address: &SocketAddr| {
        TcpListener::bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    Ok(match Vec::from_iter(named.filter(is_taken).map(|address| address.to_string())).join(", ") {
        taken if taken.is_empty() => Fine(format!("{own} is free")),
        taken => Doubtful(format!("something listens on the workers' {taken}"), remedy),
    })
}

/// UCX can list a transport that then carries nothing.
fn put() -> Result<Verdict, Verdict> {
    let remedy =
        "check UCX_TLS and UCX_NET_DEVICES. UCX 1.20 cannot use TCP on lo, so take another version";
    let transport = crate::bench::transfer::try_a_room().map_err(broken(remedy))?;
    Ok(Fine(format!("a room between two processes was verified over {transport}")))
}

fn memlock(has_rdma: bool) -> Verdict {
    match rustix::process::getrlimit(Resource::Memlock).current {
        None => Fine("unlimited".into()),
        Some(bytes) if !has_rdma => {
            Fine(format!("{} KiB, which is enough without RDMA", bytes >> 10))
        }
        Some(bytes) => Doubtful(
            format!("{} KiB, and RDMA locks the whole KV cache", bytes >> 10),
            "use Baton's systemd units, or set `ulimit -l unlimited`",
        ),
    }
}

/// Checks the CUDA driver. With several GPUs, it also checks their exchange over NCCL.
fn driver(settings: &Sourced, role: Role, ucx: Option<&Ucx>) -> Result<(String, Options), Verdict> {
    let mut options = baton_worker::options(settings, role)
        .map_err(broken("install or mend NVIDIA's driver, or set --device cpu"))?;
    let Target::Cuda(gpus) = &options.target else {
        return Ok(("the CPU is used".into(), options));
    };
    let remedy = "do what it says, or change --cards, the layouts, --tp or --device";
    let scratch = tempfile::tempdir().map_err(broken(TEMPORARY_REMEDY))?;
    let gpus = Gpus { kernel_cache: scratch.path().into(), ..gpus.clone() };
    let mut ranks = Cuda::ranks(&gpus, options.split).map_err(broken(remedy))?;
    let is_wrong = AtomicBool::new(false);
    let report = |_, found: Finding| _ = is_wrong.fetch_or(!found.passed(), Ordering::Relaxed);
    SelfTest::of_exchange().on_gpus(&mut ranks, &report).map_err(broken(remedy))?;
    if is_wrong.into_inner() {
        let remedy = "turn off ACS and the IOMMU, or set NCCL_P2P_DISABLE=1";
        return Err(Broken("the cards' sum over NCCL is wrong".into(), remedy));
    }
    let staging = ucx.map(|ucx| {
        baton_worker::reason_to_stage(settings.compute.gpudirect, options.split, &gpus, ucx)
    });
    let staging = staging.transpose().map_err(broken(remedy))?.flatten();
    options.is_staged = staging.is_some();
    let staging = staging.map(|why| format!("; rooms are staged, as {why}")).unwrap_or_default();
    let count = ranks.len();
    let kernels = ranks[0].device().kernels;
    Ok((format!("{count} x {kernels}{staging}; `baton selftest` checks the kernels"), options))
}

/// Checks the model's config and tensor headers, and downloads no weights. A failure comes with the
/// name of its check.
fn model(settings: &Sourced, mut options: Options) -> Result<Provision, (&'static str, Verdict)> {
    let remedy =
        "give --model a whole checkpoint's folder or its id on the hub, and settings that suit it";
    let scratch =
        tempfile::tempdir().map_err(|error| ("model", broken(TEMPORARY_REMEDY)(error)))?;
    let folder = settings
        .model
        .source()
        .find_headers(settings.model.load_format, scratch.path())
        .map_err(|error| ("model", broken(remedy)(error)))?;
    if let Target::Cuda(gpus) = &mut options.target {
        gpus.kernel_cache = scratch.path().join("kernels");
    }
    let blueprint = Blueprint::read(folder.path(), Options { self_test: false, ..options });
    blueprint.and_then(Blueprint::provision).map_err(|error| match error {
        LoadError::GpuTooSmall { .. } | LoadError::CacheDoesNotFit { .. } => {
            ("memory", broken(MEMORY_REMEDY)(error))
        }
        _ => ("model", broken(remedy)(error)),
    })
}

fn memory(needed: f64) -> Verdict {
    let total = baton_engine::host_memory_bytes() as f64;
    let finding =
        format!("the workers need up to {:.1} GB of the host's {:.1}", needed / GB, total / GB);
    if needed <= total { Fine(finding) } else { Broken(finding, MEMORY_REMEDY) }
}

fn tables(wanted: f64, taken: f64) -> Verdict {
    let left = (baton_engine::host_memory_bytes() as f64 - taken).max(0.0);
    let finding = format!(
        "the model's tables want {:.1} GB of RAM, which the workers share, and {:.1} are left",
        wanted / GB,
        left / GB
    );
    let remedy = "add RAM, or keep the checkpoint on a fast disk, from which the rest is read";
    if wanted <= left { Fine(finding) } else { Doubtful(finding, remedy) }
}
