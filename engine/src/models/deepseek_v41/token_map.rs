//! Gives tokens one id for Engram if they differ only in case, accents or spacing.

use std::{collections::HashMap, path::Path};

use tokenizers::Tokenizer;
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

use crate::{LoadError, checkpoint::TOKENIZER};

/// There must be `classes` ids in all. Only dummy weights are served without a tokenizer.
pub fn token_map(folder: &Path, vocabulary: usize, classes: usize) -> Result<Vec<u32>, LoadError> {
    let path = folder.join(TOKENIZER);
    if !path.exists() {
        return Ok((0..vocabulary).map(|id| (id % classes) as u32).collect());
    }
    let invalid = |reason: String| LoadError::Invalid { path: path.clone(), reason };
    let text = crate::checkpoint::read_text(&path)?;
    let tokenizer = text.parse::<Tokenizer>().map_err(|error| invalid(error.to_string()))?;
    let mut ids = HashMap::new();
    let mut map = Vec::new();
    for id in 0..vocabulary as u32 {
        let text = tokenizer.decode(&[id], false).map_err(|error| invalid(error.to_string()))?;
        let is_partial = text.contains(char::REPLACEMENT_CHARACTER);
        let key = tokenizer.id_to_token(id).filter(|_| is_partial).unwrap_or_else(|| key_of(text));
        let next = ids.len() as u32;
        map.push(*ids.entry(key).or_insert(next));
    }
    if ids.len() != classes {
        let found = ids.len();
        return Err(invalid(format!(
            "its tokens fall into {found} classes, and engram_compressed_vocab_size is {classes}"
        )));
    }
    Ok(map)
}

fn key_of(text: String) -> String {
    let bare =
        text.nfkc().nfd().filter(|&own| !is_combining_mark(own)).flat_map(char::to_lowercase);
    let mut spaced =
        Vec::from_iter(bare.map(|own| if " \t\r\n".contains(own) { ' ' } else { own }));
    spaced.dedup_by(|own, before| [*own, *before] == [' '; 2]);
    let spaced = String::from_iter(spaced);
    match spaced.trim() {
        _ if spaced == " " => spaced,
        "" => text,
        trimmed => trimmed.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_accents_and_spacing_make_no_difference() {
        for (text, key) in [
            (" Ünï\t\n ﬁΣ\u{a0}", "uni fiσ"),
            ("\r\n\t", " "),
            ("\u{301}", "\u{301}"),
            ("\u{b} ", "\u{b} "),
        ] {
            assert_eq!(key_of(text.into()), key);
        }
    }
}
