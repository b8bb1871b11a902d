//! Connections to workers, and the token that each call carries.

use std::time::Duration;

use subtle::ConstantTimeEq;
use tonic::{
    Request, Status,
    metadata::{Ascii, MetadataValue},
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

/// The largest message. The token ids of a prompt of ten million tokens fit.
pub const MESSAGE_BYTES: usize = 64 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HEADER: &str = "authorization";

pub type Connection = InterceptedService<Channel, ClusterToken>;

/// The secret that a cluster's processes share, if they have one. It signs a client's calls.
#[derive(Clone)]
pub struct ClusterToken(Option<MetadataValue<Ascii>>);

#[derive(Debug, thiserror::Error)]
#[error("--cluster-token must be printable ASCII")]
pub struct BadToken;

impl ClusterToken {
    pub fn new(secret: Option<&str>) -> Result<Self, BadToken> {
        let header = secret.map(|secret| format!("Bearer {secret}").parse());
        header.transpose().map(Self).or(Err(BadToken))
    }

    /// Lets only calls with this token through to a server.
    pub fn guard(&self) -> impl Interceptor + Clone + use<> {
        let wanted = self.0.clone();
        move |request: Request<()>| {
            let given = request.metadata().get(HEADER).map_or(&[][..], MetadataValue::as_bytes);
            match &wanted {
                Some(wanted) if !bool::from(wanted.as_bytes().ct_eq(given)) => {
                    Err(Status::unauthenticated("the cluster token is wrong or missing"))
                }
                _ => Ok(request),
            }
        }
    }
}

impl Interceptor for ClusterToken {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert(HEADER, token.clone());
        }
        Ok(request)
    }
}

/// Connects to `HOST:PORT` at the first call, and again whenever the connection has broken.
pub fn connect(address: &str, token: &ClusterToken) -> Result<Connection, Status> {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).ok();
    let endpoint = endpoint
        .filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/")
        .ok_or_else(|| Status::invalid_argument(format!("{address:?} is not HOST:PORT")))?
        .connect_timeout(CONNECT_TIMEOUT)
        // Streams share the connection's window. It is made so large, and theirs so small, that
        // readers who stall can never use it up.
        .initial_stream_window_size(64 << 10)
        .initial_connection_window_size(1 << 30);
    Ok(InterceptedService::new(endpoint.connect_lazy(), token.clone()))
}
