//! Text to tokens, and tokens to text.

mod python_json;
mod stops;
mod template;
mod token_cache;
mod utf8;
mod vocabulary;

pub use python_json::Style;
pub use stops::Stops;
pub use template::Template;
pub use utf8::Utf8Decoder;
pub use vocabulary::Vocabulary;
