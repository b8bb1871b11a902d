//! Calls to a running server.

use std::{
    io::{self, BufRead, BufReader},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::printable;

#[derive(Clone, clap::Args)]
pub struct Remote {
    /// The server [default: http://127.0.0.1:PORT]
    #[arg(long)]
    url: Option<String>,
    /// The router's port on this machine
    #[arg(long, env = "BATON_PORT", default_value_t = baton_service::ROUTER_PORT)]
    port: u16,
    /// The server's key
    #[arg(long, env = "BATON_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// How long the server may say nothing. Baton's streams are never silent for long
    #[arg(long, value_name = "N", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    timeout_seconds: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the server; is `baton up` running? {0}")]
    Unreachable(Box<ureq::Transport>),
    #[error("{}", printable(.0))]
    Refused(String),
    #[error("the reply was cut off")]
    CutOff,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Remote {
    pub fn root(&self) -> String {
        let url = self.url.clone().unwrap_or_else(|| format!("http://127.0.0.1:{}", self.port));
        url.trim_end_matches('/').trim_end_matches("/v1").into()
    }

    pub fn key(&self) -> Option<&str> {
        self.api_key.as_deref()
    }

    pub fn get(&self, path: &str) -> Result<Value, Error> {
        Ok(self.request("GET", path).call().map_err(refusal)?.into_json()?)
    }

    /// `switches` are the names of headers to set.
    pub fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        json: &[u8],
        switches: &[&str],
    ) -> Result<T, Error> {
        let request = self.request("POST", path).set("content-type", "application/json");
        let request = switches.iter().fold(request, |request, name| request.set(name, "1"));
        Ok(request.send_bytes(json).map_err(refusal)?.into_json()?)
    }

    pub fn with_key(&self, key: Option<&str>) -> Self {
        Self { api_key: key.or(self.api_key.as_deref()).map(String::from), ..self.clone() }
    }

    /// Sends a chat that asks for a stream, and gives each of its events to `on_event`.
    pub fn chat(
        &self,
        body: &Value,
        on_event: impl FnMut(&Value) -> io::Result<()>,
    ) -> Result<(), Error> {
        self.stream("/v1/chat/completions", body, on_event)
    }

    pub fn stream(
        &self,
        path: &str,
        body: &impl Serialize,
        mut on_event: impl FnMut(&Value) -> io::Result<()>,
    ) -> Result<(), Error> {
        const LARGEST_REPLY_BYTES: u64 = 1 << 30;
        let reply = self.request("POST", path).send_json(body).map_err(refusal)?;
        for line in BufReader::new(io::Read::take(reply.into_reader(), LARGEST_REPLY_BYTES)).lines()
        {
            let line = line?;
            let event: Value = match line.strip_prefix("data:").map(str::trim) {
                None => continue,
                Some("[DONE]") => return Ok(()),
                Some(data) => serde_json::from_str(data).map_err(io::Error::from)?,
            };
            match &event["error"] {
                Value::Null => on_event(&event)?,
                error => {
                    return Err(Error::Refused(
                        error["message"].as_str().map_or_else(|| error.to_string(), String::from),
                    ));
                }
            }
        }
        Err(Error::CutOff)
    }

    fn request(&self, method: &str, path: &str) -> ureq::Request {
        let agent =
            ureq::builder().timeout_read(Duration::from_secs(self.timeout_seconds.into())).build();
        let request = agent.request(method, &format!("{}{path}", self.root()));
        match &self.api_key {
            Some(key) => request.set("authorization", &format!("Bearer {key}")),
            None => request,
        }
    }
}

fn refusal(error: ureq::Error) -> Error {
    match error {
        ureq::Error::Transport(transport) => Error::Unreachable(transport.into()),
        ureq::Error::Status(status, response) => {
            let body: Value = response.into_json().unwrap_or_default();
            let message = body["error"]["message"].as_str().unwrap_or("no reason was given");
            Error::Refused(format!("the server answered {status}: {message}"))
        }
    }
}
