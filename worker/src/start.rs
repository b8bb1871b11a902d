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
    Blueprint, Cores, Dependencies, Engine, LoadError, Options, Speculation, Target, Tasks,
};
use baton_kernels::{CacheDtype, Gpus, Split};
use baton_proto::{CredentialsError, Role};
use baton_service::{
    Dtype, Files, GpuDirect, LoadFormat, Metrics, ModelError, ServiceError, Settings, Sourced,
    Speculate, TlsError, systemd,
};
use baton_transfer::{
    DataPlane, DataPlaneError, Environment, Identity, NetworkScope, Ucx,
    audit::{AuditLog, Side},
    room::LocalPeer,
};

use crate::{Worker, journal::BackgroundJournal, mapping, tiers};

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
    DataPlane(#[from] DataPlaneError),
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
    #[error("it has left service, as {0}")]
    Faulty(String),
}

impl Worker {
    pub(crate) fn start(
        mut settings: Sourced,
        role: Role,
        address: SocketAddr,
    ) -> Result<(Self, Tasks), StartError> {
        let scope =
            if address.ip().is_loopback() { NetworkScope::ThisHost } else { NetworkScope::Network };
        let has_rooms = role == Role::Prefill || settings.cluster.prefill > 0;
        // Before CUDA, which starts threads.
        let environment = has_rooms.then(|| Environment::prepare(scope)).transpose()?;
        let mut options = options(&settings, role)?;
        settings.settle("chunk-tokens", options.chunk_tokens);
        let gpus = match &options.target {
            Target::Cuda(gpus) => Some(gpus.clone()),
            Target::Cpu { .. } => None,
        };
        // A CUDA-aware UCX works in whatever context its calling thread has.
        let bind_gpu = move || gpus.iter().try_for_each(Gpus::bind_first);
        bind_gpu()?;
        let ucx = environment.map(Ucx::start_in).transpose()?;
        let ucx_version = ucx.as_ref().map(Ucx::version_text);
        let mut direct = false;
        if let (Target::Cuda(gpus), Some(ucx)) = (&options.target, &ucx) {
            match crate::reason_to_stage(settings.compute.gpudirect, options.split, gpus, ucx)? {
                Some(why) => {
                    tracing::info!("rooms are staged in host memory, as {why}");
                    options.is_staged = true;
                }
                None => direct = true,
            }
        }
        let staged = options.is_staged;
        let credentials = settings.security.credentials()?;
        let id = settings.process.worker_id.clone().unwrap_or_else(|| {
            let system = rustix::system::uname();
            format!("{}-{}-{}", role.name(), system.nodename().to_string_lossy(), address.port())
        });
        let metrics = Metrics::install(&[("role", role.name()), ("worker", &id)])?;
        let folder = settings.process.state_dir().join("audit");
        let side = if role == Role::Prefill { Side::Sender } else { Side::Receiver };
        let audit = AuditLog::open(
            folder.clone(),
            side,
            settings.process.audit_mb.get().saturating_mul(1 << 20),
        )
        .map_err(|source| StartError::Audit { folder, source })?;
        let audit = Arc::new(audit);
        let identity = Identity::of_this_process(id.clone());
        let (tiers, on_damage) =
            (tiers::open(&settings, &id)?, tiers::reporter(audit.clone(), side, identity.clone()));

        let cores = shared_cores(&settings, &options.target, role)?;

        expect_rare_events(&metrics, role);
        systemd::status("finding the model");
        let model = settings.model.find(Files::All)?;
        if options.dummy_weights {
            tracing::warn!(
                "{id} has random weights (--load-format dummy): its replies mean nothing"
            );
        }
        if !options.self_test {
            tracing::warn!("{id} starts without testing its kernels");
        }
        let blueprint = Blueprint::read(model.path(), options)?;
        settings.settle("speculate", blueprint.speculation().map_or("off", Speculation::name));
        systemd::status("testing the kernels");
        let provision = blueprint.provision()?;
        let bytes = provision.cache_bytes();
        let load = |data_plane| {
            let progress = &mut progress(&id);
            let dependencies = Dependencies { data_plane, tiers, cores, on_damage, progress };
            let (engine, tasks) = Engine::start(provision, dependencies)?;
            let kernels = &engine.device().kernels;
            let context = engine.bounds().max_context;
            tracing::info!(kernels, context, pages = engine.usage().total, "{id} is ready");
            Ok::<_, LoadError>((engine, tasks))
        };
        let start_data_plane = |mapping| {
            let bind_gpu = bind_gpu.clone();
            DataPlane::start_with(mapping, move || {
                bind_gpu()
                    .unwrap_or_else(|error| tracing::error!("the data plane has no card: {error}"))
            })
        };
        let ((engine, tasks), data_plane) = match ucx {
            None => (load(None)?, None),
            Some(ucx) if direct => {
                let (engine, tasks) = load(None)?;
                bind_gpu()?;
                let data_plane = start_data_plane(mapping::register(engine.cache(), ucx)?)?;
                ((engine, tasks), Some(data_plane))
            }
            Some(ucx) => {
                let data_plane = start_data_plane(ucx.allocate(bytes)?)?;
                (load(Some(mapping::memory_of(&data_plane)))?, Some(data_plane))
            }
        };

        let pools = engine.cache().layout().names().into_iter().map(String::from).collect();
        let journal = Arc::new(BackgroundJournal::start(audit).map_err(ServiceError::from)?);
        let local = LocalPeer { identity, pools, journal };
        let worker = Self {
            settings,
            model,
            engine,
            data_plane,
            staged,
            local,
            credentials,
            drain: Default::default(),
            doctor: Default::default(),
            role,
            ucx_version,
            peers: Default::default(),
            links: Default::default(),
            metrics,
        };
        Ok((worker, tasks))
    }
}

/// An operator who sets `--threads` has shared them out already.
fn shared_cores(
    settings: &Settings,
    target: &Target,
    role: Role,
) -> Result<Option<Arc<Cores>>, StartError> {
    let other = if role == Role::Prefill { Role::Decode } else { Role::Prefill };
    let folder = settings.process.state_dir().join("busy");
    let shares = matches!(target, Target::Cpu { .. }) && settings.compute.threads.is_none();
    if !shares {
        return Ok(None);
    }
    let cores = Cores::open(&folder, [role.name(), other.name()]);
    let mut cores = cores.map_err(|source| StartError::Cores { folder, source })?;
    cores.gap_per_prompt = Duration::from_millis(settings.scheduler.gap_per_prompt_ms.into());
    Ok(Some(cores.into()))
}

fn progress(id: &str) -> impl FnMut(f64) {
    let mut last_told = Instant::now();
    systemd::status("loading the weights");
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

pub fn speculation(speculate: Speculate) -> Option<Speculation> {
    match speculate {
        Speculate::Off => None,
        Speculate::Ngram => Some(Speculation::Ngram),
        Speculate::Mtp => Some(Speculation::Mtp),
        Speculate::Dspark => Some(Speculation::Dspark),
        Speculate::Auto => Some(Speculation::Auto),
    }
}

pub fn options(settings: &Settings, role: Role) -> Result<Options, StartError> {
    let layout = settings.compute.layout(role);
    let split = crate::split(layout);
    let target = crate::target(settings, layout)?;
    if matches!(target, Target::Cuda(_))
        && split != Split::Tensor
        && settings.compute.gpudirect == GpuDirect::On
    {
        return Err(StartError::Unsupported(
            "--gpudirect on needs a tp layout; the others stage their rooms",
        ));
    }
    let chunk_tokens = match settings.scheduler.chunk_tokens {
        Some(given) => given as usize,
        None => target.default_chunk_tokens()?,
    };
    // A model's own drafter changes the fingerprint, and any drafter costs a GPU its second step in
    // flight.
    let default_speculate =
        if matches!(target, Target::Cpu { .. }) { Speculate::Ngram } else { Speculate::Off };
    Ok(Options {
        target,
        split,
        sum_parts: settings.compute.sum_parts(),
        dummy_weights: settings.model.load_format == LoadFormat::Dummy,
        cache_dtype: cache_dtype(settings.kv_cache.cache_dtype),
        index_dtype: cache_dtype(settings.kv_cache.index_dtype()),
        cache_tokens: settings.kv_cache.cache_tokens.map(NonZeroUsize::get),
        max_context: settings.model.max_context.map(NonZeroUsize::get),
        chunk_tokens,
        is_staged: false,
        decodes: role == Role::Decode,
        max_running: settings.scheduler.max_running.into(),
        max_queued: settings.scheduler.max_queued.into(),
        speculation: speculation(settings.scheduler.speculate.unwrap_or(default_speculate)),
        snapshots: settings.cache_snapshots().into(),
        local_prefill_below: settings.scheduler.local_prefill_below,
        queue_timeout: Duration::from_secs(settings.scheduler.queue_seconds.into()),
        blank_byte: if settings.kv_cache.poison_pages { 0xFF } else { 0 },
        self_test: !settings.compute.skip_self_test,
        digest_cache: Some(settings.process.state_dir().join("digests")),
        fetches_rows: false,
        layers: None,
        looped_ranks: None,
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
            Some(("reason", &["no_prefill_worker", "room_failed", "over_budget"])),
        );
        metrics.expect("baton_checksum_failures_total", None);
        metrics.expect("baton_fences_total", None);
        crate::rooms::count_matching_pages(0);
    }
}
