//! Damages a running CPU worker, as failing memory would.

use std::{fs, os::unix::fs::FileExt};

use crate::Checkpoint;

/// Every token's keys in the first layer depend on it.
const TENSOR: &str = "layers.0.attn_norm.weight";
const BIT: u8 = 0x40;

/// Flips a bit of one weight of a bf16 V4, in a process that the test has started.
pub fn change_weight_in_memory(pid: u32, model: &str) {
    flip(pid, model, 0);
}

pub fn restore_weight_in_memory(pid: u32, model: &str) {
    flip(pid, model, BIT);
}

/// `flipped` is how the weight differs from the checkpoint's now.
fn flip(pid: u32, model: &str, flipped: u8) {
    let mut widened = Vec::new();
    Checkpoint::copy_of(model).edit(TENSOR, |_, bytes| {
        widened.extend(bytes.chunks(2).flat_map(|half| [0, 0, half[0], half[1]]));
    });
    widened[2] ^= flipped;
    flip_in_memory(pid, &widened, 2, BIT);
}

/// Flips the bits of `mask` in the byte at `offset` of every copy of `needle` that the process has.
pub fn flip_in_memory(pid: u32, needle: &[u8], offset: usize, mask: u8) {
    let memory =
        fs::File::options().read(true).write(true).open(format!("/proc/{pid}/mem")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let mut copies = 0;
    for mapping in maps.lines().filter(|line| line.contains(" rw-p ")) {
        let (start, end) = mapping.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        // A mapping may have gone since it was listed.
        let length = memory.read_at(&mut bytes, start).unwrap_or(0);
        for at in memchr::memmem::find_iter(&bytes[..length], needle) {
            memory.write_all_at(&[needle[offset] ^ mask], start + (at + offset) as u64).unwrap();
            copies += 1;
        }
    }
    assert!(copies > 0, "the bytes were not found in memory");
}
