//! This API's kinds of tools, as the plain functions that a model knows.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::api::body::function_tool;

/// The one parameter of a custom tool, whose input is free text.
pub const INPUT: &str = "input";

/// How the client knows a tool.
pub struct Route {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// By the names that the model is given.
pub type Routes = HashMap<String, Route>;

/// Tools that OpenAI would host, such as web search, are left out.
pub fn flatten(tools: &[Value]) -> (Vec<Value>, Routes) {
    let (mut functions, mut routes) = (Vec::new(), Routes::new());
    let members = tools.iter().flat_map(|tool| match tool["tools"].as_array() {
        Some(members) if tool["type"] == "namespace" => {
            members.iter().map(|member| (tool["name"].as_str(), member)).collect()
        }
        _ => vec![(None, tool)],
    });
    for (namespace, tool) in
        members.filter(|(_, tool)| tool["type"] == "function" || tool["type"] == "custom")
    {
        let (name, is_custom) =
            (tool["name"].as_str().unwrap_or_default(), tool["type"] == "custom");
        let parameters = if is_custom { &free_text(&tool["format"]) } else { &tool["parameters"] };
        functions.push(function_tool(&flat_name(namespace, name).into(), tool, parameters));
        let route = Route { name: name.into(), namespace: namespace.map(String::from), is_custom };
        routes.insert(flat_name(namespace, name), route);
    }
    (functions, routes)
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
