//! The markup in which each family of models writes its calls.

mod dsml;
mod glm;
mod json;
mod qwen_coder;

pub use dsml::{Dsml, SpacedDsml};
pub use glm::Glm;
pub use json::{BareJson, TaggedJson};
pub use qwen_coder::QwenCoder;

/// How calls are read, and how a grammar has the model write them.
pub trait CallFormat: Sync {
    /// The tag that `text` begins with, and its length. More text never changes a tag.
    fn tag(&self, text: &str) -> Result<(Tag, usize), NoTag>;

    fn spelling(&self) -> Spelling;

    /// What stands between [`Spelling::opening`] and a call's first argument.
    fn call_head(&self, tool: &str) -> String;

    /// What stands before an argument's value.
    fn argument_head(&self, key: &str, is_string: bool) -> String;
}

/// The fixed text of well-formed calls.
///
/// ```text
/// gap opening block_open? CALL (next_call CALL)* block_close
/// CALL: call_head (ARGUMENT (separator ARGUMENT)*)? blank_line? call_close
/// ARGUMENT: argument_head VALUE value_close after_value
/// ```
#[derive(Clone, Copy, Default)]
pub struct Spelling {
    pub gap: &'static str,
    pub opening: &'static str,
    pub block_open: &'static str,
    /// Empty if a reply can have only one call.
    pub next_call: &'static str,
    pub block_close: &'static str,
    pub separator: &'static str,
    pub blank_line: &'static str,
    pub call_close: &'static str,
    /// Empty if a call is one JSON object. Otherwise a string is written raw, up to this.
    pub value_close: &'static str,
    pub after_value: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Tag {
    ThinkOpen,
    ThinkClose,
    BlockOpen,
    BlockClose,
    /// A tag that holds its tool's name. One that closes itself is a whole call.
    Invoke {
        name: String,
        closes: bool,
    },
    /// A tag and the word after it, which may be a tool's name, prose or nothing.
    CallOpen(String),
    CallClose,
    /// A tag that holds its key and opens the value. It may say whether that is a string.
    Parameter {
        key: String,
        is_string: Option<bool>,
    },
    /// A tag and the key after it. The value has a tag of its own.
    KeyOpen(String),
    KeyClose,
    ValueOpen,
    ValueClose,
    /// A closing tag of no known name.
    MisspeltClose,
    /// A closing tag without the format's mark. Outside a call it is ordinary XML.
    UnmarkedClose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoTag {
    Never,
    /// The text ends too early to say.
    NotYet,
}

impl Spelling {
    pub fn is_json(&self) -> bool {
        self.value_close.is_empty()
    }
}

/// The format that a Jinja chat template shows its model, if Baton knows it.
pub fn format_of_template(source: &str) -> Option<&'static dyn CallFormat> {
    let source = source.replace("\\\"", "\"");
    if source.contains("<arg_key>") {
        Some(&Glm)
    } else if source.contains("<function=") && source.contains("<parameter=") {
        Some(&QwenCoder)
    } else if source.contains("<tool_call>") && source.contains("\"arguments\":") {
        Some(&TaggedJson)
    } else if source.contains("{\"name\":") && source.contains("\"parameters\":") {
        Some(&BareJson)
    } else {
        None
    }
}

/// Whether a name can stand in every format.
pub fn is_tool_name(name: &str) -> bool {
    (1..=256).contains(&name.len())
        && !name.contains(|c: char| c.is_whitespace() || "<>\"'$".contains(c))
}

/// What follows `marker` at the start of `text`.
fn after<'a>(text: &'a str, marker: &str) -> Result<&'a str, NoTag> {
    let missing = if marker.starts_with(text) { NoTag::NotYet } else { NoTag::Never };
    text.strip_prefix(marker).ok_or(missing)
}

/// Reads one of some tags that have no variable part.
pub fn fixed(text: &str, tags: &[(&str, Tag)]) -> Result<(Tag, usize), NoTag> {
    let found =
        |(marker, tag): &(&str, Tag)| after(text, marker).map(|_| (tag.clone(), marker.len()));
    first_of(tags.iter().map(found))
}

/// The first tag among attempts of which at most one can succeed.
pub fn first_of(
    attempts: impl IntoIterator<Item = Result<(Tag, usize), NoTag>>,
) -> Result<(Tag, usize), NoTag> {
    let mut missing = NoTag::Never;
    for attempt in attempts {
        match attempt {
            Ok(found) => return Ok(found),
            Err(NoTag::NotYet) => missing = NoTag::NotYet,
            Err(NoTag::Never) => {}
        }
    }
    Err(missing)
}
