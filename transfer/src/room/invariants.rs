//! What must hold for any frame. The property test and the fuzzer both check it.

use std::fmt::Debug;

use prost::Message;

use super::{
    Part, RmaTarget,
    message::{Accept, Destinations, Invite, Report, Sentinel, Verdict, frame, open, seal},
    receiver::checksums,
    sender::positions,
};

const MEMORY_BYTES: u64 = 1 << 20;

/// Whatever is under a good CRC is refused, or is a message that means the same when it is sent
/// again. Destinations that pass lie in memory, and a manifest that passes lists the right parts.
pub fn check_frame(body: &[u8]) {
    reopen::<Invite>(body);
    reopen::<Accept>(body);
    reopen::<Verdict>(body);
    reopen::<Report>(body);
    let target = RmaTarget { memory_bytes: MEMORY_BYTES, ..RmaTarget::default() };
    if let Some(Destinations { parts }) = reopen(body)
        && let Ok(positions) = positions(&parts, &target)
    {
        for (position, part) in parts.iter().enumerate() {
            assert_eq!(positions.get(&(part.pool, part.page)), Some(&position));
            assert!(u128::from(part.offset) + u128::from(part.bytes) <= MEMORY_BYTES.into());
        }
    }
    let asked = [Part { pool: 1, page: 2, bytes: 8..11 }];
    if let Some(sentinel) = reopen::<Sentinel>(body)
        && let Ok(checksums) = checksums(&sentinel, &asked)
    {
        let listed = sentinel.manifest.iter().map(|e| (e.pool, e.page, e.bytes, e.checksum));
        assert_eq!(Vec::from_iter(listed), [(1, 2, 3, checksums[0])]);
    }
}

fn reopen<M: Message + Default + PartialEq + Debug>(body: &[u8]) -> Option<M> {
    let whole = frame(body);
    let mut damaged = whole.clone();
    damaged[usize::from(*body.first()?) % whole.len()] ^= 1;
    assert!(open::<M>(&damaged).is_err());
    let message = open(&whole).ok()?;
    assert_eq!(open::<M>(&seal(&message)).as_ref(), Ok(&message));
    Some(message)
}
