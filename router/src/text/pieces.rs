//! Cuts a long text where that changes none of its tokens.

use tokenizers::Error;

const USUAL_BYTES: usize = 32 << 10;
/// A text with no such place for this long is cut anyway. Its tokens still spell it.
const LONGEST_BYTES: usize = 256 << 10;
/// A cut is tried on this many bytes at each side of it.
const WINDOW_BYTES: usize = 256;
const MOST_TRIES: usize = 64;

#[derive(Debug)]
pub enum EncodeError {
    /// The caller wanted no more after so many tokens, which came of so many bytes.
    Stopped {
        tokens: usize,
        bytes: usize,
    },
    Tokenizer(Error),
}

/// Is told the number of tokens so far before each piece of a text, and says whether to go on.
pub type GoesOn<'a> = &'a dyn Fn(usize) -> bool;

/// The tokenizer takes some 300 bytes of memory for each byte, so it gets a piece at a time.
pub fn in_pieces(
    text: &str,
    goes_on: GoesOn,
    encode: impl Fn(&str) -> Result<Vec<u32>, Error>,
) -> Result<Vec<u32>, EncodeError> {
    let mut ids = Vec::new();
    let mut rest = text;
    while !rest.is_empty() {
        if !goes_on(ids.len()) {
            return Err(EncodeError::Stopped { tokens: ids.len(), bytes: text.len() - rest.len() });
        }
        let piece;
        (piece, rest) = first_piece(rest, |text| encode(text).ok());
        ids.extend(encode(piece).map_err(EncodeError::Tokenizer)?);
    }
    Ok(ids)
}

/// The first piece of `text`, and the rest.
pub fn first_piece(text: &str, encode: impl Fn(&str) -> Option<Vec<u32>>) -> (&str, &str) {
    let start = text.ceil_char_boundary(USUAL_BYTES);
    let end = text.floor_char_boundary(LONGEST_BYTES);
    let characters = text[start..end].char_indices();
    let pairs = characters.clone().zip(characters.skip(1));
    let word_ends = pairs.filter(|((_, last), (_, next))| {
        last.is_alphanumeric() && !next.is_alphanumeric() || *last == '\n' && !next.is_whitespace()
    });
    let clean_cut = |(_, (at, next)): (_, (usize, char))| {
        let cut = start + at;
        let from = text.floor_char_boundary(cut - WINDOW_BYTES);
        let to = text.ceil_char_boundary(cut + WINDOW_BYTES);
        let whole = encode(&text[from..to])?;
        let after = whole.strip_prefix(&encode(&text[from..cut])?[..])?;
        // SentencePiece begins each text with a space of its own, which stands for this one.
        let mut rests = cut..=cut + usize::from(next == ' ');
        let rest = rests.find(|&rest| encode(&text[rest..to]).is_some_and(|own| own == after))?;
        Some((&text[..cut], &text[rest..]))
    };
    word_ends.take(MOST_TRIES).find_map(clean_cut).unwrap_or(text.split_at(end))
}
