//! Accepts connections, and gives up those whose clients have gone quiet.

use std::{pin::pin, time::Duration};

use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use rustix::net::sockopt::set_tcp_user_timeout;
use tokio::net::TcpListener;

/// Also how long an idle connection is kept. It is longer than clients keep theirs.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a client may leave what was sent to it unread.
const UNREAD_TIMEOUT_MS: u32 = 300_000;
const FINISH_GRACE: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub async fn serve(listener: TcpListener, routes: axum::Router, stop: impl Future<Output = ()>) {
    let (connections, mut stop) = (GracefulShutdown::new(), pin!(stop));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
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
                let service = TowerToHyperService::new(routes.clone());
                tokio::spawn(
                    connections.watch(http.serve_connection(TokioIo::new(socket), service)),
                );
            }
            Err(error) => {
                tracing::warn!(%error, "a connection could not be accepted");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
    drop(listener);
    let _ = tokio::time::timeout(FINISH_GRACE, connections.shutdown()).await;
}
