//! A conversation, and the prompt and the grammar that a model's format makes of it.

mod grammar;
mod jinja;
mod v4;
mod v41;

use std::collections::HashSet;

use baton_parse::{CallFormat, Dsml, SpacedDsml, format_of_template};
use baton_service::{Effort, Revision};
pub use grammar::{Constraint, note_loosened};
use serde_json::{Map, Value};

use crate::{
    deadline::Deadline,
    error::ApiError,
    text::{Template, Vocabulary},
};

pub const GLM_TEMPLATE: &str = include_str!("glm.jinja");
pub const NAMESPACE_END: &str = "::";

pub struct Conversation {
    pub messages: Vec<Message>,
    /// The request's field that the messages came from, for errors to name.
    pub messages_field: &'static str,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub one_call: bool,
    pub answer: Option<AnswerFormat>,
    pub thinking: Thinking,
    pub ending: PromptEnding,
    /// `chat_template_kwargs`: further variables for a Jinja template.
    pub variables: Map<String, Value>,
}

#[derive(Clone, Copy)]
pub struct Thinking {
    /// `None` turns thinking off.
    pub effort: Option<Effort>,
    /// The same from 1 to 100, for a model that takes a number.
    pub numeric_effort: Option<u8>,
    /// Whether the request or the operator chose the effort. Otherwise a template keeps its own.
    pub is_effort_chosen: bool,
    /// Whether the client's own template variable means this effort, and so keeps its spelling.
    pub is_effort_in_variables: bool,
    /// The reasoning is ended after so many tokens.
    pub budget: Option<usize>,
}

pub enum Message {
    System(String),
    User(String),
    Assistant { reasoning: String, content: String, calls: Vec<ToolCall> },
    Tool { call_id: String, content: String },
}

pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub strict: bool,
    /// To its client, the tool takes one free text rather than JSON arguments.
    pub is_custom: bool,
    /// Its client knows it by the two parts of its name.
    pub is_in_namespace: bool,
    /// The `function` object that the model is shown.
    pub function: Value,
}

#[derive(PartialEq)]
pub enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
    /// All the tools are shown, so that the prompt stays the same, and only these may be called.
    Among {
        names: HashSet<String>,
        is_required: bool,
    },
}

/// The JSON that the reply's content must be.
pub struct AnswerFormat {
    /// The request's field that asked for it, for errors to name.
    pub field: &'static str,
    /// Without a schema, any object will do.
    pub schema: Option<Value>,
    /// Whether a keyword that cannot be enforced is an error.
    pub strict: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PromptEnding {
    /// The prompt ends with the opening of the assistant's next turn.
    NewTurn,
    AsItIs,
    /// The prompt ends inside the last message, which is the assistant's.
    InLastMessage,
}

pub enum ChatFormat {
    V4(Revision),
    V41,
    Jinja {
        template: Box<Template>,
        calls: Option<&'static dyn CallFormat>,
        thinks: bool,
        part_separator: String,
    },
    /// A base model, which has no chat format.
    None,
}

impl ChatFormat {
    pub fn of_template(template: Template) -> Self {
        let calls = template.sources().find_map(format_of_template);
        Self::Jinja {
            calls,
            thinks: template.mentions("think>"),
            part_separator: jinja::part_separator(&template),
            template: template.into(),
        }
    }

    /// How the model writes calls, if Baton can read them.
    pub fn calls(&self) -> Option<&'static dyn CallFormat> {
        match self {
            Self::V4(_) => Some(&Dsml),
            Self::V41 => Some(&SpacedDsml),
            Self::Jinja { calls, .. } => *calls,
            Self::None => None,
        }
    }

    pub fn thinks(&self) -> bool {
        matches!(self, Self::V4(_) | Self::V41 | Self::Jinja { thinks: true, .. })
    }

    /// Whether the model has been taught tools that are grouped in namespaces.
    pub fn knows_namespaces(&self) -> bool {
        matches!(self, Self::V41)
    }

    /// The name that the model is given for a tool in a namespace.
    pub fn flat_name(&self, namespace: Option<&str>, name: &str) -> String {
        match namespace {
            None => name.into(),
            Some(own) if !self.knows_namespaces() => {
                format!("{}__{name}", own.trim_end_matches('_'))
            }
            Some(own) => {
                let prefix = format!("{own}{NAMESPACE_END}");
                format!("{prefix}{}", name.strip_prefix(&prefix).unwrap_or(name))
            }
        }
    }

    /// What goes between the text parts of one message.
    pub fn part_separator(&self) -> &str {
        match self {
            Self::Jinja { part_separator, .. } => part_separator,
            Self::V4(_) | Self::V41 | Self::None => "\n\n",
        }
    }

    /// The text for [`Vocabulary::encode_prompt`], in which all of the client's text is escaped.
    pub fn prompt(
        &self,
        chat: &Conversation,
        vocabulary: &Vocabulary,
        deadline: &Deadline,
    ) -> Result<String, ApiError> {
        match self {
            Self::V4(revision) => Ok(v4::prompt(chat, *revision, vocabulary)),
            Self::V41 => v41::prompt(chat, vocabulary),
            Self::Jinja { template, .. } => jinja::prompt(chat, template, vocabulary, deadline),
            Self::None => Err(ApiError::field(
                chat.messages_field,
                "cannot be used: the model has no chat template",
            )),
        }
    }
}

impl Tool {
    pub fn parameters(&self) -> &Value {
        &self.function["parameters"]
    }
}

impl ToolChoice {
    fn allows(&self, tool: &str) -> bool {
        match self {
            Self::Auto | Self::Required => true,
            Self::None => false,
            Self::Named(name) => name == tool,
            Self::Among { names, .. } => names.contains(tool),
        }
    }

    fn requires_call(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_) | Self::Among { is_required: true, .. })
    }
}
