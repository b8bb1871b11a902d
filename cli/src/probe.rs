//! `baton probe`, which asks a worker on this host how it is, for a container's probes.

use std::{net::SocketAddr, time::Duration};

use baton_proto::{StatusRequest, worker_client::WorkerClient};
use baton_service::{DECODE_PORT, Sourced};

use crate::{Failure, up::reachable};

const PATIENCE: Duration = Duration::from_secs(5);

pub fn run(settings: Sourced) -> Result<(), Failure> {
    let address = reachable(SocketAddr::new(
        settings.process.host,
        settings.process.port.unwrap_or(DECODE_PORT),
    ));
    baton_service::runtime(1)?.block_on(async {
        let mut client = WorkerClient::new(baton_proto::connect(
            &address.to_string(),
            &settings.security.credentials()?,
        )?);
        let status =
            tokio::time::timeout(PATIENCE, client.get_status(StatusRequest::default())).await;
        let status = status
            .or(Err("the worker did not answer"))?
            .map_err(|status| baton_proto::describe(&status))?;
        status.into_inner().fault.map_or(Ok(()), |fault| Err(fault.into()))
    })
}
