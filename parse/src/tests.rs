use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde_json::Value;

use crate::{
    CallFormat, Dsml, Glm,
    ParseEvent::*,
    Parser,
    format::{BareJson, QwenCoder, TaggedJson},
    invariants::{check_reply, check_stops, config, parse, pieces},
    respell::Respeller,
};

/// The events one after the other, which must be the same wherever the text is cut. `[:` and `[/`
/// stand for the starts of DSML's tags, and `~` surrounds reasoning.
#[track_caller]
fn events(format: &'static dyn CallFormat, text: &str, cut_off: bool) -> String {
    let text = text.replace("[/", "</｜DSML｜").replace("[:", "<｜DSML｜");
    let config = config(format, text.contains("</think>") || text.starts_with("hm"));
    let whole = parse(&config, [text.as_str()], cut_off);
    assert_eq!(parse(&config, pieces(&text, 1), cut_off), whole);
    for (at, _) in text.char_indices() {
        assert_eq!(parse(&config, [&text[..at], &text[at..]], cut_off), whole, "cut at {at}");
    }
    let shown = whole.into_iter().map(|event| match event {
        Reasoning(text) => format!("~{text}~"),
        Content(text) | Arguments(text) => text,
        Call(name) => format!("{name}("),
        CallEnd => ")".into(),
        Recovery(slip) => format!("!{slip} "),
        Leak => "!leak ".into(),
    });
    String::from_iter(shown).replace("</｜DSML｜", "[/").replace("<｜DSML｜", "[:")
}

/// Each text must give that reply, and count that slip among its repairs.
#[track_caller]
fn check_repairs(format: &'static dyn CallFormat, cases: &[(String, &str, &str)]) {
    for (text, slip, wanted) in cases {
        let found = events(format, text, false);
        let mut parts = found.split('!');
        let first = parts.next().unwrap();
        let repairs = Vec::from_iter(parts.map(|part| part.split_once(' ').unwrap()));
        let reply = first.to_owned() + &String::from_iter(repairs.iter().map(|(_, rest)| *rest));
        assert_eq!(reply, *wanted, "{text:?}");
        let slips = Vec::from_iter(repairs.iter().map(|(slip, _)| *slip));
        assert!(slips.contains(slip) && !slips.contains(&"leak"), "{text:?}: {found}");
    }
}

#[track_caller]
fn check_is_prose(format: &'static dyn CallFormat, text: &str) {
    assert_eq!(events(format, text, false).replace("!leak ", ""), text);
    let thought = events(format, &format!("{text} Next.</think>Done."), false);
    assert_eq!(thought, format!("~{text} Next.~Done."));
}

const OPEN: &str = "\n\n[:tool_calls>\n";
const LS: &str = "[:invoke name=\"ls\">\n";
const S: &str = "[:parameter name=\"s\" string=\"true\">";
const N: &str = "[:parameter name=\"n\" string=\"false\">";
const END: &str = "[/parameter>\n";
const CLOSE: &str = "[/invoke>\n[/tool_calls>";

fn dsml_argument(key: &str, is_string: bool, value: &str) -> String {
    format!("{OPEN}{LS}[:parameter name=\"{key}\" string=\"{is_string}\">{value}{END}{CLOSE}")
}

fn glm_argument(key: &str, value: &str) -> String {
    format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>")
}

#[test]
fn dsml_values_come_back_as_they_were_written() {
    let text = format!(
        "hm</think>ok{OPEN}{LS}{S} \"é\"\n[/invoke> \n{END}{N}1.50e3{END}[/invoke>\n{LS}\n{CLOSE}"
    );
    let wanted = r#"~hm~okls({"s": " \"é\"\n[/invoke> \n", "n": 1.50e3})ls({})"#;
    assert_eq!(events(&Dsml, &text, false), wanted);
    for value in
        ["<a></parameter>", "a\n[/invoke>\n[/tool_calls>\nb", "[:parameter name=\"x\">", "</think>"]
    {
        let found = events(&Dsml, &format!("</think>{}", dsml_argument("s", true, value)), false);
        assert_eq!(found, format!("ls({{\"s\": {}}})", Value::from(value)));
    }
}

#[test]
fn dsml_with_wrong_tags_is_understood() {
    let both = r#"ls({"s": "a", "n": 1})"#;
    let one = r#"ls({"s": "a"})"#;
    check_repairs(
        &Dsml,
        &[
            (format!("\n\n{LS}{CLOSE}"), "missing_wrapper", "ls({})"),
            (format!("hm{OPEN}{LS}{CLOSE}"), "calls_in_reasoning", "~hm~ls({})"),
            (format!("hm{OPEN}{LS}{CLOSE}\n</think>"), "calls_in_reasoning", "~hm~ls({})"),
            (format!("{OPEN}{LS}[/invoke>"), "unclosed_block", "ls({})"),
            (format!("{OPEN}{LS}{N}1{END}{LS}{CLOSE}"), "unclosed_call", r#"ls({"n": 1})ls({})"#),
            (format!("{OPEN}{LS}{S}a{END}[/call_>\n[/tool_calls>"), "unclosed_call", one),
            (format!("{OPEN}{LS}{S}a{END}</invoke>\n</tool_calls>"), "unclosed_call", one),
            (format!("ok\n\n[:toolcalls>\n{LS}{CLOSE}"), "misspelt_tag", "okls({})"),
            (
                format!("ok\n\n[:tool_call>\n{LS}[/invoke>\n[/tool_call>"),
                "misspelt_tag",
                "okls({})",
            ),
            (format!("<｜｜DSML｜｜function_calls>\n{LS}{CLOSE}"), "misspelt_tag", "ls({})"),
            (format!("[:tool_calls\n{LS}{CLOSE}"), "misspelt_tag", "ls({})"),
            (format!("{OPEN}{OPEN}{LS}{CLOSE}"), "misspelt_tag", "ls({})"),
            (format!("{OPEN}{LS}{CLOSE}\n{CLOSE}"), "stray_tag", "ls({})"),
            (format!("{OPEN}{LS}{S}a{END}{END}{CLOSE}"), "stray_tag", one),
            (format!("{OPEN}[/tool_calls>Nothing."), "stray_tag", "Nothing."),
            (format!("Done.\n{CLOSE}"), "stray_tag", "Done."),
            (format!("{OPEN}{LS}{S}a\n{CLOSE}"), "unclosed_value", one),
            (format!("{OPEN}{LS}{S}a\n{N}1{END}{CLOSE}"), "unclosed_value", both),
            (format!("{OPEN}{LS}{S}a[/param>\n{N}1{END}{CLOSE}"), "unclosed_value", both),
            (
                format!("{OPEN}{LS}{S}a</parameter>\n{N}1[:/parameter>\n{CLOSE}"),
                "unclosed_value",
                both,
            ),
            (
                format!("{OPEN}{LS}{S}a\n[/invoke>\n{LS}{CLOSE}"),
                "unclosed_value",
                r#"ls({"s": "a"})ls({})"#,
            ),
            (format!("{OPEN}{LS}{{\"n\": 1}}\n{CLOSE}"), "json_arguments", r#"ls({"n": 1})"#),
        ],
    );
    let loose = format!("{OPEN}[:invoke name='cd' >[:parameter name=n>7{END}{CLOSE} so");
    assert_eq!(events(&Dsml, &loose, false), r#"cd({"n": 7}) so"#);
    assert_eq!(
        events(&Dsml, &format!("{OPEN}[:invoke name=\"ls\"/>\n[/tool_calls>"), false),
        "ls({})"
    );
}

#[test]
fn dsml_with_wrong_values_is_understood() {
    let unwrapped = r#"ls({"s": "a", "n": 1})"#;
    check_repairs(
        &Dsml,
        &[
            (
                dsml_argument("arguments", false, r#"{"s": "a", "n": 1}"#),
                "wrapped_arguments",
                unwrapped,
            ),
            (
                dsml_argument("input", true, r#"{"args": {'s': 'a', 'n': 1}}"#),
                "wrapped_arguments",
                unwrapped,
            ),
            (dsml_argument("on", false, "True"), "python_value", r#"ls({"on": true})"#),
            (
                dsml_argument("list", false, r#"['a"\'', None,]"#),
                "python_value",
                r#"ls({"list": ["a\"'", null]})"#,
            ),
            (dsml_argument("n", true, "7"), "wrong_type", r#"ls({"n": 7})"#),
            (dsml_argument("s", false, "7"), "wrong_type", r#"ls({"s": "7"})"#),
            (dsml_argument("list", false, r#""[1]""#), "wrong_type", r#"ls({"list": [1]})"#),
            (dsml_argument("n", false, "seven"), "value_is_not_json", r#"ls({"n": "seven"})"#),
        ],
    );
    let foreign = events(&Dsml, &dsml_argument("input", false, r#"{"x": 1}"#), false);
    assert_eq!(foreign, r#"ls({"input": {"x": 1}})"#);
}

#[test]
fn glm_with_wrong_tags_is_understood() {
    let [s, n] = [glm_argument("s", "a"), glm_argument("n", "1")];
    let call = |inside: &str| format!("<tool_call>ls{inside}</tool_call>");
    let both = r#"ls({"s": "a", "n": 1})"#;
    check_repairs(
        &Glm,
        &[
            (call(&format!("<arg_key>s</arg_key>a</arg_value>{n}")), "missing_tag", both),
            (call(&format!("<arg_key>s<arg_value>a</arg_value>{n}")), "missing_tag", both),
            (
                call(&format!("<arg_key>s</arg_key></arg_value>a</arg_value>{n}")),
                "missing_tag",
                both,
            ),
            (call(&format!("s</arg_key><arg_value>a</arg_value>{n}")), "missing_tag", both),
            (call(&format!("\ns</arg_key><arg_value>a</arg_value>{n}")), "missing_tag", both),
            (call(&format!("{s}n</arg_key><arg_value>1</arg_value>")), "missing_tag", both),
            (call(&format!("<arg_key>s</arg_key><arg_value>a{n}")), "unclosed_value", both),
            (
                call(&format!("<arg_key>s</arg_key><arg_value>a</arg_key>{n}")),
                "unclosed_value",
                both,
            ),
            (call(&format!("{s}<arg_key>n</arg_key><arg_value>1")), "unclosed_value", both),
            (
                call(&format!("<arg_key>s</arg_key></arg_key><arg_value>a</arg_value>{n}")),
                "stray_tag",
                both,
            ),
            (
                call(&format!("<arg_key>s</arg_key><arg_value><arg_value>a</arg_value>{n}")),
                "stray_tag",
                both,
            ),
            (call(&format!("{s}</arg_value>{n}")), "stray_tag", both),
            (call("</arg_value>"), "stray_tag", "ls({})"),
            (format!("<tool_call>{}</tool_call>", call("")), "stray_tag", "ls({})"),
            (format!("<tool_call>ls{s}{n}"), "unclosed_call", both),
            (call(&glm_argument("on", "False")), "python_value", r#"ls({"on": false})"#),
            (call(&glm_argument("arguments", r#"{"s": "a", "n": 1}"#)), "wrapped_arguments", both),
            (call(r#" {"s": "a", "n": 1}"#), "json_arguments", both),
            (
                r#"<tool_call>{"name": "ls", "arguments": {"s": "a", "n": 1}}</tool_call>"#.into(),
                "json_arguments",
                both,
            ),
        ],
    );
}

#[test]
fn glms_values_take_their_types_from_the_schema() {
    for (key, raw, json) in [
        ("s", "2026_01", r#""2026_01""#),
        ("s", "007", r#""007""#),
        ("s", "True", r#""True""#),
        ("n", "7", "7"),
        ("maybe", "null", "null"),
        ("maybe", "12", r#""12""#),
        ("unknown", "[1]", "[1]"),
        ("unknown", "\"a\"", r#""\"a\"""#),
    ] {
        let call = format!(
            "<tool_call>ls\n<arg_key>{key}</arg_key>\n<arg_value>{raw}</arg_value>\n</tool_call>"
        );
        let found =
            events(&Glm, &format!("hm</think>ok\n{call}\n<tool_call>ls</tool_call>"), false);
        assert_eq!(found, format!("~hm~okls({{\"{key}\": {json}}})ls({{}})"));
    }
    for (op, id) in [("get", "\"47\""), ("put", "47")] {
        let call = format!(
            "<tool_call>ls{}{}</tool_call>",
            glm_argument("op", op),
            glm_argument("id", "47")
        );
        assert_eq!(events(&Glm, &call, false), format!("ls({{\"op\": \"{op}\", \"id\": {id}}})"));
    }
}

#[test]
fn json_and_qwen_coder_calls_are_read() {
    let object = r#"{"name": "ls", "arguments": {"s": "</tool_call>}", "n": 1.50}}"#;
    let wanted = r#"ls({"s": "</tool_call>}", "n": 1.50})"#;
    let tagged = format!("<tool_call>\n{object}\n</tool_call>");
    assert_eq!(
        events(&TaggedJson, &format!("ok\n{tagged}\n{tagged}"), false),
        format!("ok{wanted}{wanted}")
    );
    assert_eq!(events(&BareJson, &object.replace("arguments", "parameters"), false), wanted);
    assert_eq!(events(&BareJson, &format!("{object}; {object}"), false), wanted.repeat(2));
    let call = |inside: &str| format!("<tool_call>\n{inside}\n</tool_call>");
    check_repairs(
        &TaggedJson,
        &[
            (
                call("{'name': 'ls', 'arguments': {'on': True}}"),
                "python_value",
                r#"ls({"on": true})"#,
            ),
            (call(r#"{"name": "ls", "arguments": {"n": 1}"#), "unclosed_call", r#"ls({"n": 1})"#),
            (
                call(r#"{"arguments": {"input": "{\"n\": 1}"}, "name": "ls"}"#),
                "wrapped_arguments",
                r#"ls({"n": 1})"#,
            ),
        ],
    );

    let coder = "ok\n\n<tool_call>\n<function=ls>\n<parameter=s>\n\na\n\n</parameter>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>";
    assert_eq!(events(&QwenCoder, coder, false), r#"okls({"s": "\na\n", "n": 3})"#);
}

#[test]
fn prose_that_quotes_markup_is_never_a_call() {
    let call = format!("<tool_call>ls{}</tool_call>", glm_argument("s", "a"));
    for text in [
        "Calls sit in `<tool_call>...</tool_call>` tags.",
        "They look like <tool_call>name</tool_call>",
        "Write <tool_call>ls to list.",
        "It ends with </tool_call>",
        &format!("Try `x {call}`."),
        &format!("Try \"{call}\"."),
        &format!("So:\n```\n{call}\n```"),
    ] {
        check_is_prose(&Glm, text);
    }
    for text in [
        "a [:invoke name=\"rm\">",
        "use [:tool_calls> to call",
        &format!("```{OPEN}{LS}{CLOSE}\n```"),
    ] {
        check_is_prose(&Dsml, text);
    }
    for text in [
        r#"{"name": "Ada", "parameters": {}}"#,
        r#"{"name": "ls", "size": 1}"#,
        r#"{"name": "ls"} lists."#,
        "{it's}",
    ] {
        check_is_prose(&BareJson, text);
    }

    let found = events(&Glm, &format!("I saw `<tool_call>` in `a`.{call}"), false);
    assert_eq!(found, r#"I saw `!leak <tool_call>` in `a`.ls({"s": "a"})"#);
    assert_eq!(events(&Glm, &format!("A ` alone.{call}"), false), r#"A ` alone.ls({"s": "a"})"#);
    assert_eq!(events(&Glm, &call.replace("ls", "rm"), false), r#"rm({"s": "a"})"#);
}

#[test]
fn reasoning_flows_on_after_it_has_quoted_a_marker() {
    let mut parser = Parser::new(config(&Glm, true));
    parser.push("The log shows <tool_call> with no name.");
    assert_eq!(parser.push(" So"), [Reasoning(" So".into())]);
}

#[test]
fn a_call_that_is_cut_off_stays_open_and_leaks_nothing() {
    assert_eq!(events(&Dsml, &format!("{OPEN}{LS}{S}ab[/param"), true), r#"ls({"s": "ab"#);
    assert_eq!(events(&Dsml, "so\n\n[:tool", true), "so");
    assert_eq!(events(&Dsml, &format!("{OPEN}{LS}{S}ab"), false), r#"ls({"s": "ab"#);
    let object = r#"<tool_call>{"name": "ls", "arguments": {"s": "ab"#;
    assert_eq!(events(&TaggedJson, object, true), r#"ls({"s": "ab"#);
}

#[test]
fn long_values_flow_while_they_are_generated() {
    let dsml = |key, flag| {
        format!("<｜DSML｜invoke name=\"ls\"><｜DSML｜parameter name=\"{key}\" string=\"{flag}\">")
    };
    let dsml_end = "</｜DSML｜parameter></｜DSML｜invoke>";
    let json_start = r#"{"name": "ls", "parameters": {"list": ["#.into();
    let cases: [(&'static dyn CallFormat, String, &str, String, usize); 3] = [
        (&Dsml, dsml("s", true), "a \"line\"\n", dsml_end.into(), 9 * 2000),
        (&Dsml, dsml("list", false) + "[", "{'a': True}, ", format!("0]{dsml_end}"), 2001),
        (&BareJson, json_start, "\"line\", ", "0]}}".into(), 2001),
    ];
    for (format, start, piece, end, length) in cases {
        let mut parser = Parser::new(config(format, false));
        let mut events = parser.push(&start);
        events.extend((0..2000).flat_map(|_| parser.push(piece)));
        assert!(events.len() > 1700);
        events.extend(parser.push(&end));
        assert_eq!(events.last(), Some(&CallEnd));
        let json = events
            .into_iter()
            .filter_map(|event| if let Arguments(json) = event { Some(json) } else { None });
        let arguments: Value = String::from_iter(json).parse().unwrap();
        let found =
            arguments["s"].as_str().map(str::len).or(arguments["list"].as_array().map(Vec::len));
        assert_eq!(found, Some(length));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_markup_keeps_the_invariants(head: [u8; 2], pieces in vec(128..=255u8, 0..24)) {
        check_reply(&[&head[..], &pieces].concat());
    }

    #[test]
    fn a_text_ends_before_its_first_stop(input in "[abé]{2,5},[abé]{0,4}\n[abé\n]{0,30}") {
        check_stops(input.as_bytes());
    }

    #[test]
    fn respelling_leaves_json_as_it_is(text: String, number: f32, key in "\\PC*") {
        let json = serde_json::json!([text, {key: [number, true, null]}]).to_string();
        prop_assert_eq!(Respeller::respell(&json), json);
    }
}

#[test]
fn a_bare_call_before_an_unfinished_object_is_text_however_it_is_cut() {
    let text = r#"{"name": "ls", "arguments": {}}{"name": "ls", "arguments": {"#;
    for size in [1, text.len()] {
        let events = parse(&config(&BareJson, false), pieces(text, size), false);
        assert_eq!(events, [Content(text.into())]);
    }
}

#[test]
fn stray_text_after_a_name_is_the_same_however_it_is_cut() {
    let text = "<tool_call>ls\t{} a<arg_key>s</arg_key><arg_value>b";
    let [whole, cut] =
        [text.len(), 1].map(|size| parse(&config(&Glm, false), pieces(text, size), false));
    assert_eq!(whole, cut);
}
