//! Checks of one field, whose errors name the field, the limit and the value.

use std::{fmt::Display, ops::RangeInclusive};

use serde_json::Value;

use crate::{cluster::Limits, error::ApiError};

/// Each choice has its own copy of its prompt.
const MOST_PROMPT_TOKENS: usize = 1 << 24;

impl Limits {
    pub fn check_prompt(self, field: &'static str, tokens: usize) -> Result<(), ApiError> {
        match tokens {
            0 => Err(ApiError::field(field, "must have at least 1 token")),
            _ if tokens < self.context => Ok(()),
            _ => Err(ApiError::TooLong { field, tokens, estimate: None, limit: self.context }),
        }
    }
}

pub fn check_prompt_tokens(field: &str, tokens: usize) -> Result<(), ApiError> {
    let rule = format!(
        "is too large: the prompts of all choices may have at most {MOST_PROMPT_TOKENS} tokens"
    );
    if tokens <= MOST_PROMPT_TOKENS { Ok(()) } else { Err(ApiError::field(field, rule)) }
}

/// Whether a value is other than null, false, 0, `""` or `[]`, which clients send as defaults.
pub fn is_set(value: &Value) -> bool {
    !(value.is_null() || *value == false || *value == 0 || *value == "")
        && value.as_array().is_none_or(|items| !items.is_empty())
}

pub fn within<T: PartialOrd + Display>(
    field: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T, ApiError> {
    if range.contains(&value) {
        return Ok(value);
    }
    let (low, high) = range.into_inner();
    Err(ApiError::field(field, format!("must be from {low} to {high}, and is {value}")))
}

pub fn at_most(field: &str, count: usize, limit: usize) -> Result<(), ApiError> {
    if count <= limit {
        return Ok(());
    }
    Err(ApiError::field(field, format!("may have at most {limit} entries, and has {count}")))
}

pub fn token_ids(field: &str, ids: &[i64], vocabulary: u32) -> Result<Vec<u32>, ApiError> {
    ids.iter().map(|&id| token_id(field, id, vocabulary)).collect()
}

pub fn token_id(field: &str, id: i64, vocabulary: u32) -> Result<u32, ApiError> {
    u32::try_from(id).ok().filter(|&id| id < vocabulary).ok_or_else(|| {
        let last = vocabulary.saturating_sub(1);
        let problem =
            format!("has token {id}, but the vocabulary has {vocabulary} ids, 0 to {last}");
        ApiError::field(field, problem)
    })
}
