//! One line of the audit log. It never holds text or tokens of a prompt.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Identity, room::RoomId};

pub(super) const VERSION: u32 = 1;
/// Repairs past this many are counted but not listed, which bounds the length of a line.
const MOST_LISTED_REPAIRS: usize = 64;
const LONGEST_TEXT_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub time: jiff::Timestamp,
    pub side: Side,
    pub room: String,
    pub request_id: String,
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub sender: Option<Peer>,
    pub receiver: Option<Peer>,
    pub transport: Option<String>,
    /// What the sender sealed, or what the receiver found in its own memory.
    pub contents: Option<Contents>,
    /// How much of the prompt the sender found cached.
    pub reused_tokens: u64,
    pub repaired_parts: usize,
    pub repairs: Vec<Repair>,
    /// Since this side opened the room.
    pub elapsed_us: u64,
}

/// The other kind of line: something cached was found damaged, and was not used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DamageRecord {
    pub version: u32,
    pub time: jiff::Timestamp,
    pub side: Side,
    pub worker: Peer,
    pub cache_damage: CacheDamage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheDamage {
    pub tier: String,
    pub pool: Option<String>,
    pub page: u32,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    #[serde(rename = "prefill")]
    Sender,
    #[serde(rename = "decode")]
    Receiver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// Every put has landed and the sentinel is about to go.
    Sent,
    Verified,
    /// Verified after parts were sent again.
    Repaired,
    /// The pages were not used.
    Aborted,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub id: String,
    pub incarnation: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    pub checksum: Checksum,
    pub pools: Vec<PoolContents>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolContents {
    pub name: String,
    pub pages: usize,
    pub bytes: u64,
    pub checksum: Checksum,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repair {
    pub pool: String,
    pub page: u32,
    pub round: u32,
}

/// A CRC-32, written as eight hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Checksum(pub u32);

impl Record {
    /// The record of a room that has come to nothing so far.
    pub fn new(side: Side, room: RoomId, request_id: &str) -> Self {
        Self {
            version: VERSION,
            time: jiff::Timestamp::UNIX_EPOCH,
            side,
            room: room.to_string(),
            request_id: clipped(request_id),
            outcome: Outcome::Aborted,
            reason: None,
            sender: None,
            receiver: None,
            transport: None,
            contents: None,
            reused_tokens: 0,
            repaired_parts: 0,
            repairs: Vec::new(),
            elapsed_us: 0,
        }
    }

    pub(crate) fn note_repair(&mut self, repair: Repair) {
        self.repaired_parts += 1;
        if self.repairs.len() < MOST_LISTED_REPAIRS {
            self.repairs.push(repair);
        }
    }

    /// Readies the record to be written.
    pub(crate) fn stamp(&mut self, elapsed: Duration) {
        self.time = jiff::Timestamp::now();
        self.elapsed_us = elapsed.as_micros() as u64;
        self.reason = self.reason.as_deref().map(clipped);
        self.transport = self.transport.as_deref().map(clipped);
    }
}

impl Contents {
    pub fn bytes(&self) -> u64 {
        self.pools.iter().fold(0, |sum, pool| sum.saturating_add(pool.bytes))
    }
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sender => "prefill",
            Self::Receiver => "decode",
        }
    }
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sent => "sent",
            Self::Verified => "verified",
            Self::Repaired => "repaired",
            Self::Aborted => "aborted",
        }
    }
}

/// Text from a peer may be of any length.
fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(LONGEST_TEXT_BYTES)].into()
}

impl From<&Identity> for Peer {
    fn from(identity: &Identity) -> Self {
        Self { id: clipped(&identity.name), incarnation: format!("{:016x}", identity.incarnation) }
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:08x}", self.0)
    }
}

impl From<Checksum> for String {
    fn from(checksum: Checksum) -> Self {
        checksum.to_string()
    }
}

impl TryFrom<String> for Checksum {
    type Error = std::num::ParseIntError;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        u32::from_str_radix(&digits, 16).map(Self)
    }
}
