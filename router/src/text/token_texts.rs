//! The bytes that each token stands for.

use std::{collections::HashMap, ops::Range};

use tokenizers::{Error, Tokenizer};

const SENTENCEPIECE_SPACE: char = '▁';

pub struct TokenTexts {
    texts: Vec<TokenText>,
    /// SentencePiece starts a text with a space that is not part of it.
    adds_space: bool,
}

#[derive(Clone, Default)]
struct TokenText {
    bytes: Box<[u8]>,
    special: bool,
}

impl TokenTexts {
    pub(super) fn of(tokenizer: &Tokenizer) -> Result<Self, Error> {
        let decoder = serde_json::to_string(&tokenizer.get_decoder())?;
        let byte_of = decoder.contains("ByteLevel").then(byte_alphabet);
        let ordinary = tokenizer.get_vocab(false);
        let added = tokenizer.get_added_tokens_decoder();
        let last = ordinary.values().chain(added.keys()).max();
        let mut texts = vec![TokenText::default(); last.map_or(0, |&id| id as usize + 1)];
        for (text, id) in ordinary {
            texts[id as usize].bytes = bytes_of(&text, byte_of.as_ref()).into();
        }
        for (id, token) in added {
            let bytes = token.content.as_bytes().into();
            texts[id as usize] = TokenText { bytes, special: token.special };
        }
        let adds_space = decoder.contains("Strip") || decoder.contains("Metaspace");
        Ok(Self { texts, adds_space })
    }

    /// Each token is written as its id.
    pub(super) fn of_ids(ids: Range<u64>) -> Self {
        let text = |id| TokenText { bytes: format!(" {id}").into_bytes().into(), special: false };
        Self { texts: ids.map(text).collect(), adds_space: true }
    }

    /// A token's bytes. They are empty for an id that only pads the model's vocabulary.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.texts.get(id as usize).map_or(&[], |text| &text.bytes)
    }

    /// The bytes of a token that starts a text.
    pub fn first_bytes(&self, id: u32) -> &[u8] {
        let bytes = self.bytes(id);
        bytes.strip_prefix(b" ").filter(|_| self.adds_space).unwrap_or(bytes)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.texts.get(id as usize).is_some_and(|text| text.special)
    }

    pub fn size(&self) -> usize {
        self.texts.len()
    }
}

/// Byte-level BPE writes visible bytes as themselves, and the others as U+0100 onwards.
fn byte_alphabet() -> HashMap<char, u8> {
    let (visible, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..));
    visible.into_iter().map(|byte| (byte.into(), byte)).chain(('\u{100}'..).zip(others)).collect()
}

fn bytes_of(token: &str, byte_of: Option<&HashMap<char, u8>>) -> Vec<u8> {
    if let Some(byte_of) = byte_of {
        let bytes = token.chars().map(|character| byte_of.get(&character).copied());
        return bytes.collect::<Option<_>>().unwrap_or_else(|| token.into());
    }
    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => vec![byte],
        None => token.replace(SENTENCEPIECE_SPACE, " ").into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sentencepiece_spaces_and_bytes_are_read() {
        assert_eq!([bytes_of("▁a▁", None), bytes_of("<0xE2>", None)], [&b" a "[..], &[0xE2]]);
    }
}
