//! A conversation, and the prompt and the grammar that a model's format makes of it.

mod grammar;
mod jinja;
mod schema;
mod v4;

use baton_service::{Effort, Revision};
pub use schema::JsonTypes;
use serde_json::{Map, Value};

use crate::{
    error::ApiError,
    parse::{DSML, GLM, Syntax},
    text::{Template, Vocabulary},
};

pub const GLM_TEMPLATE: &str = include_str!("glm.jinja");

pub struct Conversation {
    pub messages: Vec<Message>,
    /// The request's field that the messages came from, for errors to name.
    pub messages_field: &'static str,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub one_call: bool,
    pub answer: Option<AnswerFormat>,
    /// `None` turns thinking off.
    pub effort: Option<Effort>,
    pub ending: PromptEnding,
    /// `chat_template_kwargs`: further variables for a Jinja template.
    pub variables: Map<String, Value>,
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
    /// The `function` object as the client sent it.
    pub function: Value,
}

#[derive(PartialEq)]
pub enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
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
    Jinja {
        template: Box<Template>,
        syntax: Option<&'static Syntax>,
        thinks: bool,
    },
    /// A base model, which has no chat format.
    None,
}

impl ChatFormat {
    pub fn of_template(template: Template) -> Self {
        let syntax = template.mentions(GLM.key_open).then_some(&GLM);
        let thinks = template.mentions("think>");
        Self::Jinja { template: template.into(), syntax, thinks }
    }

    /// How the model writes calls, if Baton can read them.
    pub fn syntax(&self) -> Option<&'static Syntax> {
        match self {
            Self::V4(_) => Some(&DSML),
            Self::Jinja { syntax, .. } => *syntax,
            Self::None => None,
        }
    }

    pub fn thinks(&self) -> bool {
        matches!(self, Self::V4(_) | Self::Jinja { thinks: true, .. })
    }

    /// What goes between the text parts of one message.
    pub fn part_separator(&self) -> &'static str {
        if matches!(self, Self::V4(_)) { "\n\n" } else { "\n" }
    }

    /// The text for [`Vocabulary::encode_prompt`], in which all of the client's text is escaped.
    pub fn prompt(&self, chat: &Conversation, vocabulary: &Vocabulary) -> Result<String, ApiError> {
        match self {
            Self::V4(revision) => Ok(v4::prompt(chat, *revision, vocabulary)),
            Self::Jinja { template, .. } => jinja::prompt(chat, template, vocabulary),
            Self::None => Err(ApiError::field(
                chat.messages_field,
                "cannot be used: the model has no chat template",
            )),
        }
    }
}

impl Conversation {
    /// The tools that the model is told of.
    pub fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }
}
