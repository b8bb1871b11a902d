//! This API's kinds of tools, as the plain functions that a model knows.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::{
    api::{
        conversation::{MOST_TOOLS, flat_tool},
        options::at_most,
    },
    chat::Tool,
    error::ApiError,
};

/// The one parameter of a custom tool, whose input is free text.
pub const INPUT: &str = "input";

/// A tool's name and kind in the client's request, in which its calls must come back.
pub struct ToolOrigin {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// Keyed by the flat names that the model is given.
pub type ToolOrigins = HashMap<String, ToolOrigin>;

/// A tool's definition, and where in the request it stands.
struct Listed<'a> {
    field: String,
    namespace: Option<&'a str>,
    definition: &'a Value,
}

/// Tools that OpenAI would host, such as web search, are left out.
pub fn flatten(entries: &[Value]) -> Result<(Vec<Tool>, ToolOrigins), ApiError> {
    let mut listed = Vec::from_iter(entries.iter().enumerate().flat_map(unnest));
    listed.retain(|tool| matches!(tool.definition["type"].as_str(), Some("function" | "custom")));
    at_most("tools", listed.len(), MOST_TOOLS)?;

    let mut tools = Vec::new();
    let mut origins = ToolOrigins::new();
    for Listed { field, namespace, definition } in listed {
        let name = definition["name"].as_str().unwrap_or_default();
        let is_custom = definition["type"] == "custom";
        let parameters =
            if is_custom { &free_text(&definition["format"]) } else { &definition["parameters"] };
        let tool = flat_tool(&field, &flat_name(namespace, name).into(), parameters, definition)?;
        let origin =
            ToolOrigin { name: name.into(), namespace: namespace.map(String::from), is_custom };
        origins.insert(tool.name.clone(), origin);
        tools.push(tool);
    }
    Ok((tools, origins))
}

/// The tools of a namespace, or else the entry itself.
fn unnest((at, entry): (usize, &Value)) -> Vec<Listed<'_>> {
    match entry["tools"].as_array() {
        Some(nested) if entry["type"] == "namespace" => {
            let namespace = entry["name"].as_str();
            let listed = |(inner, definition)| Listed {
                field: format!("tools[{at}].tools[{inner}]"),
                namespace,
                definition,
            };
            nested.iter().enumerate().map(listed).collect()
        }
        _ => vec![Listed { field: format!("tools[{at}]"), namespace: None, definition: entry }],
    }
}

pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}

/// A custom tool's grammar is shown to the model, and is not enforced.
fn free_text(format: &Value) -> Value {
    let mut input = json!({"type": "string"});
    if let Some(grammar) = format["definition"].as_str() {
        input["description"] = format!("Text that follows this grammar:\n{grammar}").into();
    }
    json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT]})
}
