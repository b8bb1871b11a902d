//! Cuts a long text where that changes none of its tokens.

const USUAL_BYTES: usize = 32 << 10;
/// A text with no such place for this long is cut anyway. Its tokens still spell it.
const LONGEST_BYTES: usize = 256 << 10;
/// A cut is tried on this many bytes at each side of it.
const WINDOW_BYTES: usize = 256;
const MOST_TRIES: usize = 64;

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
