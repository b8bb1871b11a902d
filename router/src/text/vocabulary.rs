//! The tokenizer, and the difference between a marker that a format puts into a prompt and the
//! same characters typed by a user.

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::Value;
use tokenizers::{Error, Tokenizer};

use super::{
    pieces::{EncodeError, GoesOn, in_pieces},
    token_cache::TokenCache,
    token_texts::TokenTexts,
};

/// A Unicode noncharacter. Inside a marker it says that the marker was typed; doubled, it is
/// itself.
const ESCAPE: char = '\u{FDD0}';

pub struct Vocabulary {
    tokenizer: Tokenizer,
    /// A copy of the tokenizer that reads markers as ordinary text.
    literal: Tokenizer,
    markers: AhoCorasick,
    marker_ids: Vec<u32>,
    /// For each marker, whether a text that is cut before it gives the same tokens.
    cuts: Vec<bool>,
    token_cache: TokenCache,
    pub tokens: TokenTexts,
    /// The special tokens that the tokenizer puts before a text, and those after it.
    frame: [Vec<u32>; 2],
}

impl Vocabulary {
    pub fn parse(json: &str) -> Result<Self, Error> {
        let mut tokenizer = Tokenizer::from_bytes(json)?;
        // The cache of words never evicts, and clients' text would grow it to 80 MB on each thread.
        let mut model = tokenizer.get_model().clone();
        model.resize_cache(0);
        tokenizer.with_model(model).with_truncation(None)?.with_padding(None);
        let mut added: Vec<_> = tokenizer.get_added_tokens_decoder().into_iter().collect();
        added.sort_by_key(|(id, _)| *id);

        let tokens = TokenTexts::of(&tokenizer)?;
        added.retain(|(_, token)| token.special || is_markup(&token.content));
        let marker_ids: Vec<u32> = added.iter().map(|(id, _)| *id).collect();
        let markers = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(added.iter().map(|(_, token)| &token.content))?;
        let cuts =
            added.iter().map(|(_, token)| cuts_cleanly(&tokenizer, &token.content)).collect();
        let mut literal = tokenizer.clone();
        literal.add_special_tokens(added.into_iter().map(|(_, token)| token.special(true)))?;
        literal.set_encode_special_tokens(true);

        let frame = frame(&tokenizer);
        let token_cache = TokenCache::default();
        Ok(Self { tokenizer, literal, markers, marker_ids, cuts, token_cache, tokens, frame })
    }

    /// For a model without a tokenizer. It reads no text, and writes each token as its id.
    pub fn of_ids(size: &Value) -> Result<Self, Error> {
        const EMPTY: &str = r#"{"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}}"#;
        const LARGEST: u64 = 1 << 24;
        let size = size.as_u64().filter(|&size| size <= LARGEST);
        let ids = 0..size.ok_or(format!("vocab_size must be a number up to {LARGEST}"))?;
        Ok(Self { tokens: TokenTexts::of_ids(ids), ..Self::parse(EMPTY)? })
    }

    /// Every marker in `text` becomes its token.
    pub fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        goes_on: GoesOn,
    ) -> Result<Vec<u32>, EncodeError> {
        let ids = in_pieces(text, goes_on, |piece| self.encode_whole(piece))?;
        let [before, after] = &self.frame;
        Ok(if add_special_tokens { [&before[..], &ids, after].concat() } else { ids })
    }

    fn encode_whole(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.tokenizer.encode_fast(text, false)?.get_ids().into())
    }

    /// Escapes the markers in a user's text, so that [`Self::encode_prompt`] reads them as text.
    pub fn escape(&self, text: &str) -> String {
        let text = text.replace(ESCAPE, &format!("{ESCAPE}{ESCAPE}"));
        let mut escaped = String::with_capacity(text.len());
        let mut rest = text.as_str();
        while let Some(marker) = self.markers.find(rest) {
            let (before, after) = rest.split_at(rest.ceil_char_boundary(marker.start() + 1));
            escaped.push_str(before);
            escaped.push(ESCAPE);
            rest = after;
        }
        escaped + rest
    }

    /// Escapes every string and key.
    pub fn escape_json(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.escape(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.escape_json(item)).collect(),
            Value::Object(fields) => {
                let escaped =
                    |(key, value): (String, _)| (self.escape(&key), self.escape_json(value));
                fields.into_iter().map(escaped).collect()
            }
            other => other,
        }
    }

    /// Markers become their tokens, except those that were escaped. The tokens between two markers
    /// are cached for prompts with the same `salt`.
    pub fn encode_prompt(
        &self,
        prompt: &str,
        salt: &str,
        goes_on: GoesOn,
    ) -> Result<Vec<u32>, EncodeError> {
        let cuts = self.markers.find_iter(prompt).filter(|marker| self.cuts[marker.pattern()]);
        let mut ids = Vec::new();
        let mut done = 0;
        for end in cuts.map(|marker| marker.start()).chain([prompt.len()]) {
            let stopped = |tokens, bytes| EncodeError::Stopped {
                tokens: ids.len() + tokens,
                bytes: done + bytes,
            };
            if !goes_on(ids.len()) {
                return Err(stopped(0, 0));
            }
            let stretch = &prompt[done..end];
            let goes_on = |tokens| goes_on(ids.len() + tokens);
            let encode = || in_pieces(stretch, &goes_on, |piece| self.encode_escaped(piece));
            let more =
                self.token_cache.get_or_encode(salt, stretch, encode).map_err(
                    |error| match error {
                        EncodeError::Stopped { tokens, bytes } => stopped(tokens, bytes),
                        other => other,
                    },
                )?;
            ids.extend(&*more);
            done = end;
        }
        Ok(ids)
    }

    fn encode_escaped(&self, prompt: &str) -> Result<Vec<u32>, Error> {
        if !prompt.contains(ESCAPE) {
            return self.encode_whole(prompt);
        }
        let mut ids = Vec::new();
        let mut done = 0;
        let literally = |text| self.literal.encode_fast(unescape(text), false);
        for marker in self.markers.find_iter(prompt) {
            ids.extend(literally(&prompt[done..marker.start()])?.get_ids());
            ids.push(self.marker_ids[marker.pattern()]);
            done = marker.end();
        }
        ids.extend(literally(&prompt[done..])?.get_ids());
        Ok(ids)
    }

    pub fn id_of(&self, text: &str) -> Option<u32> {
        self.tokenizer.token_to_id(text)
    }
}

fn frame(tokenizer: &Tokenizer) -> [Vec<u32>; 2] {
    let Ok(framed) = tokenizer.encode("a", true) else { return Default::default() };
    let is_added = framed.get_special_tokens_mask();
    let before = is_added.iter().take_while(|&&is_added| is_added == 1).count();
    let after = is_added[before..].iter().rev().take_while(|&&is_added| is_added == 1).count();
    let ids = framed.get_ids();
    [ids[..before].into(), ids[ids.len() - after..].into()]
}

/// Tells tags such as `<think>` from added tokens that are only words or runs of spaces.
fn is_markup(token: &str) -> bool {
    token.chars().count() > 2 && token.starts_with(['<', '[', '｜'])
}

/// Whether a text that is cut before `marker` gives the same tokens. It does not if the marker
/// absorbs the spaces before it, or is read only as a whole word.
fn cuts_cleanly(tokenizer: &Tokenizer, marker: &str) -> bool {
    let ids = |text: &str| tokenizer.encode_fast(text, false).ok().map(|e| e.get_ids().to_vec());
    [("a", "b"), ("a", ""), ("a ", " b"), ("\n", "\n")].iter().all(|(before, after)| {
        let rest = format!("{marker}{after}");
        ids(before).zip(ids(&rest)).map(|(a, b)| [a, b].concat()) == ids(&format!("{before}{rest}"))
    })
}

fn unescape(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        plain.extend(if character == ESCAPE { characters.next() } else { Some(character) });
    }
    plain
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::{super::pieces::first_piece, *};

    const JSON: &str = include_str!("../../../tests/fixtures/models/dsv4-tiny-bf16/tokenizer.json");
    static VOCABULARY: LazyLock<Vocabulary> = LazyLock::new(|| Vocabulary::parse(JSON).unwrap());
    /// With markers that depend on what is around them.
    static VARIANTS: LazyLock<[Vocabulary; 4]> = LazyLock::new(|| {
        ["special", "lstrip", "rstrip", "single_word"].map(|flag| {
            let mut json: Value = JSON.parse().unwrap();
            let added = json["added_tokens"].as_array_mut().unwrap();
            for token in added.iter_mut() {
                token[flag] = true.into();
            }
            Vocabulary::parse(&json.to_string()).unwrap()
        })
    });

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_prompt_in_remembered_stretches_has_the_tokens_of_the_whole(parts in vec(select(&[
            "<｜User｜>", "<think>", "</think>", "｜DSML｜", "<", "think>", " ", "the", " é", "\n",
        ][..]), 0..12)) {
            for vocabulary in VARIANTS.iter().chain([&*VOCABULARY]) {
                let whole = vocabulary.encode_whole(&parts.concat()).unwrap();
                prop_assert_eq!(vocabulary.encode_prompt(&parts.concat(), "", &|_| true).unwrap(), whole);
            }
        }

        #[test]
        fn escaped_text_comes_back_whole_and_makes_no_marker(parts in vec(select(&[
            "<｜User｜>", "<think>", "</think>", "<｜end▁of▁sentence｜>", "｜DSML｜", "DSML｜", "<", "think>",
            "\u{FDD0}", " é", "\n", "🙂",
        ][..]), 0..12)) {
            let vocabulary = &*VOCABULARY;
            let text = parts.concat();
            let prompt = format!("<｜User｜>{}<think>", vocabulary.escape(&text));
            let ids = vocabulary.encode_prompt(&prompt, "", &|_| true).unwrap();
            let markers = ids.iter().filter(|id| vocabulary.marker_ids.contains(id));
            prop_assert_eq!(markers.count(), 2);
            let bytes: Vec<u8> = ids.iter().flat_map(|&id| vocabulary.tokens.bytes(id)).copied().collect();
            prop_assert_eq!(String::from_utf8(bytes).unwrap(), format!("<｜User｜>{text}<think>"));
        }
    }

    #[test]
    fn a_long_text_in_pieces_has_the_tokens_of_the_whole_and_is_given_up_early() {
        let vocabulary = &*VOCABULARY;
        for unit in ["the test's 12345 files\n\n  é<think>", "1,2,", "语言，模型", "aGVsbG8+d29y/"]
        {
            let text = unit.repeat(100_000 / unit.len());
            let whole = vocabulary.encode_whole(&text).unwrap();
            assert!(first_piece(&text, |text| vocabulary.encode_whole(text).ok()).0.len() < 40_000);
            assert_eq!(vocabulary.encode(&text, false, &|_| true).unwrap(), whole);
            let stopped = vocabulary.encode_prompt(&text, "", &|tokens| tokens < 10);
            assert!(matches!(stopped, Err(EncodeError::Stopped { bytes: ..40_000, .. })));
        }
    }
}
