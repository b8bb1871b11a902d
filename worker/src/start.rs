//! From settings to a loaded worker.

use std::{
    io,
    net::SocketAddr,
    num::NonZeroUsize,
    path::PathBuf,
    time::{Duration, Instant},
};

use baton_engine::{Blueprint, CacheDtype, Engine, HostMemory, LoadError, Options};
use baton_proto::{BadToken, ClusterToken, Role};
use baton_service::{
    Device, Dtype, Files, Metrics, ModelError, ModelFolder, ServiceError, Settings, Sourced,
};
use baton_transfer::{Identity, Link, LinkError, Reach, audit::AuditLog, room::Station};

use crate::Worker;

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
    Token(#[from] BadToken),
    #[error("cannot keep the audit log in {folder}: {source}; choose another --state-dir")]
    Audit { folder: PathBuf, source: io::Error },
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
        let options = options(&settings)?;
        let token = ClusterToken::new(settings.cluster_token.as_deref())?;
        let id = settings.worker_id.clone().unwrap_or_else(|| {
            let system = rustix::system::uname();
            format!("{}-{}-{}", role.name(), system.nodename().to_string_lossy(), address.port())
        });
        let metrics = Metrics::install(&[("role", role.name()), ("worker", &id)])?;
        let folder = settings.state_dir().join("audit");
        let audit = AuditLog::open(folder.clone(), settings.audit_mb.get().saturating_mul(1 << 20))
            .map_err(|source| StartError::Audit { folder, source })?;

        let model = ModelFolder::find(&settings.model, Files::All)?;
        let blueprint = Blueprint::read(model.path(), options)?;
        let model_digest = model.digest()?;
        let reach = if address.ip().is_loopback() { Reach::ThisHost } else { Reach::Network };
        let has_rooms = role == Role::Prefill || settings.prefill > 0;
        let link = has_rooms.then(|| Link::start(blueprint.cache_bytes(), reach)).transpose()?;
        let memory = match &link {
            Some(link) => crate::mapping::memory_of(link),
            None => HostMemory::private(blueprint.cache_bytes()).map_err(LoadError::from)?,
        };
        let engine = load(blueprint, memory, &id)?;

        let pools = engine.pool().layout().names().into_iter().map(String::from).collect();
        let identity = Identity::of_this_process(id);
        let station = Station { identity, pools, journal: Box::new(audit) };
        Ok(Self { settings, model, engine, link, station, token, role, model_digest, metrics })
    }
}

fn load(blueprint: Blueprint, memory: HostMemory, id: &str) -> Result<Engine, LoadError> {
    let (total, mut last_told) = (blueprint.checkpoint_bytes().max(1), Instant::now());
    let engine = Engine::start(blueprint, memory, &mut |done| {
        if last_told.elapsed() > PROGRESS_EVERY {
            tracing::info!("{id} has loaded {}% of the weights", done * 100 / total);
            last_told = Instant::now();
        }
    })?;
    let (kernels, context) = (engine.device().kernels, engine.max_context());
    tracing::info!(kernels, context, pages = engine.pool().usage().total, "{id} is ready");
    Ok(engine)
}

pub fn check_device(device: Device) -> Result<(), StartError> {
    match device {
        Device::Auto | Device::Cpu => Ok(()),
        Device::Cuda => {
            Err(StartError::Unsupported("--device cuda: this build has no CUDA backend"))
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

fn options(settings: &Settings) -> Result<Options, StartError> {
    check_device(settings.device)?;
    if settings.tp.get() > 1 {
        return Err(StartError::Unsupported("--tp must be 1: this build does not split a model"));
    }
    Ok(Options {
        threads: settings.threads(),
        cache_dtype: cache_dtype(settings.cache_dtype),
        index_dtype: cache_dtype(settings.index_dtype()),
        cache_tokens: settings.cache_tokens.map(NonZeroUsize::get),
        max_context: settings.max_context.map(NonZeroUsize::get),
        chunk_tokens: settings.chunk_tokens as usize,
        max_running: settings.max_running.into(),
        max_queued: settings.max_queued.into(),
        queue_timeout: Duration::from_secs(settings.queue_seconds.into()),
        blank_byte: if settings.poison_pages { 0xFF } else { 0 },
    })
}
