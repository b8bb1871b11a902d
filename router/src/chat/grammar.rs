//! What a reply may say after its reasoning, in llguidance's dialect of Lark.
//!
//! A client's text enters a grammar only as a JSON string, a JSON schema or an escaped pattern.

use serde_json::{Value, json};

use super::{
    AnswerFormat, Conversation, JsonTypes, Tool, ToolChoice,
    schema::{check_enforceable, listed_values},
};
use crate::{
    error::ApiError,
    parse::{Flavour, Syntax},
};

/// Each parameter repeats its tool's definitions, so a grammar can be far larger than its request.
const LARGEST_GRAMMAR_BYTES: usize = 2 << 20;

struct GrammarBuilder<'a> {
    syntax: &'a Syntax,
    lines: Vec<String>,
    bytes: usize,
}

impl AnswerFormat {
    /// The grammar of a reply that is only this answer, and the field to blame for it.
    pub fn grammar(&self) -> Result<(String, &'static str), ApiError> {
        Ok((format!("start: {}", self.rule()?), self.field))
    }

    fn rule(&self) -> Result<String, ApiError> {
        let Some(schema) = &self.schema else {
            return Ok(embedded(json!({"type": "object"}), self.strict));
        };
        check_enforceable(self.field, schema)?;
        Ok(embedded(schema.clone(), self.strict))
    }
}

impl Conversation {
    /// The grammar, if anything is to be enforced, and the field to blame if it does not compile.
    pub fn grammar(
        &self,
        syntax: Option<&Syntax>,
    ) -> Result<Option<(String, &'static str)>, ApiError> {
        let answer = self.answer.as_ref();
        let named = |tool: &&Tool| !matches!(&self.tool_choice, ToolChoice::Named(name) if *name != tool.name);
        let tools: Vec<_> = self.offered_tools().iter().filter(named).collect();
        let must_call = matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        if !must_call && !tools.iter().any(|tool| tool.strict || answer.is_some()) {
            return answer.map(AnswerFormat::grammar).transpose();
        }
        tools.iter().try_for_each(|tool| check_enforceable("tools", tool.parameters()))?;

        let unknown = || {
            ApiError::field("tools", "cannot be enforced: Baton does not know this model's calls")
        };
        let mut builder = GrammarBuilder {
            syntax: syntax.ok_or_else(unknown)?,
            lines: vec![r"TEXT: /(.|\n)*/".into()],
            bytes: 0,
        };
        let one = self.one_call || matches!(self.tool_choice, ToolChoice::Named(_));
        let (opening, calls) = builder.calls(&tools, one);
        if builder.bytes > LARGEST_GRAMMAR_BYTES {
            let problem =
                format!("cannot be enforced: the grammar is over {LARGEST_GRAMMAR_BYTES} bytes");
            return Err(ApiError::field("tools", problem));
        }
        let at_once = format!("{} {calls}", literal(&format!("{}{opening}", builder.syntax.gap)));
        let start = match answer {
            _ if must_call => at_once,
            Some(answer) => format!("{at_once} | {}", builder.add("", answer.rule()?)),
            None => format!(
                "TEXT | {} {calls}",
                builder.add("[lazy]", format!("TEXT {}", literal(opening)))
            ),
        };
        Ok(Some((format!("start: {start}\n{}", builder.lines.join("\n")), "tools")))
    }
}

impl GrammarBuilder<'_> {
    /// Adds a rule, and gives its name.
    fn add(&mut self, attributes: &str, body: String) -> String {
        let name = format!("rule{}", self.lines.len());
        self.bytes += body.len();
        self.lines.push(format!("{name}{attributes}: {body}"));
        name
    }

    /// The text with which calls begin, and the rule for all that follows it.
    fn calls(&mut self, tools: &[&Tool], only_one: bool) -> (&'static str, String) {
        let each: Vec<_> = tools.iter().map(|tool| self.call(tool)).collect();
        let call = self.add("", each.join(" | "));
        let repeated =
            |again: &str| if only_one { call.clone() } else { format!("{call} ({again} {call})*") };
        match self.syntax.flavour {
            Flavour::Dsml => {
                let [wrapper, again, end] =
                    ["tool_calls>\n<｜DSML｜", "<｜DSML｜", "</｜DSML｜tool_calls>"].map(literal);
                ("<｜DSML｜", format!("{wrapper}? {} {end}", repeated(&again)))
            }
            Flavour::Glm => (self.syntax.call_open, repeated(&literal(self.syntax.call_open))),
        }
    }

    /// One call, from just after the text with which it begins.
    fn call(&mut self, tool: &Tool) -> String {
        let schema = tool.parameters();
        let mut arguments = Vec::new();
        let required = |key: &str| {
            schema["required"].as_array().is_some_and(|keys| keys.contains(&key.into()))
        };
        for key in
            schema["properties"].as_object().into_iter().flat_map(|properties| properties.keys())
        {
            if self.bytes > LARGEST_GRAMMAR_BYTES {
                break;
            }
            let argument = self.argument(tool, key);
            arguments.push(format!(
                "{}{}",
                self.add("", argument),
                if required(key) { "" } else { "?" }
            ));
        }
        let name = &tool.name;
        let arguments = arguments.join(" ");
        let body = match self.syntax.flavour {
            Flavour::Dsml => {
                let [open, close] =
                    [&format!("invoke name=\"{name}\">\n"), "</｜DSML｜invoke>\n"].map(literal);
                format!("{open} {arguments} \"\\n\"? {close}")
            }
            Flavour::Glm => {
                format!("{} {arguments} {}", literal(name), literal(self.syntax.call_close))
            }
        };
        self.add("", body)
    }

    fn argument(&mut self, tool: &Tool, key: &str) -> String {
        let Syntax { flavour, value_close, .. } = self.syntax;
        let (open, after) = match flavour {
            Flavour::Dsml => {
                let open = |is_string| {
                    format!("<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">")
                };
                ([true, false].map(open), "\"\\n\"")
            }
            Flavour::Glm => ([(); 2].map(|()| format!("<arg_key>{key}</arg_key><arg_value>")), ""),
        };
        let [as_text, as_json] = open.map(|open| literal(&open));
        let close = literal(value_close);
        let strings =
            tool.alternatives(key).into_iter().filter(|schema| JsonTypes::of(schema).has_string());
        let mut ways: Vec<_> = strings
            .map(|schema| format!("{as_text} {} {after}", self.text(schema, &close)))
            .collect();
        if !tool.types(key).is_only_string() {
            // A string is written raw, and its quotes would become part of it.
            let others = ["number", "boolean", "null", "array", "object"];
            let mut schema =
                json!({"type": others, "allOf": [tool.parameters()["properties"][key]]});
            for shared in ["$defs", "definitions"]
                .into_iter()
                .filter(|name| tool.parameters()[name].is_object())
            {
                schema[shared] = tool.parameters()[shared].clone();
            }
            ways.push(format!(
                "{as_json} {} {close} {after}",
                self.add("", embedded(schema, tool.strict))
            ));
        }
        ways.join(" | ")
    }

    /// A raw string that fits `schema`, and then `close`.
    fn text(&mut self, schema: &Value, close: &str) -> String {
        let listed: Vec<_> = listed_values(schema).filter_map(Value::as_str).map(literal).collect();
        let mut conditions =
            Vec::from_iter((!listed.is_empty()).then(|| format!("({})", listed.join(" | "))));
        if let lengths @ ([Some(_), _] | [_, Some(_)]) =
            ["minLength", "maxLength"].map(|key| schema[key].as_u64())
        {
            let most = lengths[1].map(|most| most.to_string()).unwrap_or_default();
            conditions.push(format!(r"/(.|\n){{{},{most}}}/", lengths[0].unwrap_or(0)));
        }
        if let Some(pattern) = schema["pattern"].as_str() {
            let (before, pattern) =
                pattern.strip_prefix('^').map_or(("TEXT", pattern), |rest| ("", rest));
            let (after, pattern) =
                pattern.strip_suffix('$').map_or(("TEXT", pattern), |rest| ("", rest));
            conditions.push(format!("({before} /(?:{})/ {after})", lark_pattern(pattern)));
        }
        if conditions.is_empty() {
            return self.add("[lazy]", format!("TEXT {close}"));
        }
        self.bytes += conditions.iter().map(String::len).sum::<usize>();
        let name = format!("VALUE{}", self.lines.len());
        self.lines
            .push(format!("{name}: ({} & ~(TEXT {close} TEXT)) {close}", conditions.join(" & ")));
        name
    }
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// A Lark rule for JSON that fits `schema`. It allows no free whitespace, which a model that is
/// lost can write for ever. Unless it is `strict`, keywords that cannot be enforced are ignored.
fn embedded(schema: Value, strict: bool) -> String {
    let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
    schema["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "coerce_one_of": !strict,
        "lenient": !strict,
    });
    format!("%json {schema}")
}

/// `pattern` as it can stand between two slashes on one line.
fn lark_pattern(pattern: &str) -> String {
    let mut escaped = String::new();
    let mut characters = pattern.chars();
    while let Some(first) = characters.next() {
        let (is_escape, character) =
            if first == '\\' { (true, characters.next().unwrap_or('\\')) } else { (false, first) };
        match character {
            '/' | '\n' | '\r' => escaped += &format!(r"\x{:02X}", character as u8),
            // In a JSON schema, `\d` and `\w` match only ASCII.
            'd' if is_escape => escaped += "[0-9]",
            'w' if is_escape => escaped += "[0-9A-Za-z_]",
            _ => escaped.extend(is_escape.then_some('\\').into_iter().chain([character])),
        }
    }
    escaped
}
