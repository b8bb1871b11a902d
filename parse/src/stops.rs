//! Ends a text at a stop string, and holds back what may yet become one.

use std::sync::Arc;

#[derive(Clone)]
pub struct Stops {
    strings: Arc<[String]>,
    keeps_stop: bool,
    held: String,
}

impl Stops {
    /// None of `strings` may be empty.
    pub fn new(strings: Vec<String>, keeps_stop: bool) -> Self {
        Self { strings: strings.into(), keeps_stop, held: String::new() }
    }

    /// Gives the text that can now be sent, and the stop string that ended it, if any. Of several,
    /// the one that is complete first counts.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        self.held.push_str(text);
        let found = self
            .strings
            .iter()
            .filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((end, start)) = found.min() {
            let stop = self.held[start..end].into();
            self.held.truncate(if self.keeps_stop { end } else { start });
            return (self.finish(), Some(stop));
        }
        let may_grow = |&at: &usize| self.strings.iter().any(|s| s.starts_with(&self.held[at..]));
        let open = self.held.char_indices().map(|(at, _)| at).find(may_grow);
        (self.held.drain(..open.unwrap_or(self.held.len())).collect(), None)
    }

    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
