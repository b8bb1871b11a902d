//! Between the gRPC messages and the engine's types.

use baton_engine::{Filter, Finish, Generation, Sampling, Token};
use baton_proto::{Alternative, GenerateReply, GenerateRequest};
use tonic::{Result, Status};

pub fn generation(request: &GenerateRequest) -> Result<Generation> {
    let sampling = request.sampling.as_ref();
    let sampling = sampling.ok_or_else(|| Status::invalid_argument("`sampling` is missing"))?;
    Ok(Generation {
        prompt: request.prompt.clone(),
        generated: request.generated.clone(),
        cache_salt: request.cache_salt.clone(),
        max_tokens: request.max_tokens.try_into().unwrap_or(usize::MAX),
        stop_tokens: request.stop_tokens.clone(),
        sampling: Sampling {
            seed: sampling.seed,
            filter: Filter {
                temperature: sampling.temperature,
                min_p: sampling.min_p,
                top_k: sampling.top_k as usize,
                top_p: sampling.top_p,
            },
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            repetition_penalty: sampling.repetition_penalty,
            logit_bias: sampling.logit_bias.clone(),
            logprobs: sampling.logprobs.map(|count| count as usize),
        },
    })
}

pub fn reply(Token { sampled, finish, reused_tokens }: Token) -> GenerateReply {
    let finish = match finish {
        None => baton_proto::Finish::Unspecified,
        Some(Finish::Stop) => baton_proto::Finish::Stop,
        Some(Finish::Length) => baton_proto::Finish::Length,
    };
    let top = sampled.top.into_iter().map(|(token, logprob)| Alternative { token, logprob });
    GenerateReply {
        token: sampled.token,
        logprob: sampled.logprob,
        top: top.collect(),
        finish: finish.into(),
        cached_tokens: reused_tokens as u64,
    }
}
