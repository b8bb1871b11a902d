//! Why the router cannot start, and why a request gets no reply.

use std::{fmt::Display, io, path::PathBuf, time::Duration};

use axum::http::StatusCode;
use baton_service::{ModelError, ServiceError, SettingsError};

/// A message may quote a client's value, which may be of any length.
const LONGEST_PROBLEM_BYTES: usize = 400;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Service(#[from] ServiceError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Tls(#[from] baton_service::TlsError),
    #[error("--tls-cert and --tls-key are not a certificate chain and its key in PEM: {0}")]
    Certificate(String),
    #[error("the model's {file} is not usable: {problem}")]
    ModelFile { file: &'static str, problem: String },
    #[error(
        "--chat-template cannot be used with DeepSeek-V4: its prompts are defined by a program, and \
         a template would give the model ones that it was not trained on"
    )]
    TemplateForV4,
    #[error(transparent)]
    Keys(#[from] SettingsError),
    #[error("{} has no [[key]], so no client could be served", .0.display())]
    NoKeys(PathBuf),
    #[error("name the decode workers with --decode-workers, or let `baton up` start everything")]
    NoDecodeWorkers,
    #[error("a worker's address is wrong: {0}")]
    Address(String),
    #[error("captures cannot be kept in {}: {source}", folder.display())]
    Captures { folder: PathBuf, source: io::Error },
}

impl StartError {
    pub fn in_file<E: Display>(file: &'static str) -> impl Fn(E) -> Self {
        move |problem| Self::ModelFile { file, problem: problem.to_string() }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApiError {
    #[error("the request's body {0}")]
    Body(String),
    #[error("the request's body is larger than {0} bytes")]
    BodyTooLarge(usize),
    #[error("the request's body did not arrive within {0} seconds")]
    BodyTooSlow(u64),
    #[error("`{field}` {problem}")]
    Field { field: String, problem: String },
    #[error(
        "`{field}` is too long: this model's maximum context length is {limit} tokens, for the \
         prompt and the reply together, and the prompt has {}",
        estimate.map_or(tokens.to_string(), |all| format!("at least {tokens}, and about {all}"))
    )]
    /// With an `estimate`, the prompt was counted only as far as `tokens`.
    TooLong { field: &'static str, tokens: usize, estimate: Option<usize>, limit: usize },
    #[error("the reply has grown past {0} bytes; stream it, or ask for fewer tokens or logprobs")]
    ReplyTooLarge(usize),
    #[error("a web page at {0:?} may not use this server, unless --cors-origins names it")]
    ForeignOrigin(String),
    #[error("the required format cannot be enforced: {0}")]
    Grammar(String),
    #[error(
        "`model` must be {served:?}; {asked:?} is not served here, unless --model-aliases names it"
    )]
    UnknownModel { asked: String, served: String },
    #[error("the API key is wrong or missing; send it as `Authorization: Bearer KEY`")]
    Unauthorized,
    #[error("this route is for administrators: {0}")]
    Forbidden(&'static str),
    #[error("no worker has the id or the address {0:?}")]
    UnknownWorker(String),
    #[error("no request with the id {0:?} is under way")]
    UnknownRequest(String),
    #[error("an administrator cancelled the request")]
    Cancelled,
    #[error("this key is limited to {limit}")]
    OverLimit { limit: String, wait: Option<Duration> },
    #[error("there is no such route")]
    NoRoute,
    #[error("this route does not take that method")]
    WrongMethod,
    #[error("the server is overloaded: {0}")]
    Overloaded(String),
    #[error("no worker can serve the request: {0}")]
    Unavailable(String),
    #[error("{0}")]
    Failed(String),
}

impl ApiError {
    pub fn field(field: impl Display, problem: impl Display) -> Self {
        Self::Field { field: clipped(field), problem: clipped(problem) }
    }

    /// The HTTP status, and OpenAI's `type` and `code`.
    pub fn kind(&self) -> (StatusCode, &'static str, &'static str) {
        const INVALID: &str = "invalid_request_error";
        match self {
            Self::Body(_) => (StatusCode::BAD_REQUEST, INVALID, "invalid_json"),
            Self::BodyTooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, INVALID, "request_too_large"),
            Self::BodyTooSlow(_) => (StatusCode::REQUEST_TIMEOUT, INVALID, "request_timeout"),
            Self::Field { .. } | Self::Grammar(_) | Self::ReplyTooLarge(_) => {
                (StatusCode::BAD_REQUEST, INVALID, "invalid_value")
            }
            Self::TooLong { .. } => (StatusCode::BAD_REQUEST, INVALID, "context_length_exceeded"),
            Self::UnknownModel { .. } => (StatusCode::NOT_FOUND, INVALID, "model_not_found"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, INVALID, "invalid_api_key"),
            Self::Forbidden(_) | Self::ForeignOrigin(_) => {
                (StatusCode::FORBIDDEN, INVALID, "forbidden")
            }
            Self::UnknownWorker(_) => (StatusCode::NOT_FOUND, INVALID, "worker_not_found"),
            Self::UnknownRequest(_) => (StatusCode::NOT_FOUND, INVALID, "request_not_found"),
            // SDKs would send a request again after a 409 or a 5xx.
            Self::Cancelled => (StatusCode::GONE, INVALID, baton_records::CANCELLED),
            Self::OverLimit { .. } => {
                (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", "rate_limit_exceeded")
            }
            Self::NoRoute => (StatusCode::NOT_FOUND, INVALID, "unknown_url"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, INVALID, "method_not_allowed"),
            Self::Overloaded(_) => {
                (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", "overloaded")
            }
            Self::Unavailable(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, "server_error", "unavailable")
            }
            Self::Failed(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "server_error", "internal_error")
            }
        }
    }

    pub fn param(&self) -> Option<&str> {
        match self {
            Self::Field { field, .. } => Some(field),
            Self::TooLong { field, .. } => Some(field),
            Self::UnknownModel { .. } => Some("model"),
            _ => None,
        }
    }
}

/// Shortens a long message in its middle, since what was expected usually follows what was found.
pub fn clipped(text: impl Display) -> String {
    let text = text.to_string();
    let half = LONGEST_PROBLEM_BYTES / 2;
    if text.len() <= LONGEST_PROBLEM_BYTES {
        return text;
    }
    let head = text.floor_char_boundary(half);
    let tail = text.ceil_char_boundary(text.len() - half);
    format!("{}…{}", &text[..head], &text[tail..])
}
