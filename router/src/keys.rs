//! Who may use the API, and how much.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use baton_proto::Claim;
use baton_service::{DEFAULT_KEY, EVENT, KeyEntry, Settings, SettingsError, read_keys};
use parking_lot::{Mutex, RwLock};
use subtle::ConstantTimeEq;
use tokio::signal::unix::Signal;

use crate::error::{ApiError, StartError};

/// Workers reserve `i32::MIN` for a request that would starve.
pub const BEST_PRIORITY: i32 = i32::MIN + 1;

pub struct Keyring {
    file: Option<PathBuf>,
    /// Each `--api-key`. They are all the key [`Self::default`].
    default_secrets: Vec<String>,
    pub default: Arc<Key>,
    named: RwLock<Vec<Arc<Key>>>,
}

pub struct Key {
    entry: KeyEntry,
    pub usage: Arc<Usage>,
}

/// What a key has under way. It outlasts a change of the file.
#[derive(Default)]
pub struct Usage {
    /// Each running request or reply holds a clone, so the reference counts are their numbers.
    requests: Arc<()>,
    pub replies: Arc<()>,
    /// The tokens that it had used beyond its rate, at some time.
    backlog: Mutex<Option<(f64, Instant)>>,
}

impl Keyring {
    pub fn load(settings: &Settings) -> Result<Self, StartError> {
        let entry = KeyEntry {
            name: DEFAULT_KEY.into(),
            secret: String::new(),
            weight: 1.0,
            priority: 0,
            max_running: None,
            tokens_per_minute: None,
        };
        let keyring = Self {
            file: settings.security.keys.clone(),
            default_secrets: settings.security.api_key.clone(),
            default: Arc::new(Key { entry, usage: Arc::default() }),
            named: RwLock::default(),
        };
        if keyring.default_secrets.iter().any(|secret| secret.contains(',')) {
            tracing::warn!("an --api-key with a comma is one key; repeat the flag, or use --keys");
        }
        match (keyring.read()?, &keyring.file) {
            (0, Some(file)) if keyring.default_secrets.is_empty() => {
                Err(StartError::NoKeys(file.clone()))
            }
            _ => Ok(keyring),
        }
    }

    /// A file that is wrong changes nothing.
    pub async fn reload_at(self: Arc<Self>, mut hangups: Signal) {
        while hangups.recv().await.is_some() {
            match tokio::task::block_in_place(|| self.read()) {
                Ok(keys) => {
                    tracing::info!(target: EVENT, "the keys were read again: there are {keys}")
                }
                Err(error) => tracing::error!("the keys stay as they were: {error}"),
            }
        }
    }

    fn read(&self) -> Result<usize, SettingsError> {
        let entries = self.file.as_deref().map(read_keys).transpose()?.unwrap_or_default();
        let mut named = self.named.write();
        let keys = entries.into_iter().map(|entry| {
            let before = named.iter().find(|key| key.name() == entry.name);
            Arc::new(Key { entry, usage: before.map(|key| key.usage.clone()).unwrap_or_default() })
        });
        *named = keys.collect();
        Ok(named.len())
    }

    /// Whether a client needs no key.
    pub fn is_open(&self) -> bool {
        self.file.is_none() && self.default_secrets.is_empty()
    }

    pub fn has_several(&self) -> bool {
        self.named.read().len() + usize::from(!self.default_secrets.is_empty()) > 1
    }

    /// The key of the first of `given` that is one's secret.
    pub fn find(&self, given: &[&[u8]]) -> Option<Arc<Key>> {
        let named = self.named.read();
        let defaults = self.default_secrets.iter().map(|secret| (secret, &self.default));
        let all = named.iter().map(|key| (&key.entry.secret, key)).chain(defaults);
        let owner = |given: &&[u8]| all.clone().find(|(secret, _)| is_secret(given, secret));
        given.iter().find_map(owner).map(|(_, key)| key.clone())
    }
}

pub fn is_secret(given: &[u8], secret: &str) -> bool {
    given.ct_eq(secret.as_bytes()).into()
}

impl Key {
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// For a request that asks for `priority`. Only the operator's own key may have any class.
    pub fn claim(&self, priority: Option<i32>, traceparent: String) -> Claim {
        let KeyEntry { name, weight, priority: usual, .. } = &self.entry;
        let priority = priority.unwrap_or(*usual);
        let priority_class = if name == DEFAULT_KEY { priority } else { priority.max(*usual) };
        Claim { key: name.clone(), weight: *weight, priority_class, priority, traceparent }
    }

    /// Counts a request until the result is dropped, if the key is within its limits.
    pub fn admit(&self) -> Result<Arc<()>, ApiError> {
        let request = self.usage.requests.clone();
        let others = Arc::strong_count(&request) as u64 - 2;
        if let Some(most) = self.entry.max_running.filter(|&most| others >= most) {
            return Err(ApiError::OverLimit {
                limit: format!("{most} requests at once"),
                wait: None,
            });
        }
        let backlog = self.spend(0.0);
        match self.entry.tokens_per_minute.filter(|&rate| backlog >= rate as f64) {
            Some(rate) => Err(ApiError::OverLimit {
                limit: format!("{rate} tokens a minute"),
                wait: Duration::try_from_secs_f64(60.0 * (backlog / rate as f64 - 1.0)).ok(),
            }),
            None => Ok(request),
        }
    }

    /// Books tokens against the key's rate, or gives them back. Gives the backlog.
    pub fn spend(&self, tokens: f64) -> f64 {
        let Some(rate) = self.entry.tokens_per_minute else { return 0.0 };
        let mut backlog = self.usage.backlog.lock();
        let left =
            |(before, at): (f64, Instant)| before - at.elapsed().as_secs_f64() / 60.0 * rate as f64;
        let now = (backlog.map_or(0.0, left).max(0.0) + tokens).max(0.0);
        *backlog = Some((now, Instant::now()));
        now
    }
}
