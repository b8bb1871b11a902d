//! From settings to a loaded worker.

use std::{
    io,
    net::SocketAddr,
    num::NonZeroUsize,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use baton_engine::{
    Blueprint, CacheDtype, Cores, Engine, LoadError, Options, Speculation, Surroundings, Target,
};
use baton_proto::{CredentialsError, Role};
use baton_service::{
    Dtype, Files, GpuDirect, Metrics, ModelError, ModelFolder, ServiceError, Settings, Sourced,
    Speculate, TlsError, systemd,
};
use baton_transfer::{Identity, Link, LinkError, Reach, Ucx, audit::AuditLog, room::Station};

use crate::{Worker, mapping, tiers};

const PROGRESS_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Service(#[from] ServiceError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Backend(#[from] baton_kernels::BackendError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Credentials(#[from] CredentialsError),
    #[error("cannot keep the audit log in {folder}: {source}; choose another --state-dir")]
    Audit { folder: PathBuf, source: io::Error },
    #[error("cannot keep the disk cache in {folder}: {source}")]
    DiskCache { folder: PathBuf, source: io::Error },
    #[error("cannot share the cores through {folder}: {source}; set --threads")]
    Cores { folder: PathBuf, source: io::Error },
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("the server failed: {0}")]
    Serve(#[from] tonic::transport::Error),
    #[error("the step loop has died")]
    EngineDied,
}

impl Worker {
    pub(crate) fn start(
        settings: Sourced,
        role: Role,
        address: SocketAddr,
    ) -> Result<Self, StartError> {
        let reach = if address.ip().is_loopback() { Reach::ThisHost } else { Reach::Network };
        let has_rooms = role == Role::Prefill || settings.prefill > 0;
        // Before CUDA, which starts threads.
        let ucx = has_rooms.then(|| Ucx::start(reach)).transpose()?;
        let options = options(&settings)?;
        let direct = match (&options.target, &ucx, settings.gpudirect) {
            (Target::Cuda(cards), Some(ucx), GpuDirect::Auto) => {
                ucx.reaches_cuda_memory() && cards.have_gpudirect()?
            }
            (Target::Cuda(_), Some(_), GpuDirect::On) => true,
            _ => false,
        };
        let staged = has_rooms && !direct && matches!(options.target, Target::Cuda(_));
        let credentials = settings.credentials()?;
        let id = settings.worker_id.clone().unwrap_or_else(|| {
            let system = rustix::system::uname();
            format!("{}-{}-{}", role.name(), system.nodename().to_string_lossy(), address.port())
        });
        let metrics = Metrics::install(&[("role", role.name()), ("worker", &id)])?;
        let folder = settings.state_dir().join("audit");
        let audit = AuditLog::open(folder.clone(), settings.audit_mb.get().saturating_mul(1 << 20))
            .map_err(|source| StartError::Audit { folder, source })?;
        let (audit, identity) = (Arc::new(audit), Identity::of_this_process(id.clone()));
        let (tiers, on_damage) =
            (tiers::open(&settings, &id)?, tiers::reporter(audit.clone(), role, identity.clone()));

        let cores = shared_cores(&settings, &options.target, role)?;

        expect_rare_events(&metrics, role);
        systemd::status("finding the model");
        let model = ModelFolder::find(&settings.model, Files::All)?;
        let blueprint = Blueprint::read(model.path(), options)?;
        let model_digest = model.digest()?;
        let bytes = blueprint.cache_bytes();
        let load = |link| {
            let engine = Engine::start(
                blueprint,
                Surroundings { link, tiers, cores, on_damage, progress: &mut progress(&id) },
            )?;
            let (kernels, context) = (&engine.device().kernels, engine.max_context());
            tracing::info!(kernels, context, pages = engine.pool().usage().total, "{id} is ready");
            Ok::<_, LoadError>(engine)
        };
        let (engine, link) = match ucx {
            None => (load(None)?, None),
            Some(ucx) if direct => {
                let engine = load(None)?;
                let link = mapping::link_on(engine.pool(), ucx)?;
                (engine, Some(link))
            }
            Some(ucx) => {
                let link = Link::start(ucx.allocate(bytes)?)?;
                (load(Some(mapping::memory_of(&link)))?, Some(link))
            }
        };

        let pools = engine.pool().layout().names().into_iter().map(String::from).collect();
        let station = Station { identity, pools, journal: audit };
        Ok(Self {
            settings,
            model,
            engine,
            link,
            staged,
            station,
            credentials,
            drain: Default::default(),
            role,
            model_digest,
            metrics,
        })
    }
}

/// An operator who sets `--threads` has shared them out already.
fn shared_cores(
    settings: &Settings,
    target: &Target,
    role: Role,
) -> Result<Option<Arc<Cores>>, StartError> {
    let other = if role == Role::Prefill { Role::Decode } else { Role::Prefill };
    let (folder, shares) = (
        settings.state_dir().join("busy"),
        matches!(target, Target::Cpu { .. }) && settings.threads.is_none(),
    );
    let cores = shares.then(|| Cores::open(&folder, [role.name(), other.name()]).map(Arc::new));
    cores.transpose().map_err(|source| StartError::Cores { folder, source })
}

fn progress(id: &str) -> impl FnMut(f64) {
    let mut last_told = Instant::now();
    systemd::status("testing the kernels and loading the weights");
    move |done| {
        if last_told.elapsed() > PROGRESS_EVERY {
            tracing::info!("{id} has loaded {:.0}% of the weights", done * 100.0);
            systemd::status(&format!("loaded {:.0}% of the weights", done * 100.0));
            last_told = Instant::now();
        }
    }
}

pub fn cache_dtype(dtype: Dtype) -> CacheDtype {
    match dtype {
        Dtype::F32 => CacheDtype::F32,
        Dtype::Bf16 => CacheDtype::Bf16,
        Dtype::Fp8 => CacheDtype::Fp8,
    }
}

pub fn options(settings: &Settings) -> Result<Options, StartError> {
    Ok(Options {
        target: crate::target(settings)?,
        cache_dtype: cache_dtype(settings.cache_dtype),
        index_dtype: cache_dtype(settings.index_dtype()),
        cache_tokens: settings.cache_tokens.map(NonZeroUsize::get),
        max_context: settings.max_context.map(NonZeroUsize::get),
        chunk_tokens: settings.chunk_tokens as usize,
        max_running: settings.max_running.into(),
        max_queued: settings.max_queued.into(),
        speculation: match settings.speculate {
            Speculate::Off => None,
            Speculate::Ngram => Some(Speculation::Ngram),
            Speculate::Mtp => Some(Speculation::Mtp),
        },
        snapshots: settings.cache_snapshots().into(),
        queue_timeout: Duration::from_secs(settings.queue_seconds.into()),
        blank_byte: if settings.poison_pages { 0xFF } else { 0 },
    })
}

fn expect_rare_events(metrics: &Metrics, role: Role) {
    metrics.expect("baton_cache_damage_total", Some(("tier", &["device", "host", "disk"])));
    metrics.expect("baton_cache_unwritten_total", Some(("tier", &["host", "disk"])));
    metrics.expect("baton_cache_hit_tokens_total", Some(("tier", &["device", "host", "disk"])));
    metrics.expect("baton_draft_tokens_total", None);
    metrics.expect("baton_draft_tokens_accepted_total", None);
    metrics.expect("baton_preemptions_total", None);
    if role == Role::Decode {
        metrics
            .expect("baton_rooms_total", Some(("outcome", &["verified", "repaired", "aborted"])));
        metrics.expect(
            "baton_local_prefills_total",
            Some(("reason", &["no_prefill_worker", "room_failed"])),
        );
        metrics.expect("baton_checksum_failures_total", None);
        metrics.expect("baton_fences_total", None);
    }
}
