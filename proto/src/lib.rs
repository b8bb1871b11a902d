//! The gRPC services between Baton's processes, and the token that guards them.

mod connection;

pub use connection::{Connection, Credentials, CredentialsError, MESSAGE_BYTES, connect};

tonic::include_proto!("baton.v1");

/// The message of the UNAVAILABLE with which a draining worker refuses work.
pub const DRAINING: &str = "the worker is draining";

/// A failed call in one line: tonic keeps the cause of a transport failure out of its message.
pub fn describe(status: &tonic::Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    match causes.last().map(ToString::to_string) {
        Some(cause) if !status.message().contains(&cause) => {
            format!("{}: {cause}", status.message())
        }
        _ => status.message().into(),
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}
