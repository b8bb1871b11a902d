//! The cache's lower tiers, from the settings, and what routers hear of it.

use std::{collections::HashMap, sync::Arc};

use baton_engine::{Change, Damage, Disk, Host, KvCache, Tiers};
use baton_proto::CacheChanges;
use baton_service::Settings;
use baton_transfer::{
    Identity,
    audit::{AuditLog, CacheDamage, Side},
};
use futures::{Stream, stream};
use tokio::sync::broadcast::{Receiver, error::TryRecvError};

use crate::{WorkerError, journal::BackgroundJournal};

const MOST_CHANGES_IN_A_MESSAGE: usize = 1 << 16;

pub fn open(settings: &Settings, worker: &str) -> Result<Tiers, WorkerError> {
    let [host, disk] = [settings.kv_cache.host_cache_mb, settings.kv_cache.disk_cache_mb]
        .map(|mb| u64::from(mb) << 20);
    let tiers =
        if host > 0 { Tiers::default().with_host(Host::default(), host) } else { Tiers::default() };
    if disk == 0 {
        return Ok(tiers);
    }
    let name = worker.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    let folder = settings.process.state_dir().join("cache").join(name);
    let store = Disk::open(&folder).map_err(|source| WorkerError::DiskCache { folder, source })?;
    Ok(tiers.with_disk(store, disk))
}

pub fn reporter(
    journal: Arc<BackgroundJournal<AuditLog>>,
    side: Side,
    worker: Identity,
) -> Box<dyn Fn(Damage) + Send + Sync> {
    Box::new(move |Damage { tier, pool, page, reason }| {
        tracing::error!(tier, pool, page, reason, "a cached page is damaged, and is not used");
        let damage = CacheDamage { tier: tier.into(), pool: pool.map(String::from), page, reason };
        let worker = worker.clone();
        journal.with_log(move |audit| audit.note_damage(side, &worker, damage));
    })
}

/// All that is cached, and then the changes. A reader that falls behind is given it all again.
pub fn changes(cache: KvCache) -> impl Stream<Item = CacheChanges> {
    stream::unfold((cache, None), async |(cache, mut news): (_, Option<Receiver<_>>)| {
        if let Some(changes) = match &mut news {
            Some(news) => next_changes(news).await,
            None => None,
        } {
            return Some((changes, (cache, news)));
        }
        let (added, news) = cache.follow();
        Some((CacheChanges { replaces: true, added, removed: Vec::new() }, (cache, Some(news))))
    })
}

async fn next_changes(news: &mut Receiver<Change>) -> Option<CacheChanges> {
    let mut next = Ok(news.recv().await.ok()?);
    let mut latest = HashMap::new();
    loop {
        match next {
            Ok(Change::Added(tag)) => latest.insert(tag, true),
            Ok(Change::Removed(tag)) => latest.insert(tag, false),
            Err(TryRecvError::Empty) => break,
            Err(_) => return None,
        };
        next = if latest.len() < MOST_CHANGES_IN_A_MESSAGE { news.try_recv() } else { break };
    }
    let those =
        |wanted| latest.iter().filter(move |change| *change.1 == wanted).map(|change| *change.0);
    Some(CacheChanges {
        replaces: false,
        added: those(true).collect(),
        removed: those(false).collect(),
    })
}
