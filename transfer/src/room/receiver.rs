//! The side whose pages are written.

use std::time::Duration;

use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    ControlStream, LocalPeer, Part, RoomError, SILENCE, by, manifest,
    message::{self, *},
    soon,
};
use crate::{
    Identity,
    audit::{Outcome, Record, Repair, Side},
};

/// How often damaged parts are asked for again before the room is given up.
pub(super) const MOST_RESENDS: u32 = 2;
/// How long a sender may take to drain before its RMA target is closed, which fails its other
/// rooms.
const DRAIN_GRACE: Duration = Duration::from_secs(2);

/// The pages of a room in each stage of their life. Only these functions move them on.
pub trait ReceiveBuffer: Send {
    type Exposed: Send;
    type Verified: Send;
    type Quarantined: Send;

    fn parts(&self) -> Vec<Part>;

    fn expose(self) -> Self::Exposed;

    /// Gives the CRC-32 of each part as it lies in memory, and the pages if all are as expected.
    fn check(
        pages: Self::Exposed,
        expected: &[u32],
    ) -> (Vec<u32>, Result<Self::Verified, Self::Exposed>);

    fn quarantine(pages: Self::Exposed) -> Self::Quarantined;

    fn release(pages: Self::Quarantined);
}

/// One room's share of an RMA target.
pub trait ReceiveHandle: Send + Sync {
    fn rma_target(&self) -> RmaTarget;

    /// The next frame for this room, or `None` once the RMA target has closed.
    fn frame(&mut self) -> impl Future<Output = Option<Vec<u8>>> + Send;

    /// Closes the RMA target for all its rooms. Afterwards nothing from the network lands.
    fn close(&self) -> impl Future<Output = ()> + Send;

    /// Returns once the process has certainly gone.
    fn exit_of(&self, sender: &Identity) -> impl Future<Output = ()> + Send;
}

/// The receiver's end of a room.
pub struct Receiver<'a, I> {
    local: &'a LocalPeer,
    control: ControlStream,
    receive_handle: I,
    room: RoomId,
    record: Record,
    opened: Instant,
    drained: bool,
    note: Vec<u8>,
}

/// What came of a room.
pub struct Arrival<P> {
    pub pages: P,
    pub transport: Transport,
    /// How much of the prompt the sender found cached.
    pub reused_tokens: u64,
    /// As in [`SealedChunk`](super::SealedChunk).
    pub note: Vec<u8>,
}

type Answer<L> = oneshot::Sender<Result<Arrival<<L as ReceiveBuffer>::Verified>, RoomError>>;

impl<'a, I: ReceiveHandle> Receiver<'a, I> {
    pub fn invite(
        local: &'a LocalPeer,
        control: ControlStream,
        receive_handle: I,
        room: RoomId,
        request: &str,
    ) -> Self {
        let receiver = local.identity.clone();
        let mut record = Record::new(Side::Receiver, room, request);
        record.receiver = Some((&receiver).into());
        control.say(&Invite {
            room,
            request_id: request.into(),
            receiver,
            rma_target: receive_handle.rma_target(),
        });
        Self {
            local,
            control,
            receive_handle,
            room,
            record,
            opened: Instant::now(),
            drained: false,
            note: Vec::new(),
        }
    }

    /// Only waits for the sender to connect, and exposes no page. The sender's own deadline passes
    /// first, so that its reason is heard.
    pub async fn try_link(mut self) -> Result<(), RoomError> {
        by(soon() + SILENCE, self.control.hear::<Accept>()).await.map(drop)
    }

    /// Has `pages` filled and answers with them, or with why not. Dropping the other end of
    /// `answer` withdraws the request. Run this to its end, which comes when nobody can write to
    /// abandoned pages any more: it frees them then.
    pub async fn receive<L: ReceiveBuffer>(mut self, pages: L, mut answer: Answer<L>) {
        let accepted = tokio::select! {
            biased;
            () = answer.closed() => Err(RoomError::Withdrawn),
            accept = by(soon(), self.control.hear::<Accept>()) => accept,
        };
        let accept = match accepted {
            Ok(accept) => accept,
            Err(error) => return self.abandon::<L>(error, answer),
        };
        self.record.sender = Some((&accept.sender).into());
        self.record.transport = Some(accept.transport.name.clone());

        let parts = pages.parts();
        let exposed = pages.expose();
        self.control.say(&Destinations { parts: parts.iter().map(destination).collect() });
        match self.fill::<L>(exposed, &parts, &accept.sender, &mut answer).await {
            Ok(pages) => {
                let repaired = self.record.repaired_parts > 0;
                self.close(if repaired { Outcome::Repaired } else { Outcome::Verified });
                let transport = accept.transport;
                let reused_tokens = self.record.reused_tokens;
                let note = std::mem::take(&mut self.note);
                let _ = answer.send(Ok(Arrival { pages, transport, reused_tokens, note }));
                // Hanging up first might cost the sender the verdict.
                let _ = timeout(SILENCE, self.control.last_report()).await;
            }
            Err((error, exposed)) => {
                let quarantined = L::quarantine(exposed);
                self.abandon::<L>(error, answer);
                self.last_write(&accept).await;
                L::release(quarantined);
            }
        }
    }

    async fn fill<L: ReceiveBuffer>(
        &mut self,
        mut pages: L::Exposed,
        parts: &[Part],
        sender: &Identity,
        answer: &mut Answer<L>,
    ) -> Result<L::Verified, (RoomError, L::Exposed)> {
        let mut round = 0;
        loop {
            let sentinel = tokio::select! {
                biased;
                () = answer.closed() => Err(RoomError::Withdrawn),
                sentinel = self.sentinel(sender, round) => sentinel,
            };
            let expected = match sentinel.and_then(|sentinel| checksums(&sentinel, parts)) {
                Ok(expected) => expected,
                Err(error) => return Err((error, pages)),
            };
            let (found, checked) = L::check(pages, &expected);
            self.record.contents =
                Some(manifest::contents(&entries(parts, &found), &self.local.pools));
            pages = match checked {
                Ok(verified) => return Ok(verified),
                Err(exposed) => exposed,
            };

            let damaged = (0..parts.len()).filter(|&at| found.get(at) != expected.get(at));
            let damaged: Vec<u32> = damaged.map(|at| at as u32).collect();
            metrics::counter!("baton_checksum_failures_total").increment(damaged.len() as u64);
            if round == MOST_RESENDS {
                return Err((RoomError::Damaged(damaged.len()), pages));
            }
            round += 1;
            for part in damaged.iter().map(|&at| &parts[at as usize]) {
                let pool = manifest::pool_name(&self.local.pools, part.pool);
                self.record.note_repair(Repair { pool, page: part.page, round });
            }
            self.control.say(&Verdict { order: Some(Order::Resend(Resend { parts: damaged })) });
        }
    }

    /// Waits for the sentinel of `round`, for as long as the sender shows signs of life.
    async fn sentinel(&mut self, sender: &Identity, round: u32) -> Result<Sentinel, RoomError> {
        let mut deadline = soon();
        loop {
            tokio::select! {
                biased;
                frame = self.receive_handle.frame() => {
                    let sentinel: Sentinel = message::open(&frame.ok_or(RoomError::Fenced)?)?;
                    let from = (sentinel.room, sentinel.sender_incarnation, sentinel.round);
                    if from == (self.room, sender.incarnation, round) {
                        self.record.reused_tokens = sentinel.reused_tokens;
                        self.note.clone_from(&sentinel.note);
                        return Ok(sentinel);
                    }
                }
                report = self.control.hear::<Report>() => {
                    let Report { drained, failure } = report?;
                    self.drained |= drained;
                    if let Some(failure) = failure {
                        return Err(RoomError::HungUp(failure));
                    }
                    deadline = soon();
                }
                () = sleep_until(deadline) => return Err(RoomError::Silent),
            }
        }
    }

    /// Returns once the sender has drained or has been fenced. Time alone never ends it.
    async fn last_write(&mut self, Accept { sender, transport }: &Accept) {
        let drained = async {
            if !self.drained && !self.control.last_report().await {
                std::future::pending::<()>().await;
            }
        };
        let fenced = async {
            if transport.shares_memory {
                self.receive_handle.exit_of(sender).await;
            } else {
                sleep(DRAIN_GRACE).await;
                self.receive_handle.close().await;
            }
            metrics::counter!("baton_fences_total").increment(1);
        };
        tokio::select! {
            biased;
            () = drained => {}
            () = fenced => {}
        }
    }

    fn abandon<L: ReceiveBuffer>(&mut self, error: RoomError, answer: Answer<L>) {
        self.record.reason = Some(error.to_string());
        self.close(Outcome::Aborted);
        let _ = answer.send(Err(error));
    }

    fn close(&mut self, outcome: Outcome) {
        self.record.outcome = outcome;
        self.record.stamp(self.opened.elapsed());
        self.local.journal.write(&self.record);
        self.control.say(&Verdict { order: Some(Order::Close(outcome != Outcome::Aborted)) });
    }
}

impl ControlStream {
    /// Whether the sender said that it had drained, before the control stream ended.
    async fn last_report(&mut self) -> bool {
        loop {
            match self.hear::<Report>().await {
                Ok(Report { drained: true, .. }) => return true,
                Err(RoomError::HungUp(_)) => return false,
                _ => {}
            }
        }
    }
}

fn destination(Part { pool, page, bytes }: &Part) -> Destination {
    Destination { pool: *pool, page: *page, offset: bytes.start as u64, bytes: bytes.len() as u64 }
}

fn entries(parts: &[Part], checksums: &[u32]) -> Vec<Entry> {
    let entry = |(part, &checksum): (&Part, &u32)| Entry {
        pool: part.pool,
        page: part.page,
        bytes: part.bytes.len() as u64,
        checksum,
    };
    parts.iter().zip(checksums).map(entry).collect()
}

/// The manifest's checksums, if it lists exactly the parts that were asked for.
pub(super) fn checksums(sentinel: &Sentinel, parts: &[Part]) -> Result<Vec<u32>, RoomError> {
    let checksums: Vec<u32> = sentinel.manifest.iter().map(|entry| entry.checksum).collect();
    if checksums.len() != parts.len() || entries(parts, &checksums) != sentinel.manifest {
        return Err(RoomError::Protocol("the manifest does not list the parts asked for"));
    }
    if manifest::checksum(&sentinel.manifest) != sentinel.checksum {
        return Err(RoomError::Protocol("the room's checksum does not match its manifest"));
    }
    Ok(checksums)
}
