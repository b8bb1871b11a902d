//! The copy into a peer's mapped memory.
#![allow(unsafe_code)]

/// Copies past the processor's caches, which spares it reading each line before it overwrites it.
/// Other cores see the bytes before any later store.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    const LINE: usize = 64;
    let head = to.align_offset(LINE).min(bytes);
    let tail = bytes - (bytes - head) % LINE;
    // SAFETY: the three parts make up the caller's range, and the middle one is of whole lines.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
        if head < tail {
            std::arch::asm!(
                "2:",
                ".irp lane, 0, 16, 32, 48",
                "movdqu {vector}, [{from} + {at} + \\lane]",
                "movntdq [{to} + {at} + \\lane], {vector}",
                ".endr",
                "add {at}, 64",
                "cmp {at}, {tail}",
                "jb 2b",
                "sfence",
                from = in(reg) from,
                to = in(reg) to,
                tail = in(reg) tail,
                at = inout(reg) head => _,
                vector = out(xmm_reg) _,
                options(nostack),
            );
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub use std::ptr::copy_nonoverlapping as copy;

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_of_any_length_and_alignment_changes_only_its_own_bytes() {
        let from = Vec::from_iter(1..=200u8);
        for (start, bytes) in (0..64).flat_map(|start| (0..=200).map(move |own| (start, own))) {
            let (mut to, mut expected) = ([0; 300], [0; 300]);
            expected[start..][..bytes].copy_from_slice(&from[..bytes]);
            // SAFETY: both have that many bytes.
            unsafe { super::copy(from.as_ptr(), to[start..].as_mut_ptr(), bytes) };
            assert_eq!(to, expected);
        }
    }
}
