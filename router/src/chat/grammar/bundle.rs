//! Makes a schema of its own out of parts of a larger one.

use std::collections::HashMap;

use baton_parse::Schema;
use serde_json::{Map, Value, json};

use super::{lark::Lark, limits::is_regular};

/// Keywords whose value is a schema, or a list of them.
const APPLICATORS: [&str; 7] =
    ["allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"];
/// Keywords that constrain nothing, once references lead to the bundle's own `$defs`.
const ANNOTATIONS: [&str; 10] = [
    "$defs",
    "definitions",
    "$id",
    "$anchor",
    "$schema",
    "$comment",
    "title",
    "description",
    "default",
    "examples",
];
const BYTES_PER_STEP: usize = 16;

struct Bundler<'a, 'b> {
    schema: &'b Schema<'a>,
    is_strict: bool,
    lark: &'b mut Lark,
    /// What has been referred to, in the order of the bundle's `$defs`.
    targets: Vec<&'a Value>,
    numbers: HashMap<*const Value, usize>,
}

/// A schema for the values that fit all of `parts`, with copies of what they refer to. Unless it
/// `is_strict`, references that lead nowhere and patterns that are not regular are left out.
pub fn self_contained<'a>(
    schema: &Schema<'a>,
    parts: &[&'a Value],
    is_strict: bool,
    lark: &mut Lark,
) -> Result<Value, String> {
    let mut bundler =
        Bundler { schema, is_strict, lark, targets: Vec::new(), numbers: HashMap::new() };
    let parts = parts.iter().map(|part| bundler.copy(part)).collect::<Result<Value, _>>()?;
    let mut definitions = Map::new();
    while let Some(&target) = bundler.targets.get(definitions.len()) {
        definitions.insert(definitions.len().to_string(), bundler.copy(target)?);
    }
    Ok(json!({"allOf": parts, "$defs": definitions}))
}

impl<'a> Bundler<'a, '_> {
    fn copy(&mut self, part: &'a Value) -> Result<Value, String> {
        self.lark.spend(1)?;
        let keywords = match part {
            Value::Array(parts) => return parts.iter().map(|part| self.copy(part)).collect(),
            Value::Object(keywords) => keywords,
            Value::Bool(_) => return Ok(part.clone()),
            _ => return Ok(true.into()),
        };
        let mut copy = Map::new();
        for (keyword, value) in keywords {
            self.lark.spend(1 + keyword.len() / BYTES_PER_STEP)?;
            let value = match (keyword.as_str(), value) {
                ("$ref", _) => self.reference(part)?,
                ("properties" | "patternProperties", Value::Object(members)) => {
                    let is_kept =
                        |key: &str| keyword == "properties" || self.is_strict || is_regular(key);
                    let kept = Vec::from_iter(members.iter().filter(|(key, _)| is_kept(key)));
                    self.lark
                        .spend(members.keys().map(|key| 1 + key.len() / BYTES_PER_STEP).sum())?;
                    let copied =
                        kept.into_iter().map(|(key, part)| Ok((key.clone(), self.copy(part)?)));
                    Some(copied.collect::<Result<Value, String>>()?)
                }
                (keyword, _) if APPLICATORS.contains(&keyword) => Some(self.copy(value)?),
                (keyword, _) if ANNOTATIONS.contains(&keyword) => None,
                _ => {
                    self.lark.spend(value.to_string().len() / BYTES_PER_STEP)?;
                    let pattern =
                        value.as_str().filter(|_| keyword == "pattern" && !self.is_strict);
                    pattern.is_none_or(is_regular).then(|| value.clone())
                }
            };
            copy.extend(value.map(|value| (keyword.clone(), value)));
        }
        Ok(copy.into())
    }

    fn reference(&mut self, part: &Value) -> Result<Option<Value>, String> {
        self.lark.spend(part["$ref"].as_str().map_or(0, str::len) / BYTES_PER_STEP)?;
        let Some(target) = self.schema.target(part) else {
            let problem = || format!("the reference {} leads nowhere in its schema", part["$ref"]);
            return if self.is_strict { Err(problem()) } else { Ok(None) };
        };
        let number = *self.numbers.entry(target).or_insert_with(|| {
            self.targets.push(target);
            self.targets.len() - 1
        });
        Ok(Some(format!("#/$defs/{number}").into()))
    }
}
