//! Cuts text that comes in pieces into tags and the text between them.

use crate::{
    CallFormat, THINK_CLOSE, THINK_OPEN,
    format::{NoTag, Tag, first_of, fixed},
};

const LONGEST_TAG_BYTES: usize = 512;
/// Formats put up to this many newlines before a tag, and they are not content.
const MOST_NEWLINES: usize = 2;

pub struct Lexer {
    format: Option<&'static dyn CallFormat>,
    thinks: bool,
    text: String,
    read: usize,
    has_ended: bool,
}

#[derive(Clone, Debug)]
pub struct Token {
    /// The text as the model wrote it. A tag's begins with the newlines before it.
    pub text: String,
    pub tag: Option<Tag>,
}

impl Token {
    pub fn of_text(text: &str) -> Self {
        Self { text: text.into(), tag: None }
    }

    pub fn newlines(&self) -> &str {
        &self.text[..self.text.len() - self.text.trim_start_matches('\n').len()]
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }
}

impl Lexer {
    pub fn new(format: Option<&'static dyn CallFormat>, thinks: bool) -> Self {
        Self { format, thinks, text: String::new(), read: 0, has_ended: false }
    }

    pub fn push(&mut self, text: &str) {
        self.text.drain(..std::mem::take(&mut self.read));
        self.text.push_str(text);
    }

    /// Nothing more will come, so a tag that has only begun is text.
    pub fn end(&mut self) {
        self.has_ended = true;
    }

    /// What is held back because it may be the start of a tag.
    pub fn rest(&self) -> &str {
        &self.text[self.read..]
    }

    pub fn next(&mut self) -> Option<Token> {
        let rest = self.rest();
        let starts = rest.match_indices('<').map(|(at, _)| (at, self.tag(&rest[at..])));
        let mut candidates = starts.filter(|(_, tag)| *tag != Err(NoTag::Never));
        let at_end = if self.has_ended { NoTag::Never } else { NoTag::NotYet };
        let (start, tag) = candidates.next().unwrap_or((rest.len(), Err(at_end)));

        let keeps_newlines = self.format.is_some() && tag != Err(NoTag::Never);
        let newlines = rest[..start].bytes().rev().take(MOST_NEWLINES);
        let newlines = newlines.take_while(|&byte| keeps_newlines && byte == b'\n').count();
        let (length, tag) = match start - newlines {
            0 => tag.ok().map(|(tag, length)| (start + length, Some(tag)))?,
            length => (length, None),
        };
        let text = rest[..length].into();
        self.read += length;
        Some(Token { text, tag })
    }

    fn tag(&self, text: &str) -> Result<(Tag, usize), NoTag> {
        let window = &text[..text.floor_char_boundary(LONGEST_TAG_BYTES)];
        let think_tags = [(THINK_OPEN, Tag::ThinkOpen), (THINK_CLOSE, Tag::ThinkClose)];
        let of_thinking = self.thinks.then(|| fixed(window, &think_tags));
        let of_calls = self.format.map(|format| format.tag(window));
        let can_grow = !self.has_ended && text.len() < LONGEST_TAG_BYTES;
        first_of(of_thinking.into_iter().chain(of_calls))
            .map_err(|missing| if can_grow { missing } else { NoTag::Never })
    }
}
