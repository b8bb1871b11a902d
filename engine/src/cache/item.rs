//! A page or a snapshot as the lower tiers keep it.

use super::{Extent, Name, Sealed};

/// The last byte is the version of the format.
const MAGIC: &[u8; 8] = b"BATONKV\x01";

/// A header that says what it is, the parts' CRCs, a CRC of those, and the parts.
pub(super) struct Item<'a> {
    pub checksums: Vec<u32>,
    /// With where each belongs on the device.
    pub parts: Vec<(usize, &'a [u8])>,
}

impl<'a> Item<'a> {
    pub fn header(name: Name, checksums: &[u32]) -> Vec<u8> {
        let numbers = [name.kind as u32, name.ordinal].into_iter().chain(checksums.iter().copied());
        let mut header = [&MAGIC[..], &name.key.0].concat();
        header.extend(numbers.flat_map(u32::to_le_bytes));
        header.extend(crc32fast::hash(&header).to_le_bytes());
        header
    }

    /// Copies it from the device. It also gives the CRCs of what was copied.
    pub fn of(name: Name, sealed: &Sealed) -> (Vec<u8>, Vec<u32>) {
        let mut bytes = Self::header(name, &sealed.checksums);
        let ranges = Extent::ranges(sealed.block.extents());
        let start = bytes.len();
        bytes.resize(start + ranges.iter().map(|range| range.len()).sum::<usize>(), 0);
        let mut rest = &mut bytes[start..];
        let place = |range: &std::ops::Range<usize>| {
            Some((range.start, rest.split_off_mut(..range.len())?))
        };
        let mut parts = Vec::from_iter(ranges.iter().filter_map(place));
        sealed.block.cache.memory().copy_out(&mut parts);
        let checksums = parts.iter().map(|(_, part)| crc32fast::hash(part)).collect();
        (bytes, checksums)
    }

    pub fn parse(name: Name, extents: &[Extent], bytes: &'a [u8]) -> Result<Self, String> {
        let header_bytes = Self::header(name, &[]).len() + 4 * extents.len();
        let expected =
            header_bytes + extents.iter().map(|extent| extent.bytes.len()).sum::<usize>();
        if bytes.len() != expected {
            return Err(format!("it has {} bytes, and should have {expected}", bytes.len()));
        }
        let (header, mut rest) = bytes.split_at(header_bytes);
        let listed =
            header[..header_bytes - 4].as_rchunks().1.iter().map(|&word| u32::from_le_bytes(word));
        let checksums = Vec::from_iter(listed.skip(header_bytes / 4 - 1 - extents.len()));
        if header != Self::header(name, &checksums) {
            return Err("its header is damaged, or is another page's".into());
        }
        let part =
            |extent: &Extent| Some((extent.bytes.start, rest.split_off(..extent.bytes.len())?));
        Ok(Self { checksums, parts: extents.iter().filter_map(part).collect() })
    }
}
