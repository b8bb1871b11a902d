//! What a tool's JSON schema says of one parameter.

use serde_json::Value;

use super::Tool;
use crate::error::ApiError;

/// References may form a cycle, so only this many schemas are visited for one parameter.
const MOST_VISITS: usize = 256;

/// llguidance recurses on references, properties and patterns, so an enforced schema has limits on
/// them.
const MOST_REFERENCES: usize = 1000;
const MOST_PROPERTIES: usize = 1000;
const LONGEST_PATTERN: usize = 1000;

/// The JSON types that a value may have. With none listed, it may have any.
#[derive(Clone, Debug, Default)]
pub struct JsonTypes(Vec<&'static str>);

impl Tool {
    pub fn parameters(&self) -> &Value {
        &self.function["parameters"]
    }

    /// The schemas of which a value of `key` must match one, with references followed.
    pub fn alternatives(&self, key: &str) -> Vec<&Value> {
        let root = self.parameters();
        let mut found = Vec::new();
        let mut pending = vec![&root["properties"][key]];
        for _ in 0..MOST_VISITS {
            let Some(schema) = pending.pop() else { break };
            let target = schema["$ref"].as_str().and_then(|at| root.pointer(at.strip_prefix('#')?));
            let single = schema["allOf"].as_array().filter(|all| all.len() == 1);
            match (target, schema["anyOf"].as_array().or(schema["oneOf"].as_array()).or(single)) {
                (Some(target), _) => pending.push(target),
                (None, Some(branches)) => pending.extend(branches),
                (None, None) => found.push(schema),
            }
        }
        found
    }

    pub fn types(&self, key: &str) -> JsonTypes {
        let each: Vec<_> = self.alternatives(key).into_iter().map(JsonTypes::of).collect();
        let open = each.iter().any(|types| types.0.is_empty());
        JsonTypes(each.into_iter().flat_map(|types| types.0).filter(|_| !open).collect())
    }
}

impl JsonTypes {
    pub fn of(schema: &Value) -> Self {
        const NAMES: [&str; 7] =
            ["string", "number", "integer", "boolean", "null", "array", "object"];
        let declared =
            schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
        let declared: Vec<_> =
            NAMES.into_iter().filter(|name| declared.iter().any(|kind| kind == name)).collect();
        Self(if declared.is_empty() {
            listed_values(schema).map(type_of).collect()
        } else {
            declared
        })
    }

    pub fn is_only_string(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|&kind| kind == "string")
    }

    pub fn has_string(&self) -> bool {
        self.0.is_empty() || self.0.contains(&"string")
    }

    /// Whether text that spells `value` in JSON means that value, and not the text itself.
    pub fn reads_as_json(&self, value: &Value) -> bool {
        let is = |kind: &&str| *kind == type_of(value) || *kind == "integer" && value.is_number();
        !self.has_string() || !value.is_string() && (self.0.is_empty() || self.0.iter().any(is))
    }
}

pub fn check_enforceable(field: &str, schema: &Value) -> Result<(), ApiError> {
    let mut pending = vec![schema];
    let mut references = 0;
    let mut properties = 0;
    let mut pattern = 0;
    while let Some(value) = pending.pop() {
        let keys = |name| value[name].as_object().into_iter().flat_map(|map| map.keys());
        references += usize::from(value["$ref"].is_string());
        properties +=
            keys("properties").count().max(value["required"].as_array().map_or(0, Vec::len));
        let patterns =
            keys("patternProperties").map(String::as_str).chain(value["pattern"].as_str());
        pattern = patterns.map(str::len).fold(pattern, usize::max);
        pending.extend(value.as_array().into_iter().flatten());
        pending.extend(value.as_object().into_iter().flat_map(|map| map.values()));
    }
    if references <= MOST_REFERENCES && properties <= MOST_PROPERTIES && pattern <= LONGEST_PATTERN
    {
        return Ok(());
    }
    let rule = format!(
        "cannot be enforced: a schema may have at most {MOST_PROPERTIES} properties, \
         {MOST_REFERENCES} references, and patterns of {LONGEST_PATTERN} bytes"
    );
    Err(ApiError::field(field, rule))
}

/// The values of `enum` or `const`.
pub fn listed_values(schema: &Value) -> impl Iterator<Item = &Value> {
    schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"))
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
