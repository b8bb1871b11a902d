//! The markup in which each family of models writes its calls.

#[derive(Clone, Copy, PartialEq)]
pub enum Flavour {
    Dsml,
    Glm,
}

pub struct Syntax {
    pub flavour: Flavour,
    /// What the format puts between the content and the calls.
    pub gap: &'static str,
    /// Each way in which calls can begin, with the newlines before it, which are not content.
    pub(super) openings: &'static [&'static str],
    pub(super) block_open: &'static str,
    pub(super) block_close: &'static str,
    pub call_open: &'static str,
    /// What may end a call's name.
    pub(super) name_ends: &'static [&'static str],
    pub call_close: &'static str,
    pub key_open: &'static str,
    pub(super) key_end: &'static str,
    pub value_close: &'static str,
    /// How a reply ends if only its last value's closing tag was left out. The last character
    /// keeps the scanner waiting for the end of the reply.
    pub(super) unclosed_ending: &'static str,
    /// Text that occurs only in markup. In the content, it counts as a leak.
    pub(super) markup_hint: &'static str,
}

pub const DSML: Syntax = Syntax {
    flavour: Flavour::Dsml,
    gap: "\n\n",
    openings: &[
        "\n\n<｜DSML｜tool_calls>",
        "\n<｜DSML｜tool_calls>",
        "<｜DSML｜tool_calls>",
        "\n\n<｜DSML｜invoke",
        "\n<｜DSML｜invoke",
        "<｜DSML｜invoke",
    ],
    block_open: "<｜DSML｜tool_calls>",
    block_close: "</｜DSML｜tool_calls>",
    call_open: "<｜DSML｜invoke",
    name_ends: &[">"],
    call_close: "</｜DSML｜invoke>",
    key_open: "<｜DSML｜parameter",
    key_end: ">",
    value_close: "</｜DSML｜parameter>",
    unclosed_ending: "\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>\u{FFFF}",
    markup_hint: "｜DSML｜",
};

/// GLM has no block around its calls. The scanner ignores empty markers.
pub const GLM: Syntax = Syntax {
    flavour: Flavour::Glm,
    gap: "",
    openings: &["\n<tool_call>", "<tool_call>"],
    block_open: "",
    block_close: "",
    call_open: "<tool_call>",
    name_ends: &["<arg_key>", "</tool_call>"],
    call_close: "</tool_call>",
    key_open: "<arg_key>",
    key_end: "<arg_value>",
    value_close: "</arg_value>",
    unclosed_ending: "</tool_call>\u{FFFF}",
    markup_hint: "<arg_",
};

impl Syntax {
    /// The tool's name in what stands between `call_open` and one of `name_ends`.
    pub(super) fn name<'a>(&self, head: &'a str) -> Option<&'a str> {
        let name = match self.flavour {
            Flavour::Dsml => attribute(head, "name")?,
            Flavour::Glm => head.trim(),
        };
        is_tool_name(name).then_some(name)
    }

    /// The key in what stands between `key_open` and `key_end`, and whether its value is a string
    /// if that is said.
    pub(super) fn key<'a>(&self, head: &'a str) -> Option<(&'a str, Option<bool>)> {
        match self.flavour {
            Flavour::Dsml => {
                let is_string = attribute(head, "string").and_then(|flag| flag.parse().ok());
                Some((attribute(head, "name")?, is_string))
            }
            Flavour::Glm => Some((head.trim().trim_end_matches("</arg_key>").trim(), None)),
        }
    }
}

/// Whether a name can stand in either markup.
pub fn is_tool_name(name: &str) -> bool {
    (1..=256).contains(&name.len())
        && !name.contains(|c: char| c.is_whitespace() || "<>\"'$".contains(c))
}

/// Reads `name="value"`, with either kind of quote or with none.
fn attribute<'a>(mut head: &'a str, wanted: &str) -> Option<&'a str> {
    loop {
        let (name, rest) = head.split_once('=')?;
        let rest = rest.trim_start();
        let (value, rest) = match rest.chars().next()? {
            quote @ ('"' | '\'') => rest[1..].split_once(quote)?,
            _ => rest.split_once(char::is_whitespace).unwrap_or((rest, "")),
        };
        if name.trim() == wanted {
            return Some(value);
        }
        head = rest;
    }
}
