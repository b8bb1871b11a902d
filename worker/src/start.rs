//! From settings to a loaded worker.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use baton_engine::{Blueprint, Cores, Dependencies, Engine, LoadError, Speculation, Target, Tasks};
use baton_kernels::Gpus;
use baton_proto::Role;
use baton_service::{Files, Metrics, ServiceError, Settings, Sourced, systemd};
use baton_transfer::{
    DataPlane, Environment, Identity, NetworkScope, Ucx,
    audit::{AuditLog, Side},
    room::LocalPeer,
};

use crate::{Worker, WorkerError, journal::BackgroundJournal, mapping, options, tiers};

const PROGRESS_EVERY: Duration = Duration::from_secs(2);

impl Worker {
    pub(crate) fn start(
        mut settings: Sourced,
        role: Role,
        address: SocketAddr,
    ) -> Result<(Self, Tasks), WorkerError> {
        let scope = NetworkScope::of(address.ip());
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
        .map_err(|source| WorkerError::Audit { folder, source })?;
        let journal = Arc::new(BackgroundJournal::start(audit).map_err(ServiceError::from)?);
        let identity = Identity::of_this_process(id.clone());
        let tiers = tiers::open(&settings, &id)?;
        let on_damage = tiers::reporter(journal.clone(), side, identity.clone());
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
) -> Result<Option<Arc<Cores>>, WorkerError> {
    let other = if role == Role::Prefill { Role::Decode } else { Role::Prefill };
    let folder = settings.process.state_dir().join("busy");
    let shares = matches!(target, Target::Cpu { .. }) && settings.compute.threads.is_none();
    if !shares {
        return Ok(None);
    }
    let cores = Cores::open(&folder, [role.name(), other.name()]);
    let mut cores = cores.map_err(|source| WorkerError::Cores { folder, source })?;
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
