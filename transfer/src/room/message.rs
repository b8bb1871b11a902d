//! What the two sides say. A frame is a version byte, a protobuf message and a CRC-32 of both.

use prost::{Message, Oneof};

use super::RoomError;
use crate::Identity;

const VERSION: u8 = 1;

/// The receiver's incarnation and its count of rooms: never the same twice.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct RoomId {
    #[prost(fixed64, tag = 1)]
    pub incarnation: u64,
    #[prost(uint64, tag = 2)]
    pub number: u64,
}

/// A way into a receiver's KV cache, which the receiver can close.
#[derive(Clone, PartialEq, Message)]
pub struct RmaTarget {
    #[prost(fixed64, tag = 1)]
    pub id: u64,
    #[prost(bytes, tag = 2)]
    pub address: Vec<u8>,
    #[prost(bytes, tag = 3)]
    pub key: Vec<u8>,
    #[prost(uint64, tag = 4)]
    pub memory_start: u64,
    #[prost(uint64, tag = 5)]
    pub memory_bytes: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Transport {
    #[prost(string, tag = 1)]
    pub name: String,
    /// The sender writes the memory directly, so that closing the RMA target does not stop it.
    #[prost(bool, tag = 2)]
    pub shares_memory: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Invite {
    #[prost(message, required, tag = 1)]
    pub room: RoomId,
    #[prost(string, tag = 2)]
    pub request_id: String,
    #[prost(message, required, tag = 3)]
    pub receiver: Identity,
    #[prost(message, required, tag = 4)]
    pub rma_target: RmaTarget,
}

#[derive(Clone, PartialEq, Message)]
pub struct Accept {
    #[prost(message, required, tag = 1)]
    pub sender: Identity,
    #[prost(message, required, tag = 2)]
    pub transport: Transport,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Destination {
    #[prost(uint32, tag = 1)]
    pub pool: u32,
    #[prost(uint32, tag = 2)]
    pub page: u32,
    #[prost(uint64, tag = 3)]
    pub offset: u64,
    #[prost(uint64, tag = 4)]
    pub bytes: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Destinations {
    #[prost(message, repeated, tag = 1)]
    pub parts: Vec<Destination>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Resend {
    /// Positions in the manifest.
    #[prost(uint32, repeated, tag = 1)]
    pub parts: Vec<u32>,
}

/// The receiver's answer to a sentinel. `Close` may come at any time.
#[derive(Clone, PartialEq, Message)]
pub struct Verdict {
    #[prost(oneof = "Order", tags = "1, 2")]
    pub order: Option<Order>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Order {
    #[prost(message, tag = 1)]
    Resend(Resend),
    /// True if the pages were verified.
    #[prost(bool, tag = 2)]
    Close(bool),
}

/// A heartbeat, or with `drained` the sender's last word.
#[derive(Clone, PartialEq, Message)]
pub struct Report {
    /// Every write has landed, and no other will be made.
    #[prost(bool, tag = 1)]
    pub drained: bool,
    #[prost(string, optional, tag = 2)]
    pub failure: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Entry {
    #[prost(uint32, tag = 1)]
    pub pool: u32,
    #[prost(uint32, tag = 2)]
    pub page: u32,
    #[prost(uint64, tag = 3)]
    pub bytes: u64,
    #[prost(fixed32, tag = 4)]
    pub checksum: u32,
}

/// Says that every put of this round has landed, and what the parts must now hold.
#[derive(Clone, PartialEq, Message)]
pub struct Sentinel {
    #[prost(message, required, tag = 1)]
    pub room: RoomId,
    #[prost(fixed64, tag = 2)]
    pub sender_incarnation: u64,
    /// How many times parts have been sent again.
    #[prost(uint32, tag = 3)]
    pub round: u32,
    #[prost(message, repeated, tag = 4)]
    pub manifest: Vec<Entry>,
    #[prost(fixed32, tag = 5)]
    pub checksum: u32,
    /// As in [`SealedChunk`](super::SealedChunk).
    #[prost(uint64, tag = 6)]
    pub reused_tokens: u64,
    #[prost(bytes, tag = 7)]
    pub note: Vec<u8>,
}

pub fn seal(message: &impl Message) -> Vec<u8> {
    frame(&message.encode_to_vec())
}

pub fn frame(body: &[u8]) -> Vec<u8> {
    let mut frame = [&[VERSION], body].concat();
    frame.extend(crc32fast::hash(&frame).to_le_bytes());
    frame
}

pub fn open<M: Message + Default>(frame: &[u8]) -> Result<M, RoomError> {
    let (body, _) = frame
        .split_last_chunk()
        .filter(|(body, checksum)| crc32fast::hash(body).to_le_bytes() == **checksum)
        .ok_or(RoomError::Protocol("a frame is damaged"))?;
    let message = body.strip_prefix(&[VERSION]);
    let message = message.ok_or(RoomError::Protocol("a frame is of another version"))?;
    M::decode(message).or(Err(RoomError::Protocol("a frame is not the message that was due")))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    fn sentinels() -> impl Strategy<Value = Sentinel> {
        let entry = any::<(u32, u32, u64, u32)>().prop_map(|(pool, page, bytes, checksum)| Entry {
            pool,
            page,
            bytes,
            checksum,
        });
        (any::<(u64, u64, u64, u32, u32)>(), vec(entry, 0..20)).prop_map(
            |((incarnation, number, sender_incarnation, round, checksum), manifest)| {
                let room = RoomId { incarnation, number };
                Sentinel {
                    room,
                    sender_incarnation,
                    round,
                    manifest,
                    checksum,
                    reused_tokens: 9,
                    note: vec![1],
                }
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_sentinel_opens_whole_or_not_at_all(sentinel in sentinels(), at: Index, bit in 0..8u8) {
            let mut frame = seal(&sentinel);
            prop_assert_eq!(open(&frame), Ok(sentinel));
            let at = at.index(frame.len());
            prop_assert!(open::<Sentinel>(&frame[..at]).is_err());
            frame[at] ^= 1u8 << bit;
            prop_assert!(open::<Sentinel>(&frame).is_err());
        }

        #[test]
        fn noise_under_a_good_checksum_is_refused_or_is_a_message(noise in vec(0..48u8, 0..24)) {
            crate::room::invariants::check_frame(&noise);
        }
    }
}
