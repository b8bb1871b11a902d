//! What a process tells systemd. Without systemd, none of it does anything.

use std::{
    net::{SocketAddr, TcpListener},
    os::fd::AsFd,
    time::Duration,
};

use sd_notify::NotifyState;

const LISTENER: NotifyState<'_> = NotifyState::FdName("listener");

fn tell(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "systemd could not be told");
    }
}

pub fn status(text: &str) {
    tell(&[NotifyState::Status(&text.replace('\n', " "))]);
}

pub fn ready() {
    tell(&[NotifyState::Ready]);
}

pub fn stopping() {
    tell(&[NotifyState::Stopping, NotifyState::Status("draining")]);
}

/// Feeds the watchdog for as long as `health` gives a status, rather than a fault.
pub async fn feed_watchdog(health: impl Fn() -> Result<String, String>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        let health = health().inspect(|_| tell(&[NotifyState::Watchdog]));
        status(&health.unwrap_or_else(|fault| fault));
        tokio::time::sleep((limit / 4).min(Duration::from_secs(1))).await;
    }
}

/// The listener that the process before this one left, if it is on `address`.
pub(crate) fn kept_listener(address: SocketAddr) -> Option<TcpListener> {
    let kept = listenfd::ListenFd::from_env().take_tcp_listener(0).ok()??;
    if kept.local_addr().is_ok_and(|own| own == address) {
        return Some(kept);
    }
    // systemd closes its copy a moment later, which might be too late for a bind to the same port.
    let _ = rustix::net::shutdown(&kept, rustix::net::Shutdown::Both);
    tell(&[NotifyState::FdStoreRemove, LISTENER]);
    None
}

/// Has systemd hold the listener, so that clients wait through a restart rather than be refused.
pub fn keep_listener(listener: &TcpListener) {
    let _ = sd_notify::notify_with_fds(&[NotifyState::FdStore, LISTENER], &[listener.as_fd()]);
}
