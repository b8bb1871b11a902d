//! What a schema may have if it is to be enforced.

use serde_json::Value;

/// llguidance recurses on references, properties and patterns.
const MOST_REFERENCES: usize = 1000;
pub const MOST_PROPERTIES: usize = 1000;
const LONGEST_PATTERN: usize = 1000;
/// llguidance compares each pair of `patternProperties`.
const MOST_PATTERN_PROPERTIES: usize = 64;

/// Refuses a schema beyond the limits. Long patterns count only in a strict one, since others drop
/// them.
pub fn check(schema: &Value, is_strict: bool) -> Result<(), String> {
    let mut pending = vec![schema];
    let mut references = 0;
    let mut properties = 0;
    let mut pattern_properties = 0;
    let mut longest_pattern = 0;
    while let Some(value) = pending.pop() {
        let keys = |name| value[name].as_object().into_iter().flat_map(|map| map.keys());
        references += usize::from(value["$ref"].is_string());
        properties +=
            keys("properties").count().max(value["required"].as_array().map_or(0, Vec::len));
        pattern_properties += keys("patternProperties").count();
        let patterns =
            keys("patternProperties").map(String::as_str).chain(value["pattern"].as_str());
        longest_pattern = patterns.map(str::len).fold(longest_pattern, usize::max);
        pending.extend(value.as_array().into_iter().flatten());
        pending.extend(value.as_object().into_iter().flat_map(|map| map.values()));
    }
    let fits = references <= MOST_REFERENCES
        && properties <= MOST_PROPERTIES
        && pattern_properties <= MOST_PATTERN_PROPERTIES
        && (longest_pattern <= LONGEST_PATTERN || !is_strict);
    if fits {
        return Ok(());
    }
    Err(format!(
        "a schema may have at most {MOST_PROPERTIES} properties, {MOST_PATTERN_PROPERTIES} \
         patternProperties, {MOST_REFERENCES} references, and patterns of {LONGEST_PATTERN} bytes"
    ))
}

/// Whether a pattern is one that a grammar can hold. Look-around and back-references are not.
pub fn is_regular(pattern: &str) -> bool {
    pattern.len() <= LONGEST_PATTERN
        && regex_syntax::ast::parse::Parser::new().parse(pattern).is_ok()
}
