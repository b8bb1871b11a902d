//! This API's kinds of tools, as the plain functions that a model knows.

use std::collections::HashMap;

use serde_json::Value;

use crate::{
    api::{
        checks::at_most,
        conversation::{MOST_TOOLS, custom_tool, flat_tool, in_namespace},
    },
    chat::{ChatFormat, Tool},
    error::ApiError,
};

/// The type of the tool with which a client finds further tools, and the model's name for it.
pub const TOOL_SEARCH: &str = "tool_search";

/// A tool's name and kind in the client's request, in which its calls must come back.
pub struct ToolOrigin {
    pub name: String,
    pub namespace: Option<String>,
    pub kind: ToolKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolKind {
    Function,
    Custom,
    Search,
}

/// Keyed by the flat names that the model is given.
pub type ToolOrigins = HashMap<String, ToolOrigin>;

/// The tools of a request, from its `tools` and from the input items that bring more.
pub struct Tools<'a> {
    pub format: &'a ChatFormat,
    pub offered: Vec<Tool>,
    pub origins: ToolOrigins,
}

impl<'a> Tools<'a> {
    pub fn new(format: &'a ChatFormat) -> Self {
        Self { format, offered: Vec::new(), origins: ToolOrigins::new() }
    }

    /// Tools that OpenAI would host, such as web search, are left out, and so is a second tool of
    /// one name.
    pub fn add(&mut self, entries: &Value, field: &str) -> Result<(), ApiError> {
        for (at, entry) in entries.as_array().into_iter().flatten().enumerate() {
            let field = format!("{field}[{at}]");
            let Some(nested) = entry["tools"].as_array().filter(|_| entry["type"] == "namespace")
            else {
                self.add_one(entry, None, &field)?;
                continue;
            };
            for (inner, definition) in nested.iter().enumerate() {
                self.add_one(
                    definition,
                    Some(entry).filter(|own| own["name"].is_string()),
                    &format!("{field}.tools[{inner}]"),
                )?;
            }
        }
        Ok(())
    }

    fn add_one(
        &mut self,
        definition: &Value,
        namespace: Option<&Value>,
        field: &str,
    ) -> Result<(), ApiError> {
        let own_name = definition["name"].as_str().unwrap_or_default();
        let (kind, name) = match definition["type"].as_str() {
            Some("function") => (ToolKind::Function, own_name),
            Some("custom") => (ToolKind::Custom, own_name),
            Some(TOOL_SEARCH) if definition["execution"] == "client" => {
                (ToolKind::Search, TOOL_SEARCH)
            }
            _ => return Ok(()),
        };
        let mut tool = match kind {
            ToolKind::Custom => custom_tool(field, &name.into(), definition)?,
            _ => flat_tool(field, &name.into(), &definition["parameters"], definition)?,
        };
        if let Some(namespace) = namespace {
            tool = in_namespace(field, self.format, namespace, tool)?;
        }
        let namespace = namespace.and_then(|own| own["name"].as_str());
        if !self.origins.contains_key(&tool.name) {
            let origin =
                ToolOrigin { name: name.into(), namespace: namespace.map(String::from), kind };
            self.origins.insert(tool.name.clone(), origin);
            self.offered.push(tool);
        }
        at_most("tools", self.offered.len(), MOST_TOOLS)
    }
}
