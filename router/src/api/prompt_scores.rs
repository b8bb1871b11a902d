//! What a reply shows of its prompts: `echo`, and the logprobs of their own tokens.

use baton_proto::{GenerateReply, ScoreRequest, score_request::Kind};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Map, Value, json, value::RawValue};

use super::{
    body::Admitted,
    checks::{is_set, within},
    choices::{LOGPROB_BYTES, TOKEN_BYTES},
    json::raw_list,
    options::MOST_LOGPROBS,
};
use crate::{error::ApiError, reply::ValidRequest};

/// How many of one request's prompts are scored at a time.
const SCORED_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct PromptReport {
    /// Each prompt's text, if the choices are to begin with it.
    pub echo: Option<Vec<String>>,
    /// The number of alternatives in vLLM's `prompt_logprobs`, if that is wanted.
    pub prompt_logprobs: Option<u32>,
    /// For each prompt, all its tokens. The first has no logprob, since nothing precedes it.
    scores: Vec<Vec<GenerateReply>>,
}

impl PromptReport {
    pub fn read(body: &Value) -> Result<Self, ApiError> {
        const FIELD: &str = "prompt_logprobs";
        let prompt_logprobs = match body[FIELD].as_i64() {
            Some(count) => Some(within(FIELD, count, 0..=MOST_LOGPROBS)? as u32),
            None if is_set(&body[FIELD]) => {
                return Err(ApiError::field(FIELD, "must be a whole number"));
            }
            None => None,
        };
        Ok(Self { prompt_logprobs, ..Self::default() })
    }

    /// About the memory that it needs, with the JSON that is made of it.
    pub fn held_bytes(&self, valid: &ValidRequest) -> usize {
        let lists = [self.prompt_logprobs, self.echoed_logprobs(valid)].into_iter().flatten();
        let each: usize = lists.map(|top| TOKEN_BYTES + (top as usize + 1) * LOGPROB_BYTES).sum();
        let text: usize = self.echo.iter().flatten().map(|text| 3 * text.len()).sum();
        (valid.prompt_tokens() * each + text) * valid.choices_per_prompt
    }

    /// Has the prompts scored, if their logprobs are wanted. A cache holds no logits, so they are
    /// always computed.
    pub async fn score(
        &mut self,
        request: &Admitted,
        valid: &ValidRequest,
    ) -> Result<(), ApiError> {
        let Some(top) = self.prompt_logprobs.max(self.echoed_logprobs(valid)) else {
            return Ok(());
        };
        let score = async |at: usize| {
            let tokens = valid.prompts[at].clone();
            let first = GenerateReply { token: tokens[0], ..GenerateReply::default() };
            if tokens.len() == 1 {
                return Ok(vec![first]);
            }
            let pass = ScoreRequest {
                request_id: request.trail.request_id(),
                tokens,
                first: 1,
                cache_salt: request.affinity.cache_salt.clone(),
                kind: Some(Kind::TopLogprobs(top)),
                background: false,
                claim: Some(
                    request.key.claim(request.affinity.priority, request.trail.traceparent()),
                ),
            };
            let (scores, _) = request.router.cluster.score(&pass, |_| true).await?;
            Ok::<_, ApiError>([first].into_iter().chain(scores).collect())
        };
        let passes = Vec::from_iter((0..valid.prompts.len()).map(&score));
        self.scores = stream::iter(passes).buffered(SCORED_AT_ONCE).try_collect().await?;
        Ok(())
    }

    pub fn has_scores(&self) -> bool {
        !self.scores.is_empty()
    }

    /// The tokens that come before a choice's own in its `logprobs`.
    pub fn echoed(&self, prompt: usize) -> &[GenerateReply] {
        self.scores.get(prompt).filter(|_| self.echo.is_some()).map_or(&[], Vec::as_slice)
    }

    /// vLLM's list: for each token, an object from ids to logprobs, ranks and names.
    pub fn list(&self, prompt: usize, name: impl Fn(u32) -> String) -> Option<Box<RawValue>> {
        let top = self.prompt_logprobs? as usize;
        let position = |token: &GenerateReply| {
            let own = (token.token, token.logprob?, token.rank);
            let others = token.top.iter().take(top).zip(1..);
            let others = others.map(|(other, rank)| (other.token, other.logprob, rank));
            let entries = [own].into_iter().chain(others).map(|(id, logprob, rank)| {
                (
                    id.to_string(),
                    json!({"logprob": logprob, "rank": rank, "decoded_token": name(id)}),
                )
            });
            Some(Map::from_iter(entries))
        };
        Some(raw_list(self.scores.get(prompt)?.iter().map(|token| position(token).into())))
    }

    fn echoed_logprobs(&self, valid: &ValidRequest) -> Option<u32> {
        valid.sampling.logprobs.filter(|_| self.echo.is_some())
    }
}
