//! Connections to workers, and the credentials that guard them.

use std::time::Duration;

use subtle::ConstantTimeEq;
use tonic::{
    Request, Status,
    metadata::{Ascii, MetadataValue},
    service::{Interceptor, interceptor::InterceptedService},
    transport::{
        Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig,
    },
};

/// The largest message. The token ids of a prompt of ten million tokens fit.
pub const MESSAGE_BYTES: usize = 64 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HEADER: &str = "authorization";

/// Every certificate of a cluster has this name, since workers are reached by changing addresses.
const TLS_NAME: &str = "baton";

pub type Connection = InterceptedService<Channel, ClusterToken>;

/// The secret that a cluster's processes share, if they have one. A client adds it to each RPC.
#[derive(Clone)]
pub struct ClusterToken(Option<MetadataValue<Ascii>>);

/// How a cluster's processes know each other.
#[derive(Clone)]
pub struct Credentials {
    pub token: ClusterToken,
    /// This process's certificate, and that of the authority which must have signed its peers'.
    tls: Option<(Identity, Certificate)>,
}

#[derive(Debug, thiserror::Error)]
pub enum CredentialsError {
    #[error("--cluster-token must be printable ASCII")]
    Token,
    #[error("the cluster's TLS files are not a certificate, its key and an authority in PEM: {0}")]
    Tls(String),
}

impl Credentials {
    /// `tls` is a certificate, its key and an authority, in PEM.
    pub fn new(secret: Option<&str>, tls: Option<[Vec<u8>; 3]>) -> Result<Self, CredentialsError> {
        let header = secret.map(|secret| format!("Bearer {secret}").parse());
        let token = ClusterToken(header.transpose().or(Err(CredentialsError::Token))?);
        let tls = tls.map(|[own, key, authority]| {
            (Identity::from_pem(own, key), Certificate::from_pem(authority))
        });
        let credentials = Self { token, tls };
        credentials.server().map(|_| credentials)
    }

    pub fn server(&self) -> Result<Server, CredentialsError> {
        let Some((own, authority)) = self.tls.clone() else { return Ok(Server::builder()) };
        let server = Server::builder()
            .tls_config(ServerTlsConfig::new().identity(own).client_ca_root(authority));
        server.map_err(|error| {
            CredentialsError::Tls(std::error::Error::source(&error).unwrap_or(&error).to_string())
        })
    }
}

impl ClusterToken {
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
pub fn connect(address: &str, credentials: &Credentials) -> Result<Connection, Status> {
    let scheme = if credentials.tls.is_some() { "https" } else { "http" };
    let endpoint = Endpoint::from_shared(format!("{scheme}://{address}")).ok();
    let mut endpoint = endpoint
        .filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/")
        .ok_or_else(|| Status::invalid_argument(format!("{address:?} is not HOST:PORT")))?
        .connect_timeout(CONNECT_TIMEOUT)
        // HTTP/2 streams share their connection's flow-control window. It is so large, and theirs
        // so small, that stalled readers cannot use it up.
        .initial_stream_window_size(64 << 10)
        .initial_connection_window_size(1 << 30);
    if let Some((own, authority)) = credentials.tls.clone() {
        let tls =
            ClientTlsConfig::new().identity(own).ca_certificate(authority).domain_name(TLS_NAME);
        endpoint = endpoint.tls_config(tls).map_err(|error| Status::internal(error.to_string()))?;
    }
    Ok(InterceptedService::new(endpoint.connect_lazy(), credentials.token.clone()))
}
