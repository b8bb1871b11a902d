//! The side that writes.

use std::{collections::HashMap, ops::Range, pin::pin, time::Duration};

use futures::{Stream, StreamExt};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::{
    ControlStream, HEARTBEAT, Hold, LocalPeer, Part, RoomError, SLOWEST_BYTES_PER_SECOND, by,
    manifest,
    message::{self, *},
    soon,
};
use crate::{
    DataPlaneError,
    audit::{Outcome, Record, Repair, Side},
};

/// Parts that are final, each with its CRC-32.
pub struct SealedChunk {
    pub parts: Vec<(Part, u32)>,
    pub hold: Hold,
    /// How much of the prompt the sender found cached. The receiver and the log are told.
    pub reused_tokens: u64,
    /// Whatever else the sender's worker tells the receiver's. The last chunk's is delivered.
    pub note: Vec<u8>,
}

/// A copy from this process's KV cache to an offset in the receiver's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Put {
    pub from: Range<usize>,
    pub to: u64,
}

pub trait Connector {
    type SendHandle: SendHandle;

    fn connect(
        &self,
        rma_target: &RmaTarget,
    ) -> impl Future<Output = Result<Self::SendHandle, DataPlaneError>> + Send;
}

/// A connection through one RMA target. Once it has failed, it stays failed.
pub trait SendHandle: Send + Sync {
    fn transport(&self) -> Transport;

    /// Starts the copies, which land in any order and at any time before the next flush ends.
    fn put(&self, puts: Vec<Put>, hold: Hold) -> impl Future<Output = ()> + Send;

    fn flush(&self) -> impl Future<Output = Result<(), DataPlaneError>> + Send;

    /// Sends a frame, which may overtake puts.
    fn notify(&self, room: RoomId, frame: Vec<u8>) -> impl Future<Output = ()> + Send;

    /// Fails the connection. Afterwards only what the network already holds can still land.
    fn sever(&self) -> impl Future<Output = ()> + Send;
}

/// The sender's end of a room that it has accepted.
pub struct Sender<'a, O> {
    local: &'a LocalPeer,
    control: ControlStream,
    send_handle: O,
    invite: Invite,
    record: Record,
    opened: Instant,
    /// What each part of the manifest was sent from, once it has been.
    sent: Vec<Option<Sent>>,
    unflushed_bytes: usize,
}

#[derive(Clone)]
struct Sent {
    entry: Entry,
    put: Put,
    hold: Hold,
}

impl<'a, O: SendHandle> Sender<'a, O> {
    /// Waits for the invitation and connects to its RMA target.
    pub async fn accept(
        local: &'a LocalPeer,
        mut control: ControlStream,
        connector: &impl Connector<SendHandle = O>,
    ) -> Result<Self, RoomError> {
        let opened = Instant::now();
        let invite: Invite = by(soon(), control.hear()).await?;
        let send_handle = by(soon(), connector.connect(&invite.rma_target)).await?;
        // Connecting is lazy. It must be over before there is anything to write, or a late first
        // put might find another RMA target at the address of one that was closed.
        if let Err(error) = by(soon(), send_handle.flush()).await {
            send_handle.sever().await;
            return Err(error);
        }
        let accept = Accept { sender: local.identity.clone(), transport: send_handle.transport() };
        control.say(&accept);
        let mut record = Record::new(Side::Sender, invite.room, &invite.request_id);
        record.receiver = Some((&invite.receiver).into());
        record.sender = Some((&accept.sender).into());
        record.transport = Some(accept.transport.name);
        Ok(Self {
            local,
            control,
            send_handle,
            invite,
            record,
            opened,
            sent: vec![],
            unflushed_bytes: 0,
        })
    }

    pub fn transport(&self) -> Transport {
        self.send_handle.transport()
    }

    /// Sends what the receiver asks for out of `chunks`. Run it to its end: the receiver's pages
    /// stay in quarantine until it hears that this side has drained.
    pub async fn send(
        mut self,
        chunks: impl Stream<Item = Result<SealedChunk, String>>,
    ) -> Result<(), RoomError> {
        let result = self.deliver(chunks).await;
        if let (Err(error), Outcome::Aborted) = (&result, self.record.outcome) {
            self.record.reason = Some(error.to_string());
            self.write_record();
        }
        let failure = result.as_ref().err().map(RoomError::to_string);
        let drained = self.drain().await;
        self.control.say(&Report { drained, failure });
        result
    }

    async fn deliver(
        &mut self,
        chunks: impl Stream<Item = Result<SealedChunk, String>>,
    ) -> Result<(), RoomError> {
        let Destinations { parts } = by(soon(), self.control.hear()).await?;
        let note = self.put_all(&parts, chunks).await?;
        let manifest: Vec<Entry> = self.sent.iter().flatten().map(|sent| sent.entry).collect();
        let contents = manifest::contents(&manifest, &self.local.pools);
        let bytes = contents.bytes();
        let mut sentinel = Sentinel {
            room: self.invite.room,
            sender_incarnation: self.local.identity.incarnation,
            round: 0,
            reused_tokens: self.record.reused_tokens,
            note,
            checksum: contents.checksum.0,
            manifest,
        };
        self.record.contents = Some(contents);
        loop {
            self.flush().await?;
            self.record.outcome = Outcome::Sent;
            self.write_record();
            self.send_handle.notify(sentinel.room, message::seal(&sentinel)).await;
            match by(deadline_for(bytes), self.control.hear::<Verdict>()).await?.order {
                Some(Order::Close(true)) => return Ok(()),
                Some(Order::Resend(Resend { parts })) => {
                    sentinel.round += 1;
                    self.put_again(&parts, sentinel.round).await?;
                }
                _ => return Err(RoomError::Withdrawn),
            }
        }
    }

    /// Gives the last chunk's note.
    async fn put_all(
        &mut self,
        destinations: &[Destination],
        chunks: impl Stream<Item = Result<SealedChunk, String>>,
    ) -> Result<Vec<u8>, RoomError> {
        let mut missing = positions(destinations, &self.invite.rma_target)?;
        self.sent = vec![None; destinations.len()];
        let mut chunks = pin!(chunks);
        let mut next_beat = Instant::now() + HEARTBEAT;
        let mut last_note = Vec::new();
        while !missing.is_empty() {
            let chunk = tokio::select! {
                biased;
                verdict = self.control.hear::<Verdict>() => {
                    return Err(verdict.err().unwrap_or(RoomError::Withdrawn));
                }
                () = sleep_until(next_beat) => {
                    beat(&self.control.outgoing);
                    next_beat = Instant::now() + HEARTBEAT;
                    continue;
                }
                chunk = chunks.next() => chunk,
            };
            let chunk = chunk.ok_or(RoomError::Protocol("it asked for an unknown part"))?;
            let SealedChunk { parts, hold, reused_tokens, note } =
                chunk.map_err(RoomError::Source)?;
            self.record.reused_tokens = reused_tokens;
            last_note = note;
            let mut puts = Vec::new();
            for (Part { pool, page, bytes: from }, checksum) in parts {
                let Some(position) = missing.remove(&(pool, page)) else { continue };
                let Destination { offset, bytes, .. } = destinations[position];
                if bytes != from.len() as u64 {
                    return Err(RoomError::Protocol("a destination is not the size of its part"));
                }
                let entry = Entry { pool, page, bytes, checksum };
                let put = Put { from, to: offset };
                puts.push(put.clone());
                self.sent[position] = Some(Sent { entry, put, hold: hold.clone() });
            }
            self.put(merged(puts), hold).await;
        }
        Ok(last_note)
    }

    async fn put_again(&mut self, positions: &[u32], round: u32) -> Result<(), RoomError> {
        if round > super::receiver::MOST_RESENDS || positions.len() > self.sent.len() {
            return Err(RoomError::Protocol("it asked for too many parts again"));
        }
        for &position in positions {
            let sent = self.sent.get(position as usize).cloned().flatten();
            let Sent { entry, put, hold } =
                sent.ok_or(RoomError::Protocol("it asked again for an unknown part"))?;
            let pool = manifest::pool_name(&self.local.pools, entry.pool);
            self.record.note_repair(Repair { pool, page: entry.page, round });
            self.put(vec![put], hold).await;
        }
        Ok(())
    }

    async fn put(&mut self, puts: Vec<Put>, hold: Hold) {
        self.unflushed_bytes += puts.iter().map(|put| put.from.len()).sum::<usize>();
        self.send_handle.put(puts, hold).await;
    }

    /// Returns once every put has landed. A connection that cannot say so in time is severed.
    async fn flush(&mut self) -> Result<(), RoomError> {
        let deadline = deadline_for(std::mem::take(&mut self.unflushed_bytes) as u64);
        let flushed = {
            let mut flushed = pin!(by(deadline, self.send_handle.flush()));
            loop {
                match tokio::time::timeout(HEARTBEAT, &mut flushed).await {
                    Ok(flushed) => break flushed,
                    Err(_) => beat(&self.control.outgoing),
                }
            }
        };
        if flushed.is_err() {
            self.send_handle.sever().await;
        }
        flushed
    }

    /// Whether no write of this room can land any more.
    async fn drain(&mut self) -> bool {
        // Shared memory has no network to hold a write back, so severing is enough there.
        self.flush().await.is_ok() || self.send_handle.transport().shares_memory
    }

    fn write_record(&mut self) {
        self.record.stamp(self.opened.elapsed());
        self.local.journal.write(&self.record);
    }
}

fn beat(control: &mpsc::Sender<Vec<u8>>) {
    // Half of the control stream stays free, so that a receiver that was deaf still finds the last
    // report.
    if control.capacity() > ControlStream::CAPACITY / 2 {
        let _ = control.try_send(message::seal(&Report::default()));
    }
}

fn deadline_for(bytes: u64) -> Instant {
    soon() + Duration::from_secs_f64(bytes as f64 / SLOWEST_BYTES_PER_SECOND)
}

/// Where each pool and page stands in the list, once the list is known to be sound.
pub(super) fn positions(
    destinations: &[Destination],
    rma_target: &RmaTarget,
) -> Result<HashMap<(u32, u32), usize>, RoomError> {
    let mut positions = HashMap::new();
    for (position, part) in destinations.iter().enumerate() {
        if part.offset.checked_add(part.bytes).is_none_or(|end| end > rma_target.memory_bytes) {
            return Err(RoomError::Protocol("a destination lies outside the KV cache"));
        }
        if positions.insert((part.pool, part.page), position).is_some() {
            return Err(RoomError::Protocol("a part has two destinations"));
        }
    }
    Ok(positions)
}

/// Joins the copies that are adjacent on both sides.
fn merged(mut puts: Vec<Put>) -> Vec<Put> {
    puts.sort_unstable_by_key(|put| put.from.start);
    puts.dedup_by(|next, run| {
        let adjacent = run.from.end == next.from.start && run.to + run.from.len() as u64 == next.to;
        if adjacent {
            run.from.end = next.from.end;
        }
        adjacent
    });
    puts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_merge_only_where_both_sides_are_adjacent() {
        let put = |from, to| Put { from, to };
        let puts = vec![put(8..12, 108), put(0..4, 100), put(12..16, 0), put(4..8, 104)];
        assert_eq!(merged(puts), [put(0..12, 100), put(12..16, 0)]);
        assert_eq!(merged(vec![put(0..4, 0), put(8..12, 4)]).len(), 2);
    }

    #[test]
    fn destinations_outside_the_cache_or_named_twice_are_refused() {
        let rma_target = RmaTarget { memory_bytes: 100, ..RmaTarget::default() };
        let part = |page, offset, bytes| Destination { pool: 0, page, offset, bytes };
        assert!(positions(&[part(0, 0, 50), part(1, 50, 50)], &rma_target).is_ok());
        for bad in [part(1, 51, 50), part(1, u64::MAX, 2), part(0, 50, 50)] {
            assert!(positions(&[part(0, 0, 50), bad], &rma_target).is_err());
        }
    }
}
