//! A data plane that sleeps between frames must wake for each, however it falls.
//!
//! There is no test harness, since UCX's variables must be set before any thread starts.
#![allow(clippy::unwrap_used)]

use std::time::{Duration, Instant};

use baton_transfer::{
    DataPlane, Environment, NetworkScope, Ucx,
    room::{Connector, ReceiveHandle, RoomId, SendHandle},
};
use tokio::time::timeout;

/// With `UCX_ADAPTIVE_PROGRESS=y`, UCX 1.13 goes deaf after a few thousand.
const BURSTS: u64 = 20_000;
const PATIENCE: Duration = Duration::from_secs(60);

fn main() {
    let environments = [(); 2].map(|()| Environment::prepare(NetworkScope::ThisHost).unwrap());
    let [receiver, sender] = environments.map(|environment| {
        DataPlane::start(Ucx::start_in(environment).unwrap().allocate(4096).unwrap()).unwrap()
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let room = RoomId::default();
        let mut receive_handle = receiver.receive_handle("sender", room).await.unwrap();
        let send_handle = sender.connect(&receive_handle.rma_target()).await.unwrap();
        for burst in 0..BURSTS {
            let frames = 0..=(burst % 3) as u8;
            for frame in frames.clone() {
                send_handle.notify(room, vec![frame]).await;
                // Gaps this short catch the receiver at each point of falling asleep.
                let next = Instant::now() + Duration::from_micros(burst % 50);
                while Instant::now() < next {}
            }
            for frame in frames {
                let heard = timeout(PATIENCE, receive_handle.frame()).await;
                assert_eq!(heard, Ok(Some(vec![frame])), "in burst {burst}");
            }
        }
    });
}
