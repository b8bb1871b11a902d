//! Whether the model thinks before it answers, and how hard.

use baton_service::{Effort, Switch};
use serde_json::Value;

use super::json::first_given;
use crate::{
    Router,
    chat::Thinking,
    error::{ApiError, clipped},
};

/// Every API has these switches, and they come before its own.
const TEMPLATE_SWITCHES: [&str; 2] =
    ["chat_template_kwargs.thinking", "chat_template_kwargs.enable_thinking"];
/// Every API takes each of the spellings that servers have for a budget.
const BUDGETS: [&str; 5] = [
    "thinking_token_budget",
    "thinking.budget_tokens",
    "reasoning.max_tokens",
    "thinking_budget",
    "chat_template_kwargs.thinking_budget",
];
pub const TEMPLATE_EFFORT: &str = "chat_template_kwargs.reasoning_effort";

/// The fields in which an API's requests ask for thinking. Of each list, the first given counts.
pub struct ThinkingFields {
    pub switches: &'static [&'static str],
    pub efforts: &'static [&'static str],
}

impl ThinkingFields {
    /// A switch comes before an effort, and both before the settings.
    pub fn read(&self, router: &Router, body: &Value) -> Result<Thinking, ApiError> {
        let settings = &router.settings.router;
        let asked = first_given(body, self.efforts).map(effort).transpose()?;
        let given = first_given(body, &TEMPLATE_SWITCHES).or(first_given(body, self.switches));
        let switched = given.map(switch).transpose()?;
        let thinks = switched.or(asked.map(|effort| effort.is_some()));
        let thinks = thinks.unwrap_or(settings.thinking == Switch::On);
        let budget = first_given(body, &BUDGETS).map(budget).transpose()?.flatten();
        let thinks = thinks && budget != Some(0);
        let effort = asked.flatten().unwrap_or(settings.reasoning_effort);
        Ok(Thinking {
            effort: thinks.then(|| effort.max(settings.min_reasoning_effort.unwrap_or(effort))),
            is_effort_chosen: asked.flatten().is_some() || router.model.is_effort_chosen,
            budget,
        })
    }
}

/// A negative budget is none.
fn budget((field, tokens): (&str, &Value)) -> Result<Option<usize>, ApiError> {
    let tokens = tokens
        .as_i64()
        .ok_or_else(|| ApiError::field(field, "must be a whole number of tokens"))?;
    Ok(tokens.try_into().ok())
}

fn effort((field, name): (&str, &Value)) -> Result<Option<Effort>, ApiError> {
    match name.as_str() {
        Some("none") => Ok(None),
        Some("minimal" | "low") => Ok(Some(Effort::Low)),
        Some("medium" | "high") => Ok(Some(Effort::High)),
        Some("xhigh" | "max") => Ok(Some(Effort::Max)),
        _ => {
            let rule = "must be none, minimal, low, medium, high, xhigh or max";
            Err(ApiError::field(field, format!("{rule}, and is {}", clipped(name))))
        }
    }
}

/// `thinking` may also be Anthropic's object, such as `{"type": "enabled"}`.
fn switch((field, value): (&str, &Value)) -> Result<bool, ApiError> {
    match value["type"].as_str() {
        Some(kind) if field == "thinking" => Ok(kind != "disabled"),
        _ => value.as_bool().ok_or_else(|| ApiError::field(field, "must be true or false")),
    }
}
