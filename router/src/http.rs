//! Accepts connections, and gives up those whose clients have gone quiet.

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Duration};

use axum::Extension;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use rustix::{net::sockopt::set_tcp_user_timeout, process::Resource};
use tokio::{net::TcpListener, task::JoinHandle, time::timeout};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use tower_layer::Layer;

use crate::error::StartError;

/// How long a request's headers may take, and so how long an idle connection is kept. Clients close
/// theirs sooner.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a client may leave what was sent to it unread.
const UNREAD_TIMEOUT_MS: u32 = 300_000;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long shutdown waits first. A connection that has just been accepted would otherwise be
/// closed as idle, although its request is on the way.
const FIRST_BYTES: Duration = Duration::from_millis(250);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const MOST_CONNECTIONS: usize = 8192;
/// With a body's own buffer, this bounds what a connection holds before its request is admitted.
const LARGEST_BUFFER_BYTES: usize = 64 << 10;

/// A request holds one of these from its admission to the end of its reply, which keeps its
/// connection from being closed for another's sake. Requests find a `Weak` of it in their
/// extensions.
pub type Connection = Arc<InUse>;
pub struct InUse;

/// The open connections, oldest first.
struct Connections {
    open: VecDeque<(Connection, JoinHandle<Option<()>>)>,
    most: usize,
    /// The length at which those that have ended are next dropped. Until then each keeps its task.
    sweep_at: usize,
}

impl Connections {
    /// A quarter of the descriptors are left for the workers and for files.
    fn new() -> Self {
        let descriptors = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            open: VecDeque::new(),
            sweep_at: 0,
            most: (descriptors / 4 * 3).min(MOST_CONNECTIONS as u64) as usize,
        }
    }

    fn add(&mut self, connection: Connection, task: JoinHandle<Option<()>>) {
        self.make_space();
        self.open.push_back((connection, task));
    }

    /// At the limit, closes the oldest connections that wait for their clients. Otherwise those
    /// that send nothing could keep everyone else out.
    fn make_space(&mut self) {
        let is_full = self.open.len() >= self.most;
        if is_full || self.open.len() >= self.sweep_at {
            self.open.retain(|(_, task)| !task.is_finished());
            self.sweep_at = 2 * self.open.len();
        }
        if !is_full {
            return;
        }
        // Closing a few at once keeps this search rare.
        let mut excess = (self.open.len() + 1 + self.most / 16).saturating_sub(self.most);
        self.open.retain(|(connection, task)| {
            let closes = excess > 0 && Arc::strong_count(connection) == 1;
            if closes {
                task.abort();
                excess -= 1;
            }
            !closes
        });
    }
}

#[expect(deprecated, reason = "ring lacks post-quantum keys, but the hub client and gRPC share it")]
pub fn acceptor([chain, key]: [Vec<u8>; 2]) -> Result<TlsAcceptor, StartError> {
    let config = || -> Result<_, Box<dyn std::error::Error>> {
        let chain = CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>()?;
        Ok(ServerConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(&key)?)?)
    };
    config()
        .map(|config| Arc::new(config).into())
        .map_err(|error| StartError::Certificate(error.to_string()))
}

/// After `stop`, replies have `drain_time` to finish.
pub async fn serve(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    routes: axum::Router,
    stop: impl Future<Output = ()>,
    drain_time: Duration,
) {
    let connections = GracefulShutdown::new();
    let mut open = Connections::new();
    let mut stop = pin!(stop);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    http.max_buf_size(LARGEST_BUFFER_BYTES);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stop => break,
        };
        match accepted {
            Ok((socket, _)) => {
                // These fail only on a socket that is already dead.
                let _ = socket.set_nodelay(true);
                let _ = set_tcp_user_timeout(&socket, UNREAD_TIMEOUT_MS);
                let connection = Arc::new(InUse);
                let service = Extension(Arc::downgrade(&connection)).layer(routes.clone());
                let service = TowerToHyperService::new(service);
                let http = http.clone();
                let tls = tls.clone();
                let watcher = connections.watcher();
                let task = tokio::spawn(async move {
                    let Some(tls) = tls else {
                        return watcher
                            .watch(http.serve_connection(TokioIo::new(socket), service))
                            .await
                            .ok();
                    };
                    let socket = timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)).await.ok()?.ok()?;
                    watcher.watch(http.serve_connection(TokioIo::new(socket), service)).await.ok()
                });
                open.add(connection, task);
                // A connection that was closed has its descriptor until its task has run.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                tracing::warn!(%error, "a connection could not be accepted");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
    drop(listener);
    baton_service::systemd::stopping();
    if connections.count() > 0 {
        tokio::time::sleep(FIRST_BYTES).await;
    }
    if timeout(drain_time, connections.shutdown()).await.is_err() {
        tracing::warn!("the router is stopping with replies unfinished");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn connections_that_have_ended_are_not_kept() {
        let mut connections = Connections::new();
        for _ in 0..100 {
            let mut task = tokio::spawn(async { None });
            (&mut task).await.unwrap();
            connections.add(Arc::new(InUse), task);
        }
        assert_eq!(connections.open.len(), 1);
    }
}
