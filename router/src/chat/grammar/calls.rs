//! The rules for calls that fit their tools' schemas, in any format.

use std::collections::{HashMap, HashSet};

use baton_parse::{CallFormat, JsonTypes, Schema, Signature, Spelling, listed_values};
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::{
    Detail, bundle,
    lark::{Lark, literal, matching, optional},
    limits::{self, MOST_PROPERTIES},
};
use crate::chat::Tool;

/// llguidance notes which arguments have come in one word. More keep their schema's order.
const MOST_IN_ANY_ORDER: usize = 64;
const MOST_ALTERNATIVES: usize = 256;
const STRING_KEYWORDS: [&str; 5] = ["enum", "const", "minLength", "maxLength", "pattern"];

/// Parts of a schema that must all hold.
type Conjunction<'a> = Vec<&'a Value>;

pub struct CallRules<'a> {
    lark: &'a mut Lark,
    format: &'a dyn CallFormat,
    spelling: Spelling,
    detail: Detail,
    /// The rule for the raw strings that fit some parts, which many parameters may share.
    strings: HashMap<Vec<*const Value>, String>,
}

struct Argument {
    rule: String,
    is_required: bool,
}

impl<'a> CallRules<'a> {
    pub fn new(lark: &'a mut Lark, format: &'a dyn CallFormat, detail: Detail) -> Self {
        Self { lark, format, spelling: format.spelling(), detail, strings: HashMap::new() }
    }

    /// The rule for all that follows the text with which calls begin.
    pub fn calls(mut self, tools: &[&Tool], only_one: bool) -> Result<String, String> {
        let each = tools.iter().map(|tool| self.call(tool)).collect::<Result<Vec<_>, _>>()?;
        let call = self.lark.rule(&each.join(" | "))?;
        let Spelling { block_open, next_call, block_close, .. } = self.spelling;
        let more = match only_one || next_call.is_empty() {
            true => String::new(),
            false => format!("({} {call})*", literal(next_call)),
        };
        Ok(format!("{} {call} {more} {}", optional(block_open), literal(block_close)))
    }

    fn call(&mut self, tool: &Tool) -> Result<String, String> {
        let schema = Schema::new(tool.parameters());
        let mut variants = Vec::new();
        if !tool.strict && self.detail == Detail::TypesOnly {
            variants.push(self.typed_arguments(tool.parameters())?);
        } else {
            limits::check(tool.parameters(), tool.strict)?;
            for parts in self.alternatives(&schema, &[tool.parameters()])? {
                variants.push(self.arguments(&schema, &parts, tool.strict)?);
            }
        }
        let lists = variants.into_iter().map(|arguments| self.list(arguments));
        let lists = lists.collect::<Result<Vec<_>, _>>()?.join(" | ");
        self.lark.rule(&format!("{} ({lists})", literal(&self.format.call_head(&tool.name))))
    }

    /// The arguments of an object that fits all of `parts`.
    fn arguments<'s>(
        &mut self,
        schema: &Schema<'s>,
        parts: &[&'s Value],
        is_strict: bool,
    ) -> Result<Vec<Argument>, String> {
        let required = parts.iter().flat_map(|part| required_keys(part));
        let mut properties = IndexMap::<&str, Conjunction>::new();
        for (key, part) in parts.iter().filter_map(|part| part["properties"].as_object()).flatten()
        {
            self.lark.spend(1)?;
            properties.entry(key).or_default().push(part);
        }
        for key in required.clone() {
            self.lark.spend(1)?;
            properties.entry(key).or_insert_with(|| vec![&Value::Bool(true)]);
        }
        let required = HashSet::<&str>::from_iter(required);
        let mut arguments = Vec::new();
        for (key, parts) in properties {
            let rule = self.argument(schema, key, &parts, is_strict)?;
            arguments
                .extend(rule.map(|rule| Argument { rule, is_required: required.contains(key) }));
        }
        Ok(arguments)
    }

    /// Every parameter of every branch, held only to its types.
    fn typed_arguments(&mut self, parameters: &Value) -> Result<Vec<Argument>, String> {
        let signature = Signature::of(parameters);
        let required = HashSet::<&str>::from_iter(required_keys(parameters));
        let mut arguments = Vec::new();
        for (key, types) in signature.parameters().take(MOST_PROPERTIES) {
            let part = json!({"type": Vec::from_iter(types.names())});
            let rule = self.argument(&Schema::new(&part), key, &[&part], false)?;
            arguments
                .extend(rule.map(|rule| Argument { rule, is_required: required.contains(key) }));
        }
        Ok(arguments)
    }

    /// The rule for a call's arguments and its end. Each comes at most once.
    fn list(&mut self, mut arguments: Vec<Argument>) -> Result<String, String> {
        let Spelling { separator, blank_line, call_close, .. } = self.spelling;
        let separator = literal(separator);
        let end = format!("{} {}", optional(blank_line), literal(call_close));
        if arguments.is_empty() {
            return self.lark.rule(&end);
        }
        if arguments.len() > MOST_IN_ANY_ORDER {
            let mut rest = self.lark.rule(&end)?;
            let mut first = rest.clone();
            for Argument { rule, is_required } in arguments.iter().rev() {
                let skip =
                    |next: &str| if *is_required { String::new() } else { format!(" | {next}") };
                first = self.lark.rule(&format!("{rule} {rest}{}", skip(&first)))?;
                rest = self.lark.rule(&format!("{separator} {rule} {rest}{}", skip(&rest)))?;
            }
            return Ok(first);
        }
        arguments.sort_by_key(|argument| !argument.is_required);
        let required = arguments.iter().filter(|argument| argument.is_required).count();
        // The rule's parameter has a bit for each argument that has come.
        let rest = self.lark.define("rest", |rest| {
            let when =
                if required > 0 { format!("is_ones([0:{required}])") } else { "true".into() };
            let next = |(bit, Argument { rule, .. }): (usize, &Argument)| {
                format!("\n | {separator} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})")
            };
            let more = String::from_iter(arguments.iter().enumerate().map(next));
            format!("{rest}::_: {end} %if {when}{more}")
        })?;
        let first = |(bit, Argument { rule, .. }): (usize, &Argument)| {
            format!("{rule} {rest}::{:#x}", 1u64 << bit)
        };
        let none = arguments.iter().all(|argument| !argument.is_required).then_some(end);
        self.lark
            .rule(&Vec::from_iter(arguments.iter().enumerate().map(first).chain(none)).join(" | "))
    }

    /// The rule for one argument, unless no value fits all of `parts`.
    fn argument<'s>(
        &mut self,
        schema: &Schema<'s>,
        key: &str,
        parts: &[&'s Value],
        is_strict: bool,
    ) -> Result<Option<String>, String> {
        let types_of = |parts: &[&'s Value]| {
            parts.iter().fold(JsonTypes::ANY, |all, part| all & schema.types(part))
        };
        let [as_text, as_json] =
            [true, false].map(|is_string| literal(&self.format.argument_head(key, is_string)));
        let after = literal(self.spelling.after_value);
        let is_raw = !self.spelling.is_json();
        let mut ways = Vec::new();
        if is_raw && types_of(parts).has_string() {
            let alternatives = self.alternatives(schema, parts)?;
            for parts in alternatives.iter().filter(|parts| types_of(parts).has_string()) {
                ways.push(format!("{as_text} {} {after}", self.string(parts, is_strict)?));
            }
            ways.sort();
            ways.dedup();
        }
        // A raw string has no quotes, which would become part of it.
        let others =
            Vec::from_iter(types_of(parts).names().filter(|&name| !is_raw || name != "string"));
        if !others.is_empty() {
            let mut value = bundle::self_contained(schema, parts, is_strict, self.lark)?;
            value["type"] = others.into();
            let value = self.lark.json(value, is_strict)?;
            ways.push(format!("{as_json} {value} {} {after}", literal(self.spelling.value_close)));
        }
        (!ways.is_empty()).then(|| self.lark.rule(&ways.join(" | "))).transpose()
    }

    /// The rule for a raw string that fits all of `parts`, and its closing tag.
    fn string(&mut self, parts: &[&Value], is_strict: bool) -> Result<String, String> {
        let constrains =
            |part: &&&Value| STRING_KEYWORDS.iter().any(|keyword| part.get(keyword).is_some());
        let parts = Vec::from_iter(parts.iter().filter(constrains).copied());
        let addresses = Vec::from_iter(parts.iter().map(|&part| part as *const Value));
        if let Some(rule) = self.strings.get(&addresses) {
            return Ok(rule.clone());
        }
        let conditions =
            Vec::from_iter(parts.iter().flat_map(|part| string_conditions(part, is_strict)));
        self.lark.spend(parts.iter().map(|part| listed_values(part).count()).sum())?;
        let close = literal(self.spelling.value_close);
        let rule = match conditions.join(" & ") {
            none if none.is_empty() => self.lark.text_until(self.spelling.value_close)?,
            all => self.lark.define("VALUE", |name| {
                format!("{name}: ({all} & ~(TEXT {close} TEXT)) {close}")
            })?,
        };
        self.strings.insert(addresses, rule.clone());
        Ok(rule)
    }

    /// Multiplies out references, `allOf`, `anyOf` and `oneOf`: a value fits all of `parts` if it
    /// fits all of one alternative.
    fn alternatives<'s>(
        &mut self,
        schema: &Schema<'s>,
        parts: &[&'s Value],
    ) -> Result<Vec<Conjunction<'s>>, String> {
        let mut finished = Vec::new();
        // Each has the parts that are settled, and lists of which one part each must still hold.
        let mut open = vec![(
            Conjunction::new(),
            Vec::from_iter(parts.iter().map(|&part| std::slice::from_ref(part))),
        )];
        while let Some((settled, mut choices)) = open.pop() {
            let Some(choice) = choices.pop() else {
                finished.push(settled);
                if finished.len() > MOST_ALTERNATIVES {
                    return Err(format!(
                        "a schema may have at most {MOST_ALTERNATIVES} alternatives"
                    ));
                }
                continue;
            };
            for part in choice.iter().rev() {
                let mut settled = settled.clone();
                let mut choices = choices.clone();
                // A part that refers to itself adds nothing the second time.
                if !settled.iter().any(|&known| std::ptr::eq(known, part)) {
                    settled.push(part);
                    let conditions = part["allOf"]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .rev()
                        .chain(schema.target(part));
                    let lists = ["anyOf", "oneOf"]
                        .into_iter()
                        .filter_map(|keyword| part[keyword].as_array());
                    choices.extend(lists.filter(|list| !list.is_empty()).map(Vec::as_slice));
                    choices.extend(conditions.map(std::slice::from_ref));
                }
                self.lark.spend(
                    1 + (settled.len() + choices.len() + part["$ref"].as_str().map_or(0, str::len))
                        / 16,
                )?;
                open.push((settled, choices));
            }
        }
        Ok(finished)
    }
}

fn required_keys(part: &Value) -> impl Iterator<Item = &str> + Clone {
    part["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn string_conditions(part: &Value, is_strict: bool) -> impl Iterator<Item = String> {
    let listed =
        Vec::from_iter(listed_values(part).filter(|value| value.is_string()).map(Value::to_string));
    let listed = (!listed.is_empty()).then(|| format!("({})", listed.join(" | ")));
    let [least, most] = ["minLength", "maxLength"].map(|keyword| part[keyword].as_u64());
    let lengths = least.or(most).map(|_| {
        let most = most.map(|most| most.to_string()).unwrap_or_default();
        format!(r"/(.|\n){{{},{most}}}/", least.unwrap_or(0))
    });
    let pattern =
        part["pattern"].as_str().filter(|pattern| is_strict || limits::is_regular(pattern));
    [listed, lengths, pattern.map(matching)].into_iter().flatten()
}
