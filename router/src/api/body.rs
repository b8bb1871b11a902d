//! Admits a request, and reads its JSON body within the limits on time and memory.

use std::{
    hash::{DefaultHasher, Hasher},
    sync::Arc,
    time::Duration,
};

use axum::extract::{FromRequest, Request};
use futures::StreamExt;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use super::RequestId;
use crate::{
    Router,
    error::{ApiError, clipped},
    reply::{AdmissionPermit, Affinity},
};

/// A million tokens of text take about 5 MB, and six times that if JSON escapes every character.
const LARGEST_BODY: usize = 32 << 20;
const BODY_SECONDS: u64 = 60;
/// The bytes that all bodies may hold together, while they are read or prepared.
pub const BODY_BUDGET: usize = 1 << 30;
/// A body this small does not wait for large ones to be tokenized.
const SMALL_BODY: usize = 64 << 10;

const LONGEST_SALT_BYTES: usize = 1024;

/// A request that has been admitted, and whose body has been read.
pub struct Admitted {
    pub router: Arc<Router>,
    pub id: String,
    pub permit: AdmissionPermit,
    /// Until the body has been prepared, this has only what the headers say.
    pub affinity: Affinity,
    body: Body,
}

#[derive(Default)]
struct Body {
    bytes: Vec<u8>,
    /// The body's share of [`BODY_BUDGET`].
    share: Option<OwnedSemaphorePermit>,
}

impl FromRequest<Arc<Router>> for Admitted {
    type Rejection = ApiError;

    async fn from_request(request: Request, router: &Arc<Router>) -> Result<Self, ApiError> {
        let id = request.extensions().get().map(|RequestId(id)| id.clone()).unwrap_or_default();
        let session = request.headers().get("x-session-affinity").map(|name| hash(name.as_bytes()));
        let permit = router.admit();
        let affinity = Affinity { session, ..Affinity::default() };
        // A refused body is read too, or a client that is still sending would see only a reset.
        let reading = read(request, router, permit.is_ok());
        let body = tokio::time::timeout(Duration::from_secs(BODY_SECONDS), reading).await;
        let permit = permit?;
        let body = body.or(Err(ApiError::BodyTooSlow(BODY_SECONDS)))??;
        Ok(Self { router: router.clone(), id, permit, affinity, body })
    }
}

async fn read(request: Request, router: &Router, is_wanted: bool) -> Result<Body, ApiError> {
    let mut chunks = request.into_body().into_data_stream();
    let mut seen = 0;
    let mut body = is_wanted.then(Body::default);
    while let Some(chunk) = chunks.next().await.filter(|_| seen <= 2 * LARGEST_BODY) {
        let chunk = chunk.map_err(|error| ApiError::Body(format!("was cut off: {error}")))?;
        seen += chunk.len();
        body = body.filter(|_| seen <= LARGEST_BODY).and_then(|body| body.with(&chunk, router));
    }
    body.ok_or_else(|| match seen > LARGEST_BODY {
        true => ApiError::BodyTooLarge(LARGEST_BODY),
        false => ApiError::Overloaded("too many large requests are being read".into()),
    })
}

impl Body {
    /// `None` if the budget for all bodies has run out.
    fn with(mut self, chunk: &[u8], router: &Router) -> Option<Self> {
        let share = router.body_budget.clone().try_acquire_many_owned(chunk.len() as u32).ok()?;
        match &mut self.share {
            Some(held) => held.merge(share),
            none => *none = Some(share),
        }
        self.bytes.extend_from_slice(chunk);
        Some(self)
    }
}

impl Admitted {
    /// Parses the body and runs `prepare` on it, on a blocking thread so that no stream is held up.
    pub async fn prepare<T: Send + 'static>(
        &mut self,
        prepare: fn(&Router, &Value) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let router = self.router.clone();
        let body = std::mem::take(&mut self.body);
        let lane = &router.preparers[usize::from(body.bytes.len() >= SMALL_BODY)];
        let turn = lane.clone().acquire_owned().await.ok();
        let prepared = tokio::task::spawn_blocking(move || {
            let _held = (turn, body.share);
            let body = parse(body.bytes)?;
            check_model(&router, &body)?;
            Ok((affinity(&body)?, prepare(&router, &body)?))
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
    Ok(Affinity { cache_salt, session })
}

pub fn salt(body: &Value) -> &str {
    body["cache_salt"].as_str().unwrap_or_default()
}

fn hash(name: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name);
    hasher.finish()
}

/// Reads the fields that `T` has and ignores the rest. An error names its field.
pub fn fields<'a, T: Deserialize<'a>>(body: &'a Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(body)
        .map_err(|error| ApiError::field(error.path(), format!("is wrong: {}", error.inner())))
}

/// The first of these fields that is not null, with its name. Dots in a name lead into objects.
pub fn first_given<'a>(
    body: &'a Value,
    names: &[&'static str],
) -> Option<(&'static str, &'a Value)> {
    let lookup =
        |&name: &&'static str| (name, name.split('.').fold(body, |value, key| &value[key]));
    names.iter().map(lookup).find(|(_, value)| !value.is_null())
}

pub fn parse(mut body: Vec<u8>) -> Result<Value, ApiError> {
    replace_lone_surrogates(&mut body);
    match serde_json::from_slice(&body) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ApiError::Body("must be a JSON object".into())),
        Err(error) => Err(ApiError::Body(format!("is not valid JSON: {error}"))),
    }
}

/// JavaScript clients send half of a pair when they cut a string. It becomes U+FFFD.
fn replace_lone_surrogates(json: &mut [u8]) {
    let unit_at = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(skipped) = json.get(at..).and_then(|rest| rest.iter().position(|&b| b == b'\\'))
    {
        at += skipped;
        at += match (unit_at(json, at), unit_at(json, at + 6)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => 12,
            (Some(0xD800..0xE000), _) => {
                json[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            _ => 2,
        };
    }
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
        if asked == self.model.name {
            return Ok(());
        }
        Err(ApiError::UnknownModel { asked: clipped(asked), served: self.model.name.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lone_halves_of_surrogate_pairs_are_replaced() {
        let body = parse(br#"{"a": "\ud83d\ud83d\ude42\\ud83d\ude42\u00e9"}"#.into()).unwrap();
        assert_eq!(body["a"], "\u{FFFD}🙂\\ud83d\u{FFFD}é");
    }
}
