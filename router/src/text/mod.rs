//! Text to tokens, and tokens to text.

mod pieces;
mod python_json;
mod template;
mod token_cache;
mod token_texts;
mod utf8;
mod vocabulary;

pub use pieces::EncodeError;
pub use python_json::Style;
pub use template::Template;
pub use utf8::Utf8Decoder;
pub use vocabulary::Vocabulary;
