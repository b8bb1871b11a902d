//! A reply that is still running whenever a test disturbs it, however fast the model is.

use serde_json::Value;

use crate::{Client, Output, eventually};

const TOKENS_PER_READ: usize = 50;

/// A stream of some 60 MB, far more than the buffers on its way hold. Its worker therefore cannot
/// finish it, and waits for the test to read. Dropping it hangs up.
pub struct EndlessReply {
    request: Value,
    events: Box<dyn Iterator<Item = Value> + Send>,
    output: Output,
}

impl EndlessReply {
    pub fn request(prompt: &[u32]) -> Value {
        let mut request = Output::request(prompt, 60_000, Some(1));
        request["logprobs"] = 20.into();
        request
    }

    /// Returns once the first token has come.
    pub fn start(client: &Client, prompt: &[u32]) -> Self {
        let request = Self::request(prompt);
        let events = Box::new(client.stream("/v1/completions", &request));
        let mut reply = Self { request, events, output: Output::default() };
        reply.read(1);
        reply
    }

    pub fn read(&mut self, tokens: usize) {
        for _ in 0..tokens {
            self.output = std::mem::take(&mut self.output).with(&self.events.next().unwrap());
        }
    }

    /// The router notices what has become of a worker only while the client reads.
    #[track_caller]
    pub fn read_until(&mut self, what: &str, mut holds: impl FnMut() -> bool) {
        eventually(what, || {
            self.read(TOKENS_PER_READ);
            holds()
        });
    }

    /// Hangs up, and requires that `reference` gives the same bits as far as they were read.
    #[track_caller]
    pub fn check_against(self, reference: &Client) {
        let Self { mut request, events, output } = self;
        drop(events);
        request["max_tokens"] = output.tokens.len().into();
        assert!(reference.complete(&request) == output, "the disturbed reply differs");
    }
}
