//! Whether the model thinks before it answers, and how hard.

use baton_service::{Effort, Switch};
use serde_json::Value;

use super::json::first_given;
use crate::{
    Router,
    chat::{ChatFormat, Thinking},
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

/// An effort as most models take it, and as V4.1 does.
#[derive(Clone, Copy)]
struct Level {
    named: Effort,
    number: u8,
}

impl From<Effort> for Level {
    fn from(named: Effort) -> Self {
        Self { named, number: [50, 75, 100][named as usize] }
    }
}

impl ThinkingFields {
    /// A switch comes before an effort, and both before the settings.
    pub fn read(&self, router: &Router, body: &Value) -> Result<Thinking, ApiError> {
        let settings = &router.settings.router;
        let takes_numbers = matches!(router.model.format, ChatFormat::V41);
        let asked =
            first_given(body, self.efforts).map(|own| level(own, takes_numbers)).transpose()?;
        let given = first_given(body, &TEMPLATE_SWITCHES).or(first_given(body, self.switches));
        let switched = given.map(switch).transpose()?;
        let thinks = switched.or(asked.map(|effort| effort.is_some()));
        let thinks = thinks.unwrap_or(settings.thinking == Switch::On);
        let budget = first_given(body, &BUDGETS).map(budget).transpose()?.flatten();
        let thinks = thinks && budget != Some(0);
        let level = asked.flatten().unwrap_or(settings.reasoning_effort.into());
        let least = settings.min_reasoning_effort.map_or(level, Level::from);
        let effort = thinks.then(|| level.named.max(least.named));
        let variable = first_given(body, &[TEMPLATE_EFFORT]);
        let variable = variable.and_then(|own| self::level(own, takes_numbers).ok().flatten());
        Ok(Thinking {
            effort,
            is_effort_in_variables: variable.map(|own| own.named) == effort,
            numeric_effort: (thinks && takes_numbers).then(|| level.number.max(least.number)),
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

fn level((field, value): (&str, &Value), takes_numbers: bool) -> Result<Option<Level>, ApiError> {
    let high = Level::from(Effort::High);
    match (value.as_str(), value.as_u64()) {
        (Some("none"), _) => Ok(None),
        (Some("minimal" | "low"), _) => Ok(Some(Effort::Low.into())),
        (Some("medium" | "high"), _) => Ok(Some(high)),
        (Some("xhigh"), _) => Ok(Some(Level { named: Effort::Max, ..high })),
        (Some("max"), _) => Ok(Some(Effort::Max.into())),
        (_, Some(number @ 1..=100)) if takes_numbers => {
            Ok(Some(Level { number: number as u8, ..high }))
        }
        _ => {
            let numbers = if takes_numbers { "1 to 100, " } else { "" };
            let rule = format!("must be {numbers}none, minimal, low, medium, high, xhigh or max");
            Err(ApiError::field(field, format!("{rule}, and is {}", clipped(value))))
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
