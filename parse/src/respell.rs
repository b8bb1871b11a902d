//! Turns Python's spelling of a value into JSON as it comes. JSON itself passes unchanged.

#[derive(Default)]
pub struct Respeller {
    /// How many lists and objects are open.
    depth: usize,
    /// The quotation mark of the string that is open.
    quote: Option<char>,
    is_escaped: bool,
    /// Letters outside a string, which may turn out to be `True`.
    word: String,
    /// A comma and the spaces after it, which must go if a closing bracket follows.
    comma: String,
}

impl Respeller {
    pub fn respell(text: &str) -> String {
        let mut respeller = Self::default();
        let mut json = String::new();
        respeller.push_str(text, &mut json);
        respeller.finish(&mut json);
        json
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn is_in_string(&self) -> bool {
        self.quote.is_some()
    }

    pub fn push_str(&mut self, text: &str, json: &mut String) {
        for character in text.chars() {
            self.push(character, json);
        }
    }

    pub fn push(&mut self, character: char, json: &mut String) {
        if let Some(quote) = self.quote {
            return self.push_in_string(character, quote, json);
        }
        if !character.is_ascii_alphabetic() {
            self.end_word(json);
        }
        if character.is_whitespace() && !self.comma.is_empty() {
            return self.comma.push(character);
        }
        let comma = std::mem::take(&mut self.comma);
        if !"]})".contains(character) {
            *json += &comma;
        }
        match character {
            ',' => self.comma.push(','),
            '"' | '\'' => {
                self.quote = Some(character);
                json.push('"');
            }
            '[' | '{' | '(' => {
                self.depth += 1;
                json.push(if character == '(' { '[' } else { character });
            }
            ']' | '}' | ')' => {
                self.depth = self.depth.saturating_sub(1);
                json.push(if character == ')' { ']' } else { character });
            }
            _ if character.is_ascii_alphabetic() => self.word.push(character),
            _ => json.push(character),
        }
    }

    pub fn finish(&mut self, json: &mut String) {
        self.end_word(json);
        *json += &std::mem::take(&mut self.comma);
    }

    fn push_in_string(&mut self, character: char, quote: char, json: &mut String) {
        if std::mem::take(&mut self.is_escaped) {
            match character {
                '\'' => return json.push('\''),
                'x' => return json.push_str("\\u00"),
                '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u' => {
                    return json.extend(['\\', character]);
                }
                // Python keeps the backslash of an escape that it does not know.
                _ => json.push_str("\\\\"),
            }
        }
        match character {
            '\\' => self.is_escaped = true,
            _ if character == quote => {
                self.quote = None;
                json.push('"');
            }
            '"' => json.push_str("\\\""),
            '\0'..' ' => *json += &format!("\\u{:04x}", character as u32),
            _ => json.push(character),
        }
    }

    fn end_word(&mut self, json: &mut String) {
        *json += match self.word.as_str() {
            "True" | "TRUE" => "true",
            "False" | "FALSE" => "false",
            "None" => "null",
            word => word,
        };
        self.word.clear();
    }
}
