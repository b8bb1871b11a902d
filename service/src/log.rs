//! The log, whose level can change while the process runs.

use std::{io, sync::OnceLock};

use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::{
    Layer, Registry, filter::Targets, fmt, layer::SubscriberExt, reload, util::SubscriberInitExt,
};

use crate::{Settings, choices::LogFormat};

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// Libraries stay at `info`: below that they would drown Baton's own lines, and may show requests.
fn targets(level: Level) -> Targets {
    Targets::new().with_default(level.min(Level::INFO)).with_target("baton", level)
}

pub fn start(settings: &Settings) {
    let (filter, handle) = reload::Layer::new(targets(settings.process.log_level));
    let lines = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let lines = match settings.process.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).init();
    let _ = FILTER.set(handle);
}

pub fn set_log_level(level: Level) {
    if let Some(filter) = FILTER.get() {
        let _ = filter.reload(targets(level));
    }
    tracing::warn!("the log level is now {level}");
}

pub fn level() -> Option<Level> {
    let own =
        |targets: &Targets| targets.iter().next().map_or(LevelFilter::OFF, |(_, level)| level);
    FILTER.get()?.with_current(own).ok()?.into_level()
}
