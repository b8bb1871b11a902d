//! What must hold for any log. The property test and the fuzzer both check it.

use std::path::Path;

use super::{AuditError, Checksum, Contents, Outcome, Record, Rooms, Side};
use crate::room::RoomId;

/// Each room is counted once, and whatever lies around a whole record does not cost it. A byte of
/// 0xE0 or more stands for a record, which the two bytes after it then damage.
pub fn check_log(mut bytes: &[u8]) {
    let mut log = Vec::new();
    while let Some(&byte) = bytes.split_off_first() {
        if byte < 0xE0 {
            log.push(byte);
            continue;
        }
        let mut line = line(&chosen_record(byte & 1, byte >> 1));
        if let Some(&[at, new]) = bytes.split_off(..2) {
            line.get_mut(2 * usize::from(at)).into_iter().for_each(|old| *old = new);
        }
        log.extend(line);
    }
    let last = chosen_record(9, 0);
    log.extend([b"\n", &line(&last)[..]].concat());

    let mut rooms = Rooms::default();
    if let Err(error) = rooms.read_log(Path::new("log"), &log[..]) {
        return assert!(matches!(error, AuditError::Newer { version: 2.., .. }), "{error}");
    }
    assert!(rooms.story(|own| own.room == last.room).contains(&&last));
    let all = rooms.summary();
    assert_eq!(all.rooms, all.matched + all.repaired + all.aborted + all.mismatched + all.unpaired);
}

fn chosen_record(number: u8, choices: u8) -> Record {
    let side = [Side::Sender, Side::Receiver][usize::from(choices & 1)];
    let outcomes = [Outcome::Sent, Outcome::Verified, Outcome::Repaired, Outcome::Aborted];
    record(number.into(), side, outcomes[usize::from(choices >> 1 & 3)], (choices & 8).into())
}

pub(super) fn record(number: u64, side: Side, outcome: Outcome, checksum: u32) -> Record {
    let contents = Some(Contents { checksum: Checksum(checksum), pools: Vec::new() });
    Record { outcome, contents, ..Record::new(side, RoomId { incarnation: 1, number }, "r") }
}

pub(super) fn line(record: &Record) -> Vec<u8> {
    format!("{}\n", serde_json::json!(record)).into()
}
