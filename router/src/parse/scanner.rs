//! Finds markers in text that comes in pieces. What it finds does not depend on the pieces.

/// The most bytes in a tag's name and attributes.
const LONGEST_HEAD: usize = 512;

#[derive(Default)]
pub struct Scanner {
    text: String,
    read: usize,
    /// Nothing more will come, so a marker that has only begun is text.
    pub ended: bool,
}

pub enum Scanned {
    Text(String),
    Marker(&'static str),
}

impl Scanner {
    pub fn push(&mut self, text: &str) {
        self.text.drain(..std::mem::take(&mut self.read));
        self.text.push_str(text);
    }

    /// Puts text back, to be read next.
    pub fn unread(&mut self, text: &str) {
        if self.text[..self.read].ends_with(text) {
            self.read -= text.len();
        } else {
            self.text.replace_range(..std::mem::take(&mut self.read), text);
        }
    }

    pub fn rest(&self) -> &str {
        &self.text[self.read..]
    }

    pub fn skip(&mut self, bytes: usize) {
        self.read += bytes;
    }

    /// The next marker, or the text up to whatever may be one. No marker may begin another.
    pub fn next(&mut self, markers: &[&[&'static str]]) -> Option<Scanned> {
        let rest = &self.text[self.read..];
        let markers = || markers.iter().copied().flatten().filter(|marker| !marker.is_empty());
        let stops = |&at: &usize| {
            let here = &rest[at..];
            markers()
                .any(|marker| here.starts_with(marker) || !self.ended && marker.starts_with(here))
        };
        let (item, bytes) =
            match rest.char_indices().map(|(at, _)| at).find(stops).unwrap_or(rest.len()) {
                0 => markers()
                    .find(|marker| rest.starts_with(**marker))
                    .map(|m| (Scanned::Marker(m), m.len()))?,
                bytes => (Scanned::Text(rest[..bytes].into()), bytes),
            };
        self.read += bytes;
        Some(item)
    }

    /// What stands before the first of `ends`, without reading it. The outer `None` means that it
    /// is too early to say, and the inner one that no end comes in time.
    pub fn head(&self, ends: &[&str]) -> Option<Option<String>> {
        let window = &self.rest()[..self.rest().floor_char_boundary(LONGEST_HEAD)];
        match ends.iter().filter_map(|end| window.find(end)).min() {
            Some(end) => Some(Some(window[..end].into())),
            None => (self.ended || self.rest().len() >= LONGEST_HEAD).then_some(None),
        }
    }
}
