//! What must hold for any file of the disk cache. The property test and the fuzzer both check it.

use baton_prefix::Key;

use super::{
    Extent, Name,
    disk::{file_name, name_of},
    item::Item,
    layout::Kind,
};

/// A file opens only under its own name, and only if it is just what would have been written. The
/// first three bytes choose the item's shape, and the rest is its parts, its damage and a file
/// name.
pub fn check_cache_file(bytes: &[u8]) {
    let &[first, second, ordinal, ref noise @ ..] = bytes else { return };
    let kind = if ordinal % 2 == 0 { Kind::Page } else { Kind::Snapshot };
    let name = Name { key: Key([first; 32]), kind, ordinal: ordinal.into() };
    assert_eq!(name_of(&file_name(&name)), Some(name));
    if let Ok(text) = str::from_utf8(noise) {
        assert!(name_of(text).is_none_or(|found| file_name(&found) == text), "{text:?}");
    }

    let lengths = [first % 16, second % 16].map(usize::from);
    let extents = lengths.map(|length| Extent { pool: 0, page: 0, bytes: 64..64 + length });
    let contents = Vec::from_iter(noise.iter().chain(&[0; 32]).copied().take(lengths.iter().sum()));
    let parts = <[_; 2]>::from(contents.split_at(lengths[0]));
    let written = [&Item::header(name, &parts.map(crc32fast::hash)), &contents[..]].concat();
    let read = Item::parse(name, &extents, &written).map(|item| item.parts);
    assert_eq!(read, Ok(parts.map(|part| (64, part)).into()));

    let mut damaged = written.clone();
    for &[at, bits] in noise.as_chunks().0 {
        damaged[usize::from(at) % written.len()] ^= bits;
    }
    let torn = &written[..usize::from(second) % written.len()];
    assert!(Item::parse(name, &extents, torn).is_err());
    for file in [&damaged, noise] {
        let Ok(Item { checksums, parts }) = Item::parse(name, &extents, file) else { continue };
        let contents = parts.iter().flat_map(|(_, part)| part.iter().copied());
        assert_eq!(
            file,
            Vec::from_iter(Item::header(name, &checksums).into_iter().chain(contents))
        );
        let neighbour = Name { ordinal: name.ordinal + 1, ..name };
        assert!(Item::parse(neighbour, &extents, file).is_err());
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_cache_file_opens_whole_or_not_at_all(bytes in vec(any::<u8>(), 3..12)) {
            super::check_cache_file(&bytes);
        }
    }
}
