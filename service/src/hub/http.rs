//! Requests to the hub, with its token, its redirects, proxies and retries.

use std::{io, thread::sleep, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper_util::client::proxy::matcher::Matcher;
use ureq::{Proxy, Response};
use url::Url;

use super::variable;

const TIMEOUT: Duration = Duration::from_secs(30);
const MOST_REDIRECTS: usize = 8;
const MOST_RETRIES: u32 = 5;
/// It doubles with each retry.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub struct Http {
    token: Option<String>,
    proxies: Matcher,
}

#[derive(Debug)]
pub enum Failure {
    Absent,
    /// Another try may work, after as long as the server asks if it does.
    Passing(String, Option<Duration>),
    /// As `Passing`, but it got further, so it does not count against the retries.
    AfterProgress,
    Lasting(String),
}

impl Http {
    pub fn new(token: Option<String>) -> Self {
        Self { token: token.filter(|token| !token.trim().is_empty()), proxies: Matcher::from_env() }
    }

    /// The hub's own answer, with retries. That for a large file is a redirect to another host.
    pub fn head(&self, url: &str) -> Result<Response, Failure> {
        with_retries(|| self.follow("HEAD", url, 0))
    }

    /// Asks for the bytes from `start` on. A server may send all of them instead.
    pub fn get(&self, url: &str, start: u64) -> Result<Response, Failure> {
        self.follow("GET", url, start)
    }

    fn follow(&self, method: &str, url: &str, start: u64) -> Result<Response, Failure> {
        let is_true = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
        if variable("HF_HUB_OFFLINE").or(variable("TRANSFORMERS_OFFLINE")).is_some_and(is_true) {
            return Err(Failure::Lasting(
                "it is not in the cache, and HF_HUB_OFFLINE is set".into(),
            ));
        }
        let mut url = Url::parse(url).map_err(Failure::lasting)?;
        let hub = url.origin();
        for _ in 0..MOST_REDIRECTS {
            let response = self.request(method, &url, start, url.origin() == hub)?;
            let describes_file = method == "HEAD" && response.has("x-linked-etag");
            match response
                .header("location")
                .filter(|_| response.status() >= 300 && !describes_file)
            {
                Some(location) => url = url.join(location).map_err(Failure::lasting)?,
                None => return Ok(response),
            }
        }
        Err(Failure::Lasting("the hub redirects without end".into()))
    }

    fn request(
        &self,
        method: &str,
        url: &Url,
        start: u64,
        is_hub: bool,
    ) -> Result<Response, Failure> {
        let agent = ureq::builder().timeout_connect(TIMEOUT).timeout_read(TIMEOUT).redirects(0);
        let agent =
            self.proxy(url)?.into_iter().fold(agent, |agent, proxy| agent.proxy(proxy)).build();
        // A compressed body could not be resumed, nor measured against its length.
        let mut request = agent.request_url(method, url).set("accept-encoding", "identity");
        if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
            request = request.set("authorization", &format!("Bearer {}", token.trim()));
        }
        if start > 0 {
            request = request.set("range", &format!("bytes={start}-"));
        }
        request.call().map_err(|error| match &error {
            ureq::Error::Status(404, _) => Failure::Absent,
            ureq::Error::Status(401 | 403, _) => Failure::Lasting(NO_ACCESS.into()),
            ureq::Error::Status(408 | 429 | 500.., response) => {
                let seconds =
                    response.header("retry-after").and_then(|seconds| seconds.parse().ok());
                Failure::Passing(error.to_string(), seconds.map(Duration::from_secs))
            }
            ureq::Error::Status(..) => Failure::lasting(error),
            ureq::Error::Transport(_) => Failure::Passing(error.to_string(), None),
        })
    }

    fn proxy(&self, url: &Url) -> Result<Option<Proxy>, Failure> {
        let Some(proxy) = self.proxies.intercept(&url.as_str().parse().map_err(Failure::lasting)?)
        else {
            return Ok(None);
        };
        let encoded =
            proxy.basic_auth().and_then(|header| header.as_bytes().strip_prefix(b"Basic "));
        let user = encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
        let user =
            user.map(|user| format!("{}@", String::from_utf8_lossy(&user))).unwrap_or_default();
        let address = proxy.uri().to_string().replacen("://", &format!("://{user}"), 1);
        Proxy::new(address).map(Some).map_err(Failure::lasting)
    }
}

const NO_ACCESS: &str = "the hub has no such model or revision, or it needs HF_TOKEN";

impl Failure {
    pub fn lasting(error: impl ToString) -> Self {
        Self::Lasting(error.to_string())
    }

    pub fn into_error(self) -> io::Error {
        io::Error::other(match self {
            Self::Absent => NO_ACCESS.into(),
            Self::Passing(why, _) | Self::Lasting(why) => why,
            Self::AfterProgress => "it was cut off".into(),
        })
    }
}

pub fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    let mut retries = 0;
    loop {
        match attempt() {
            Err(Failure::AfterProgress) => retries = 0,
            Err(Failure::Passing(why, asked)) if retries < MOST_RETRIES => {
                let wait =
                    (FIRST_WAIT * (1 << retries)).max(asked.unwrap_or_default()).min(LONGEST_WAIT);
                tracing::info!("the hub is asked again in {wait:?}: {why}");
                sleep(wait);
                retries += 1;
            }
            result => return result,
        }
    }
}
