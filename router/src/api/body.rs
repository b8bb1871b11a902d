//! Reads a request's body, admits it, and prepares it within the limits on time and memory.

use std::{
    hash::{DefaultHasher, Hasher},
    sync::Arc,
    time::Duration,
};

use axum::extract::{FromRequest, Request};
use baton_records::DRY_RUN;
use futures::StreamExt;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{sync::Semaphore, time::timeout};
use wildmatch::WildMatch;

use super::json::{self, Body, MOST_VALUES, VALUE_BYTES, fields};
use crate::{
    Router,
    admission::AdmissionPermit,
    deadline::{Deadline, PREPARATION},
    error::{ApiError, clipped},
    http::Connection,
    keys::{BEST_PRIORITY, Key},
    memory::Share,
    proof::Trail,
    reply::Affinity,
};

/// A million tokens of text take about 5 MB, and six times that if JSON escapes every character.
pub const LARGEST_BODY: usize = 32 << 20;
const BODY_SECONDS: u64 = 60;
/// A body this small does not wait for large ones to be tokenized.
const SMALL_BODY: usize = 64 << 10;
/// What the bodies of one lane may take while they are prepared, in MiB.
const LANE_MIB: u32 = 512;
/// How often a body's text and its tree are copied on their way into a prompt, at most.
const COPIES: usize = 6;
const LONGEST_SALT_BYTES: usize = 1024;

/// Limits on the threads that parse and tokenize: one lane for small bodies, and one for large.
/// Threads must be few, since the allocator keeps what each has used at its peak.
pub struct Lanes {
    mebibytes: [Arc<Semaphore>; 2],
    threads: u32,
}

/// A request whose body has been read, and that has been admitted.
pub struct Admitted {
    pub router: Arc<Router>,
    pub trail: Trail,
    pub key: Arc<Key>,
    pub is_dry_run: bool,
    pub permit: AdmissionPermit,
    /// Until the body has been prepared, this has only what the headers say.
    pub affinity: Affinity,
    pub held: Held,
    body: Vec<u8>,
}

/// What a request keeps until its reply has been sent.
pub struct Held {
    pub memory: Share,
    _connection: Option<Connection>,
}

/// What a route has to work with, on its blocking thread.
pub struct Preparation<'a> {
    pub router: &'a Router,
    pub body: Body,
    pub deadline: Deadline,
    pub cache_salt: String,
}

impl Lanes {
    pub fn new(threads: usize) -> Self {
        Self {
            mebibytes: [(); 2].map(|()| Arc::new(Semaphore::new(LANE_MIB as usize))),
            threads: threads as u32,
        }
    }

    /// A body's lane, and what it takes of that: a thread's part, or more if it needs the memory.
    fn of(&self, body: &[u8]) -> (Arc<Semaphore>, u32) {
        let values = memchr::memchr3_iter(b',', b'[', b'{', body).take(MOST_VALUES).count();
        let mebibytes = ((COPIES * (body.len() + values * VALUE_BYTES)) >> 20) as u32;
        let is_large = body.len() >= SMALL_BODY;
        let needed = if is_large { mebibytes } else { 0 };
        (
            self.mebibytes[usize::from(is_large)].clone(),
            needed.clamp(LANE_MIB / self.threads, LANE_MIB),
        )
    }
}

impl FromRequest<Arc<Router>> for Admitted {
    type Rejection = ApiError;

    async fn from_request(request: Request, router: &Arc<Router>) -> Result<Self, ApiError> {
        let trail: Trail = request.extensions().get().cloned().ok_or(ApiError::NoRoute)?;
        let key: Arc<Key> = request.extensions().get().unwrap_or(&router.keys.default).clone();
        let is_dry_run = request.headers().contains_key(DRY_RUN);
        let connection = request.extensions().get().map(std::sync::Weak::clone);
        let session = request.headers().get("x-session-affinity").map(|name| hash(name.as_bytes()));
        let mut memory = router.memory.share();
        let body = timeout(Duration::from_secs(BODY_SECONDS), read(request, &mut memory)).await;
        let body = body.or(Err(ApiError::BodyTooSlow(BODY_SECONDS)))??;
        // Admission follows the body, or clients that send nothing could take every place.
        let counted = trail.asks_for_reply().then(|| key.admit()).transpose()?;
        let permit = router.admit(&key, counted.into())?;
        let held = Held { memory, _connection: connection.and_then(|own| own.upgrade()) };
        let affinity = Affinity { session, ..Affinity::default() };
        Ok(Self { router: router.clone(), trail, key, is_dry_run, permit, affinity, held, body })
    }
}

/// A refused body is read on for a while, or a client that is still sending would see only a reset.
async fn read(request: Request, memory: &mut Share) -> Result<Vec<u8>, ApiError> {
    let mut chunks = request.into_body().into_data_stream();
    let mut seen = 0;
    let mut body = Ok(Vec::new());
    while let Some(chunk) = chunks.next().await.filter(|_| seen <= 2 * LARGEST_BODY) {
        let chunk = chunk.map_err(|error| ApiError::Body(format!("was cut off: {error}")))?;
        seen += chunk.len();
        body = if seen > LARGEST_BODY { Err(ApiError::BodyTooLarge(LARGEST_BODY)) } else { body };
        body = body.and_then(|mut bytes| {
            memory.resize(seen.next_power_of_two())?;
            bytes.reserve_exact(seen.next_power_of_two() - bytes.len());
            bytes.extend_from_slice(&chunk);
            Ok(bytes)
        });
        if body.is_err() {
            memory.resize(0)?;
        }
    }
    body
}

impl Admitted {
    /// For the body of an administrator's request, which has a fixed shape.
    pub fn parse<T: DeserializeOwned>(&mut self) -> Result<T, ApiError> {
        let body = std::mem::take(&mut self.body);
        tokio::task::block_in_place(|| serde_json::from_slice(&body))
            .map_err(|error| ApiError::Body(clipped(format!("is wrong: {error}"))))
    }

    /// Parses the body and runs `prepare` on it, on a blocking thread so that no stream is held up.
    pub async fn prepare<T: Send + 'static>(
        &mut self,
        prepare: fn(&Preparation) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let (deadline, _client) = Deadline::start();
        let router = self.router.clone();
        let body = std::mem::take(&mut self.body);
        let (lane, weight) = router.lanes.of(&body);
        let turn = timeout(PREPARATION, lane.acquire_many_owned(weight)).await;
        let turn = turn.map_err(|_| Deadline::missed())?;
        let prepared = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            let body = json::parse(body)?;
            check_model(&router, &body.json)?;
            let affinity = affinity(&body.json)?;
            deadline.check()?;
            let cache_salt = affinity.cache_salt.clone();
            Ok((affinity, prepare(&Preparation { router: &router, body, deadline, cache_salt })?))
        });
        let (asked, prepared) =
            prepared.await.unwrap_or_else(|error| Err(ApiError::Failed(error.to_string())))?;
        self.affinity = Affinity { session: self.affinity.session.or(asked.session), ..asked };
        Ok(prepared)
    }
}

fn affinity(body: &Value) -> Result<Affinity, ApiError> {
    #[derive(Deserialize)]
    struct Fields {
        cache_salt: Option<String>,
        prompt_cache_key: Option<String>,
    }

    let Fields { cache_salt, prompt_cache_key } = fields(body)?;
    let cache_salt = cache_salt.unwrap_or_default();
    let session = prompt_cache_key.map(|key| hash(key.as_bytes()));
    if cache_salt.len() > LONGEST_SALT_BYTES {
        return Err(ApiError::field(
            "cache_salt",
            format!("may have at most {LONGEST_SALT_BYTES} bytes"),
        ));
    }
    let priority = body["priority"]
        .as_i64()
        .map(|own| own.clamp(BEST_PRIORITY.into(), i32::MAX.into()) as i32);
    Ok(Affinity { cache_salt, session, priority })
}

fn hash(name: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name);
    hasher.finish()
}

fn check_model(router: &Router, body: &Value) -> Result<(), ApiError> {
    #[derive(Deserialize)]
    struct Named {
        model: Option<String>,
    }
    match fields::<Named>(body)?.model {
        Some(asked) if !asked.is_empty() => router.check_model_name(&asked),
        _ => Ok(()),
    }
}

impl Router {
    pub(super) fn check_model_name(&self, asked: &str) -> Result<(), ApiError> {
        let mut aliases = self.settings.router.model_aliases.iter();
        if asked == self.model.name || aliases.any(|own| WildMatch::new(own.trim()).matches(asked))
        {
            return Ok(());
        }
        Err(ApiError::UnknownModel { asked: clipped(asked), served: self.model.name.clone() })
    }
}
