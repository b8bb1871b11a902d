use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{ParseEvent::*, *};

fn parser(syntax: &'static Syntax, starts_in_reasoning: bool) -> Parser {
    let properties = json!({
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
    });
    let function =
        json!({"parameters": {"properties": properties, "$defs": {"word": {"type": "string"}}}});
    let tools = [Tool { name: "ls".into(), strict: false, function }].into();
    Parser::new(ParserConfig { syntax: Some(syntax), tools, thinks: true, starts_in_reasoning })
}

/// The events, with neighbours of one kind joined.
fn parse<'a>(
    mut parser: Parser,
    pieces: impl IntoIterator<Item = &'a str>,
    cut_off: bool,
) -> Vec<ParseEvent> {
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

fn characters(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|_| true)
}

/// `[` and `[/` stand for the starts of DSML's tags. The events are written one after the other.
#[track_caller]
fn check(syntax: &'static Syntax, text: &str, cut_off: bool, wanted: &str) {
    let text = match syntax.flavour {
        Flavour::Dsml => text.replace("[/", "</｜DSML｜").replace("[:", "<｜DSML｜"),
        Flavour::Glm => text.into(),
    };
    let whole = parse(parser(syntax, true), [text.as_str()], cut_off);
    assert_eq!(parse(parser(syntax, true), characters(&text), cut_off), whole);
    for (at, _) in text.char_indices() {
        assert_eq!(
            parse(parser(syntax, true), [&text[..at], &text[at..]], cut_off),
            whole,
            "cut at {at}"
        );
    }
    let shown = whole.into_iter().map(|event| match event {
        Reasoning(text) => format!("~{text}~"),
        Content(text) | Arguments(text) => {
            text.replace("</｜DSML｜", "[/").replace("<｜DSML｜", "[:")
        }
        Call(name) => format!("{name}("),
        CallEnd => ")".into(),
        Recovery(fault) => format!("!{fault} "),
        Leak => "!leak ".into(),
    });
    assert_eq!(shown.collect::<String>(), wanted);
}

const OPEN: &str = "\n\n[:tool_calls>\n";
const LS: &str = "[:invoke name=\"ls\">\n";
const S: &str = "[:parameter name=\"s\" string=\"true\">";
const N: &str = "[:parameter name=\"n\" string=\"false\">";
const END: &str = "[/parameter>\n";
const CLOSE: &str = "[/invoke>\n[/tool_calls>";

#[test]
fn dsml_values_come_back_as_they_were_written() {
    let text = format!(
        "hm</think>ok{OPEN}{LS}{S} \"é\"\n[/invoke> {END}{N}1.50e3{END}[/invoke>\n{LS}\n{CLOSE}"
    );
    check(&DSML, &text, false, r#"~hm~okls({"s": " \"é\"\n[/invoke> ", "n": 1.50e3})ls({})"#);
}

#[test]
fn dsml_that_is_slightly_wrong_is_understood() {
    for (text, wanted) in [
        (format!("</think>\n\n{LS}{CLOSE}"), "!missing_wrapper ls({})"),
        (format!("hm{OPEN}{LS}{CLOSE}"), "~hm~!calls_in_reasoning ls({})"),
        (format!("hm{OPEN}{LS}{CLOSE}\n</think>"), "~hm~!calls_in_reasoning ls({})"),
        (format!("</think>{OPEN}{LS}[/invoke>"), "ls({})!unclosed_block "),
        (format!("</think>{OPEN}{LS}{N}1{END}{LS}{CLOSE}"), r#"ls({"n": 1!unclosed_call })ls({})"#),
        (format!("</think>{OPEN}{LS}{S}a\n{CLOSE}"), r#"ls({"s": "a!unclosed_value "})"#),
        (
            format!("</think>{OPEN}{LS}{N}True{END}{CLOSE}"),
            r#"ls({"n": !value_is_not_json "True"})"#,
        ),
        (format!("</think>{OPEN}{LS}{{\"n\": 1}}\n{CLOSE}"), r#"ls(!json_arguments {"n": 1})"#),
        (
            format!("</think>{OPEN}[:invoke name='cd' >[:parameter name=n>7{END}{CLOSE} so"),
            r#"cd({"n": 7}) so"#,
        ),
    ] {
        check(&DSML, &text, false, wanted);
    }
}

#[test]
fn markup_that_is_not_plainly_a_call_stays_text() {
    let draft = format!("{LS}[/invoke> would do</think>no");
    check(&DSML, &draft, false, "~<｜DSML｜invoke name=\"ls\">\n</｜DSML｜invoke> would do~no");
    check(&DSML, "</think>a [:invoke name=\"rm\">", false, "a [:invoke!leak  name=\"rm\">");
    check(&DSML, "</think>use [:tool_calls> to call", false, "use [:tool_calls> !leak to call");
}

#[test]
fn a_call_that_is_cut_off_stays_open_and_leaks_nothing() {
    check(&DSML, &format!("</think>{OPEN}{LS}{S}ab[/param"), true, r#"ls({"s": "ab"#);
    check(&DSML, "</think>so\n\n[:tool", true, "so");
    check(&DSML, &format!("</think>{OPEN}{LS}{S}ab"), false, r#"ls({"s": "ab"#);
}

#[test]
fn glms_values_take_their_types_from_the_schema() {
    for (key, raw, json) in [
        ("s", "2026_01", r#""2026_01""#),
        ("s", "007", r#""007""#),
        ("s", "true", r#""true""#),
        ("n", "7", "7"),
        ("maybe", "null", "null"),
        ("maybe", "12", r#""12""#),
        ("unknown", "[1]", "[1]"),
        ("unknown", "\"a\"", r#""\"a\"""#),
    ] {
        let call = format!(
            "<tool_call>ls\n<arg_key>{key}</arg_key>\n<arg_value>{raw}</arg_value>\n</tool_call>"
        );
        let wanted = format!("~hm~okls({{\"{key}\": {json}}})ls({{}})");
        check(&GLM, &format!("hm</think>ok\n{call}\n<tool_call>ls</tool_call>"), false, &wanted);
    }
}

#[test]
fn long_values_flow_while_they_are_generated() {
    for (flag, start, piece, end) in
        [(true, "", "a \"line\"\n", ""), (false, "[", "{\"a\": 1}, ", "0]")]
    {
        let mut parser = parser(&DSML, false);
        let head = format!(
            "<｜DSML｜tool_calls><｜DSML｜invoke name=\"ls\"><｜DSML｜parameter name=\"v\" string=\"{flag}\">{start}"
        );
        let mut events = parser.push(&head);
        let flowing: Vec<_> = (0..2000).flat_map(|_| parser.push(piece)).collect();
        assert!(flowing.len() > 1700);
        events.extend(
            flowing
                .into_iter()
                .chain(parser.push(&format!("{end}</｜DSML｜parameter></｜DSML｜invoke>"))),
        );
        let json: String = events
            .into_iter()
            .filter_map(|e| if let Arguments(json) = e { Some(json) } else { None })
            .collect();
        let raw = format!("{start}{}{end}", piece.repeat(2000));
        let wanted = if flag { Value::from(raw) } else { raw.parse().unwrap() };
        assert_eq!(json.parse::<Value>().unwrap()["v"], wanted);
    }
}

/// Whole tags, bits of tags, and `§`, which belongs to no markup.
fn soup() -> impl Strategy<Value = String> {
    const PIECES: &[&str] = &[
        "§",
        "§",
        "§ ",
        "\n",
        "\n\n",
        " ",
        "<",
        "</",
        ">",
        "\"",
        "1",
        "{}",
        "｜DSML｜",
        "\u{FFFF}",
        "<think>",
        "</think>",
        "</thi",
        "<｜DSML｜tool_calls>",
        "</｜DSML｜tool_calls>",
        "<｜DSML｜invoke name=\"ls\">",
        "<｜DSML｜invoke name=\"§\">",
        "</｜DSML｜invoke>",
        "<｜DSML｜parameter name=\"s\" string=\"true\">",
        "<｜DSML｜parameter name=\"§\" string=\"false\">",
        "</｜DSML｜parameter>",
        "<tool_call>ls",
        "<tool_call>",
        "</tool_call>",
        "<arg_key>s</arg_key><arg_value>",
        "<arg_key>",
        "<arg_value>",
        "</arg_value>",
    ];
    vec(select(PIECES), 0..24).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_cut_changes_a_parse_and_no_text_is_lost(
        text in soup(), cuts in vec(1..9usize, 1..9), glm: bool, thinking: bool, cut_off: bool,
    ) {
        let parser = || parser(if glm { &GLM } else { &DSML }, thinking);
        let whole = parse(parser(), [text.as_str()], cut_off);
let mut sizes = cuts.iter().cycle();
let mut rest = text.as_str();
        let pieces = std::iter::from_fn(|| {
            let piece;
            (piece, rest) = rest.split_at(rest.ceil_char_boundary(*sizes.next()?));
            (!piece.is_empty()).then_some(piece)
        });
        prop_assert_eq!(&parse(parser(), pieces, cut_off), &whole);
        prop_assert_eq!(&parse(parser(), characters(&text), cut_off), &whole);

        if !cut_off {
            prop_assert_eq!(format!("{whole:?}").matches('§').count(), text.matches('§').count());
        }
        let mut json = String::new();
        for event in whole {
            match event {
                Call(_) => json.clear(),
                Arguments(more) => json += &more,
                CallEnd => prop_assert!(json.parse::<Value>().is_ok_and(|v| v.is_object()), "{json}"),
                _ => {}
            }
        }
    }

    #[test]
    fn text_without_markup_comes_back_whole(text in "[a\n<>/｜é ]{0,30}|\\PC*") {
        let wanted = Vec::from_iter((!text.is_empty()).then(|| Content(text.clone())));
        prop_assert_eq!(parse(parser(&DSML, false), characters(&text), false), wanted);
    }
}
