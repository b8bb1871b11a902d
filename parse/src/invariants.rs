//! What must hold for any text. The property tests and the fuzzer both check it.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::json;

use crate::{
    CallFormat, Dsml, Glm,
    ParseEvent::{self, *},
    Parser, ParserConfig, Signature, SpacedDsml, Stops,
    argument::CHECKED_BYTES,
    format::{BareJson, QwenCoder, TaggedJson},
};

pub const FORMATS: [&dyn CallFormat; 6] =
    [&Dsml, &Glm, &TaggedJson, &BareJson, &QwenCoder, &SpacedDsml];

/// Whole tags and bits of tags, from which texts are made that reach deep into the parser.
#[rustfmt::skip]
pub const PIECES: &[&str] = &[
    "§", "§ ", "\n", "\n\n", " ", "<", "</", ">", "\"", "'", "`", "```\n", "1", "{", "}", "[", "]", ",",
    "s", "ls", "True", "\\", "<think>", "</think>", "</thi", "｜DSML｜",
    "<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>", "<｜DSML｜toolcalls>", "<｜DSML｜invoke name=\"ls\">",
    "<｜DSML｜invoke name=\"rm\">", "<｜DSML｜invoke name=\"ls\"/>", "</｜DSML｜invoke>", "</｜DSML｜param>",
    "<｜DSML｜parameter name=\"s\" string=\"true\">", "<｜DSML｜parameter name=\"n\" string=\"false\">",
    "<｜DSML｜parameter name=\"input\" string=\"true\">", "</｜DSML｜parameter>", "</parameter>",
    "<tool_call>ls", "<tool_call>", "</tool_call>", "<arg_key>s</arg_key><arg_value>", "<arg_key>n",
    "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<function=ls>\n", "</function>",
    "<parameter=s>\n", "{\"name\": \"ls\", \"arguments\": {", "\"s\": \"", "{\"n\": 1}", "}}",
];

/// With one tool, `ls`.
pub fn config(format: &'static dyn CallFormat, starts_in_reasoning: bool) -> ParserConfig {
    let parameters = json!({
        "properties": {
            "s": {"type": "string"},
            "n": {"type": "integer"},
            "on": {"type": "boolean"},
            "list": {"type": "array"},
            "maybe": {"anyOf": [{"$ref": "#/properties/s"}, {"type": "null"}]},
        },
        "oneOf": [
            {"properties": {"op": {"const": "get"}, "id": {"type": "string"}}},
            {"properties": {"op": {"const": "put"}, "id": {"type": "integer"}}},
        ],
    });
    let tools = Arc::new([("ls".into(), Arc::new(Signature::of(&parameters)))].into());
    ParserConfig { format: Some(format), tools, thinks: true, starts_in_reasoning }
}

/// The events, with neighbours of one kind joined.
pub fn parse<'a>(
    config: &ParserConfig,
    pieces: impl IntoIterator<Item = &'a str>,
    cut_off: bool,
) -> Vec<ParseEvent> {
    let mut parser = Parser::new(config.clone());
    let mut events: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
    events.extend(parser.finish(cut_off));
    events.dedup_by(|next, last| match (last, next) {
        (Reasoning(a), Reasoning(b)) | (Content(a), Content(b)) | (Arguments(a), Arguments(b)) => {
            a.push_str(b);
            true
        }
        _ => false,
    });
    events
}

/// `text` in pieces of about `size` bytes.
pub fn pieces(mut text: &str, size: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let piece;
        (piece, text) = text.split_at(text.ceil_char_boundary(size));
        (!piece.is_empty()).then_some(piece)
    })
}

/// No cut changes a parse, a whole call's arguments are a JSON object, and a reply without calls
/// or repairs loses nothing but its think tags. The first byte picks the format and the ending.
pub fn check_reply(bytes: &[u8]) {
    let [choices, size, bytes @ ..] = bytes else { return };
    let config = config(FORMATS[usize::from(choices >> 2) % FORMATS.len()], choices & 1 == 1);
    let cut_off = choices & 2 == 2;
    let piece = |&byte: &u8| match byte {
        ..128 => char::from(byte).to_string(),
        _ => PIECES[usize::from(byte - 128) % PIECES.len()].into(),
    };
    let text = String::from_iter(bytes.iter().map(piece));

    let whole = parse(&config, [text.as_str()], cut_off);
    for size in [1, usize::from(*size) % 16 + 2] {
        assert_eq!(
            parse(&config, pieces(&text, size), cut_off),
            whole,
            "{text:?} in pieces of {size}"
        );
    }
    let mut json = None::<String>;
    let mut prose = String::new();
    for event in &whole {
        match (event, &mut json) {
            (Call(_), _) => json = Some(String::new()),
            (Arguments(more), Some(json)) => *json += more,
            (CallEnd, Some(arguments)) => {
                let is_json = serde_json::from_str::<IgnoredAny>(arguments).is_ok();
                let was_checked = arguments.len() < CHECKED_BYTES / 2;
                assert!(
                    arguments.starts_with('{') && (is_json || !was_checked),
                    "{text:?}: {arguments}"
                );
                json = None;
            }
            (Arguments(_) | CallEnd, None) => panic!("{text:?} has arguments outside a call"),
            (Reasoning(more) | Content(more), _) => prose += more,
            (Recovery(_) | Leak, _) => {}
        }
    }
    if !cut_off && !whole.iter().any(|event| matches!(event, Call(_) | Recovery(_))) {
        let opened = text.strip_prefix("<think>").filter(|_| !config.starts_in_reasoning);
        let thinks = opened.is_some() || config.starts_in_reasoning;
        assert_eq!(prose, opened.unwrap_or(&text).replacen("</think>", "", usize::from(thinks)));
    }
}

/// A text ends before its first whole stop string, however it is cut. The first line of `bytes` has
/// the stop strings between commas, and each further line is a piece.
pub fn check_stops(bytes: &[u8]) {
    let input = String::from_utf8_lossy(bytes);
    let mut lines = input.split('\n');
    let strings = lines.next().unwrap_or_default().split(',').filter(|stop| !stop.is_empty());
    let strings = Vec::from_iter(strings.map(String::from));
    let whole = String::from_iter(lines.clone());
    let wanted = (0..=whole.len()).filter_map(|end| whole.get(..end)).find_map(|prefix| {
        strings.iter().filter_map(|stop| prefix.strip_suffix(stop)).min_by_key(|text| text.len())
    });

    let mut stops = Stops::new(strings.clone(), false);
    let mut text = String::new();
    let has_stopped = lines.any(|piece| {
        let (settled, stop) = stops.push(piece);
        text += &settled;
        stop.is_some()
    });
    assert_eq!(has_stopped, wanted.is_some());
    assert_eq!(text + &stops.finish(), wanted.unwrap_or(&whole));
}
