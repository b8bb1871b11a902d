//! Splits a reply into reasoning, content and tool calls as it is generated, in linear time. The
//! result depends on the text, and never on where its pieces were cut.
//!
//! ```text
//! text ──> Lexer ──tokens──> Parser ──> CallReader ──> Call ──> Argument
//!            │                  │                        │
//!        CallFormat        ParseEvents               Signature
//! ```

mod argument;
mod call;
mod calls;
mod format;
#[cfg(any(test, fuzzing))]
pub mod invariants;
mod json_call;
mod lexer;
mod quotation;
mod reply;
mod respell;
mod schema;
mod signature;
mod stops;
#[cfg(test)]
mod tests;

pub use format::{CallFormat, Dsml, Glm, SpacedDsml, Spelling, format_of_template, is_tool_name};
pub use reply::{Parser, ParserConfig};
pub use schema::{JsonTypes, Schema, listed_values};
pub use signature::{Signature, Signatures};
pub use stops::Stops;

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";

#[derive(Clone, Debug, PartialEq)]
pub enum ParseEvent {
    Reasoning(String),
    Content(String),
    /// A call to the tool of this name begins.
    Call(String),
    /// More of the current call's arguments, as JSON.
    Arguments(String),
    /// The current call's arguments are complete.
    CallEnd,
    /// The model broke its format in this way, and was understood all the same.
    Recovery(&'static str),
    /// Tool call markup is going into the content, for the first time in this reply.
    Leak,
}
