//! Why a worker does not start or ends, and how it reports a request that fails.

use std::{io, path::PathBuf};

use baton_engine::{LoadError, RequestError};
use baton_proto::{CredentialsError, Dispute};
use baton_service::{ModelError, ServiceError, TlsError};
use baton_transfer::DataPlaneError;
use tonic::Status;

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error(transparent)]
    Service(#[from] ServiceError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    DataPlane(#[from] DataPlaneError),
    #[error(transparent)]
    Backend(#[from] baton_kernels::BackendError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Credentials(#[from] CredentialsError),
    #[error("cannot keep the audit log in {folder}: {source}; choose another --state-dir")]
    Audit { folder: PathBuf, source: io::Error },
    #[error("cannot keep the disk cache in {folder}: {source}")]
    DiskCache { folder: PathBuf, source: io::Error },
    #[error("cannot share the cores through {folder}: {source}; set --threads")]
    Cores { folder: PathBuf, source: io::Error },
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("the server failed: {0}")]
    Serve(#[from] tonic::transport::Error),
    #[error("the step loop has died")]
    EngineDied,
    #[error("it has left service, as {0}")]
    Faulty(String),
}

/// How a request's failure is told to the router.
pub fn status_of(error: RequestError) -> Status {
    let message = error.to_string();
    match error {
        RequestError::Invalid(_) => Status::invalid_argument(message),
        RequestError::TooLong { .. } => Status::out_of_range(message),
        RequestError::Overloaded | RequestError::QueueTimeout(_) => {
            Status::resource_exhausted(message)
        }
        RequestError::NotFinite(_) => Status::data_loss(message),
        RequestError::Constraint(_) => Status::failed_precondition(message),
        RequestError::Unread(_) => Status::aborted(message),
        RequestError::Disputed { peer, page } => {
            Dispute { prefill: peer.to_string(), page: page as u64 }.into_status(message)
        }
        RequestError::Stopped | RequestError::Purged | RequestError::SlowTables(_) => {
            Status::unavailable(message)
        }
    }
}
