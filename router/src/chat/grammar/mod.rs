//! What a reply may say after its reasoning, in llguidance's dialect of Lark.
//!
//! A client's text enters a grammar only as a JSON string, a JSON schema or an escaped pattern.

mod bundle;
mod calls;
mod lark;
mod limits;

use baton_parse::{CallFormat, Schema};
use calls::CallRules;
use lark::{Lark, literal};
use serde_json::json;

use super::{AnswerFormat, Conversation, Tool, ToolChoice};
use crate::error::ApiError;

/// A grammar, and what goes with it until a worker has compiled it.
#[derive(Clone)]
pub struct Constraint {
    pub grammar: baton_proto::Grammar,
    /// A grammar that holds what is not strict only to its types, in case the first is refused.
    pub loose: Option<String>,
    /// The request's field to name if it cannot be enforced.
    pub field: &'static str,
}

/// How much of a schema that is not strict is enforced.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    Full,
    TypesOnly,
}

impl Constraint {
    /// `is_strict` says that nothing may be left out of the grammar.
    fn build(
        field: &'static str,
        is_strict: bool,
        lark: impl Fn(Detail) -> Result<String, String>,
    ) -> Result<Self, ApiError> {
        let loose = (!is_strict).then(|| lark(Detail::TypesOnly).ok()).flatten();
        let (lark, loose) = match (lark(Detail::Full), loose) {
            (Ok(full), loose) => (full, loose),
            (Err(why), Some(loose)) => {
                note_loosened(&why);
                (loose, None)
            }
            (Err(why), None) => {
                return Err(ApiError::field(field, format!("cannot be enforced: {why}")));
            }
        };
        Ok(Self { grammar: baton_proto::Grammar { lark, ..Default::default() }, loose, field })
    }
}

pub fn note_loosened(why: &str) {
    metrics::counter!("baton_loosened_grammars_total").increment(1);
    tracing::warn!(why, "a schema that is not strict is held only to its types");
}

impl AnswerFormat {
    /// The grammar of a reply that is only this answer.
    pub fn constraint(&self) -> Result<Constraint, ApiError> {
        Constraint::build(self.field, self.strict, |detail| {
            let mut lark = Lark::default();
            let answer = self.rule(&mut lark, detail)?;
            Ok(lark.starting_with(&answer))
        })
    }

    fn rule(&self, lark: &mut Lark, detail: Detail) -> Result<String, String> {
        let Some(root) = &self.schema else { return lark.json(json!({"type": "object"}), true) };
        let schema = Schema::new(root);
        if !self.strict && detail == Detail::TypesOnly {
            return lark.json(json!({"type": Vec::from_iter(schema.types(root).names())}), false);
        }
        limits::check(root, self.strict)?;
        let enforced = match self.strict {
            true => root.clone(),
            false => bundle::self_contained(&schema, &[root], false, lark)?,
        };
        lark.json(enforced, self.strict)
    }
}

impl Conversation {
    /// `None` if nothing is to be enforced.
    pub fn constraint(
        &self,
        format: Option<&dyn CallFormat>,
    ) -> Result<Option<Constraint>, ApiError> {
        let answer = self.answer.as_ref();
        let tools =
            Vec::from_iter(self.tools.iter().filter(|tool| self.tool_choice.allows(&tool.name)));
        let must_call = self.tool_choice.requires_call();
        let is_narrowed = tools.len() < self.tools.len();
        if !must_call && !tools.iter().any(|tool| tool.strict || answer.is_some() || is_narrowed) {
            return answer.map(AnswerFormat::constraint).transpose();
        }
        let unknown = "cannot be enforced: Baton does not know this model's calls";
        let format = format.ok_or_else(|| ApiError::field("tools", unknown))?;
        let is_strict =
            tools.iter().all(|tool| tool.strict) && answer.is_none_or(|answer| answer.strict);
        let mut constraint =
            Constraint::build("tools", is_strict, |detail| self.lark(format, &tools, detail))?;
        let spelling = format.spelling();
        constraint.grammar.early_start = Some(format!("{}{}", spelling.gap, spelling.opening));
        Ok(Some(constraint))
    }

    fn lark(
        &self,
        format: &dyn CallFormat,
        tools: &[&Tool],
        detail: Detail,
    ) -> Result<String, String> {
        let mut lark = Lark::default();
        let only_one = self.one_call || matches!(self.tool_choice, ToolChoice::Named(_));
        let calls = CallRules::new(&mut lark, format, detail).calls(tools, only_one)?;
        let spelling = format.spelling();
        let at_once =
            format!("{} {calls}", literal(&format!("{}{}", spelling.gap, spelling.opening)));
        let start = match &self.answer {
            _ if self.tool_choice.requires_call() => at_once,
            Some(answer) => format!("{at_once} | {}", answer.rule(&mut lark, detail)?),
            None => format!("TEXT | {} {calls}", lark.text_until(spelling.opening)?),
        };
        Ok(lark.starting_with(&start))
    }
}
