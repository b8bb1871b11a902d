//! The gRPC services between Baton's processes, and the token that guards them.

mod connection;

pub use connection::{Connection, Credentials, CredentialsError, MESSAGE_BYTES, connect};
pub use prost::Message;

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

impl Dispute {
    pub fn into_status(self, message: String) -> tonic::Status {
        tonic::Status::with_details(tonic::Code::Internal, message, self.encode_to_vec().into())
    }

    pub fn of(status: &tonic::Status) -> Option<Self> {
        let has_one = status.code() == tonic::Code::Internal && !status.details().is_empty();
        Self::decode(status.details()).ok().filter(|_| has_one)
    }
}

impl WorkerStatus {
    /// How this decode worker's trial of the prefill worker at `address` went, if it has made one.
    pub fn link(&self, address: &str, prefill: &Self) -> Option<&Link> {
        let is_of =
            |link: &&Link| link.address == address && link.incarnation == prefill.incarnation;
        self.links.iter().find(is_of)
    }

    /// A short name for the fingerprint, as replies carry it.
    pub fn system_fingerprint(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (field, value) in &self.fingerprint {
            hasher.update(format!("{field}={value}\n").as_bytes());
        }
        format!("fp_{}", &hasher.finalize().to_hex()[..16])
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
