//! Turns bytes into text as they come.

/// Gives the same text as `String::from_utf8_lossy` on all the bytes, however they are cut.
#[derive(Default)]
pub struct Utf8Decoder {
    unfinished: Vec<u8>,
}

impl Utf8Decoder {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.unfinished.extend(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = self.unfinished.len() - if may_go_on { tail.len() } else { 0 };
        String::from_utf8_lossy(self.unfinished.drain(..settled).as_slice()).into()
    }

    pub fn is_between_characters(&self) -> bool {
        self.unfinished.is_empty()
    }

    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_text_does_not_depend_on_the_cuts(
            pieces in vec(vec(select("a🙂é\u{FFFD}".as_bytes()), 0..4), 0..20),
        ) {
            let mut decoder = Utf8Decoder::default();
            let text: String = pieces.iter().map(|piece| decoder.push(piece)).collect();
            prop_assert_eq!(text + &decoder.finish(), String::from_utf8_lossy(&pieces.concat()).into_owned());
        }
    }
}
