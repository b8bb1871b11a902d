//! Follows a reply's prose, to tell whether a tag at its end is being quoted.

#[derive(Default)]
pub struct Quotation {
    /// The length of the run of backticks that the text ends with.
    backticks: usize,
    /// Whether the line has anything but spaces before that run.
    line_has_text: bool,
    in_code_span: bool,
    in_fence: bool,
    last: Option<char>,
}

impl Quotation {
    pub fn read(&mut self, text: &str) {
        for character in text.chars() {
            self.last = Some(character);
            if character == '`' {
                self.backticks += 1;
                continue;
            }
            match std::mem::take(&mut self.backticks) {
                0 => {}
                3.. if !self.line_has_text => self.in_fence ^= true,
                _ => self.in_code_span ^= true,
            }
            self.line_has_text |= !character.is_whitespace();
            if character == '\n' {
                self.line_has_text = false;
                self.in_code_span = false;
            }
        }
    }

    /// Whether `tag` would stand in Markdown's code, or just after a quotation mark or a bracket.
    pub fn would_quote(&self, tag: &str) -> bool {
        let mut after = Self { ..*self };
        after.read(if tag.starts_with('\n') { "\n" } else { "<" });
        let follows_mark =
            !tag.starts_with('\n') && self.last.is_some_and(|c| "\"'“‘«(".contains(c));
        after.in_code_span || after.in_fence || follows_mark
    }

    pub fn would_begin_line(&self, tag: &str) -> bool {
        tag.starts_with('\n') || !self.line_has_text && self.backticks == 0
    }
}
