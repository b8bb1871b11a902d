//! What a request that has ended adds to the metrics and to its span.

use baton_service::Span;
use metrics::{counter, histogram};

use super::summary::Ended;

impl Ended {
    pub fn measure(&self, span: &Span) {
        let Self { record, choices } = self;
        let mut generated_tokens = 0;
        for choice in choices {
            let capture = &choice.course.capture;
            generated_tokens += capture.reply.len();
            histogram!("baton_prompt_length_tokens").record(capture.order.prompt.len() as f64);
            histogram!("baton_reply_length_tokens").record(capture.reply.len() as f64);
            let reason = choice.finish_reason.as_ref().map_or(self.unfinished(), |own| own.name());
            counter!("baton_replies_total", "finish_reason" => reason).increment(1);
        }
        let prompt_tokens = if choices.is_empty() { 0 } else { record.prompt_tokens };
        if !choices.is_empty() {
            histogram!("baton_request_seconds").record(record.total_ms / 1e3);
        }
        if let Some(key) = &record.key {
            let labels = [("key", key.clone()), ("status", record.status.to_string())];
            counter!("baton_key_requests_total", &labels).increment(1);
            for (kind, tokens) in [
                ("prompt", prompt_tokens),
                ("cached", record.cached_tokens),
                ("generated", generated_tokens),
            ] {
                counter!("baton_key_tokens_total", "key" => key.clone(), "kind" => kind)
                    .increment(tokens as u64);
            }
            span.set("baton.key", key.clone());
        }
        span.set("http.response.status_code", i64::from(record.status));
        span.set("gen_ai.usage.input_tokens", prompt_tokens as i64);
        span.set("gen_ai.usage.cache_read.input_tokens", record.cached_tokens as i64);
        span.set("gen_ai.usage.output_tokens", generated_tokens as i64);
    }
}
