//! Between the gRPC messages and the engine's types.

use baton_engine::{
    Claim, Filter, Finish, Generation, Miss, Origin, Reuse, Sampled, Sampling, ScoreKind, Scoring,
    Token,
};
use baton_proto::{Alternative, GenerateReply, GenerateRequest, ScoreRequest, score_request::Kind};
use baton_service::Span;
use tonic::{Result, Status};

pub fn generation(request: &GenerateRequest) -> Result<Generation> {
    let given = request.sampling.as_ref();
    let given = given.ok_or_else(|| Status::invalid_argument("`sampling` is missing"))?;
    Ok(Generation {
        claim: claim(request.claim.clone()),
        prompt: request.prompt.clone(),
        generated: request.generated.clone(),
        cache_salt: request.cache_salt.clone(),
        max_tokens: request.max_tokens.try_into().unwrap_or(usize::MAX),
        stop_tokens: request.stop_tokens.clone(),
        sampling: sampling(given),
    })
}

pub(crate) fn scoring(request: ScoreRequest) -> Result<Scoring> {
    let ScoreRequest { tokens, first, cache_salt, kind, background, claim: given, .. } = request;
    let kind = match kind.ok_or_else(|| Status::invalid_argument("`kind` is missing"))? {
        Kind::TopLogprobs(top) => ScoreKind::Prompt { top: top as usize },
        Kind::Sampling(given) => ScoreKind::Reply(sampling(&given)),
    };
    Ok(Scoring {
        claim: claim(given),
        tokens,
        first: first as usize,
        cache_salt,
        kind,
        is_background: background,
    })
}

/// Begins a worker's span for a call, and makes it the parent of what the call leads to.
pub fn span(name: &str, claim: &mut Option<baton_proto::Claim>, request_id: &str) -> Span {
    claim
        .as_mut()
        .map(|own| Span::within(name, &mut own.traceparent, request_id))
        .unwrap_or_default()
}

pub fn claim(given: Option<baton_proto::Claim>) -> Claim {
    let given = given.unwrap_or_default();
    Claim {
        key: given.key.into(),
        weight: if baton_service::KEY_WEIGHTS.contains(&given.weight) { given.weight } else { 1.0 },
        class: given.priority_class,
        priority: given.priority,
        traceparent: given.traceparent.into(),
    }
}

pub(crate) fn claim_to_send(own: &Claim) -> baton_proto::Claim {
    baton_proto::Claim {
        key: own.key.to_string(),
        weight: own.weight,
        priority_class: own.class,
        priority: own.priority,
        traceparent: own.traceparent.to_string(),
    }
}

fn sampling(given: &baton_proto::Sampling) -> Sampling {
    Sampling {
        seed: given.seed,
        filter: Filter {
            temperature: given.temperature,
            min_p: given.min_p,
            top_k: given.top_k as usize,
            top_p: given.top_p,
        },
        presence_penalty: given.presence_penalty,
        frequency_penalty: given.frequency_penalty,
        repetition_penalty: given.repetition_penalty,
        logit_bias: given.logit_bias.clone(),
        logprobs: given.logprobs.map(|count| count as usize),
    }
}

pub fn reply(Token { sampled, finish, origin: own_origin }: Token) -> GenerateReply {
    let finish = match finish {
        None => baton_proto::Finish::Unspecified,
        Some(Finish::Stop) => baton_proto::Finish::Stop,
        Some(Finish::Length) => baton_proto::Finish::Length,
    };
    GenerateReply {
        finish: finish.into(),
        cached_tokens: own_origin.as_ref().map_or(0, |origin| origin.reuse.tokens() as u64),
        origin: own_origin.map(|own| origin(*own).into()),
        ..token(sampled)
    }
}

pub(crate) fn token(
    Sampled { token, logits_checksum, logprob, rank, top }: Sampled,
) -> GenerateReply {
    let top = top.into_iter().map(|(token, logprob)| Alternative { token, logprob }).collect();
    let logits_checksum = Some(logits_checksum);
    GenerateReply { token, logprob, top, logits_checksum, rank, ..GenerateReply::default() }
}

fn origin(own: Origin) -> baton_proto::Origin {
    baton_proto::Origin {
        reuse: Some(reuse(own.reuse)),
        prefill: own.peer.as_deref().map(String::from),
        skipped_tokens: own.skipped_tokens as u64,
        local_reason: own.local_reason.map(String::from),
        queued_us: own.queued.as_micros() as u64,
    }
}

pub(crate) fn reuse(own: Reuse) -> baton_proto::Reuse {
    baton_proto::Reuse {
        device_tokens: own.device_tokens as u64,
        host_tokens: own.host_tokens as u64,
        disk_tokens: own.disk_tokens as u64,
        matched_tokens: own.matched_tokens as u64,
        miss: own.miss.map(|miss| miss.name().into()),
    }
}

/// The counts are a peer's, so they are cut down to where their sum cannot overflow.
pub(crate) fn reuse_of(told: baton_proto::Reuse) -> Reuse {
    let tokens = |count: u64| count.min(u32::MAX.into()) as usize;
    Reuse {
        device_tokens: tokens(told.device_tokens),
        host_tokens: tokens(told.host_tokens),
        disk_tokens: tokens(told.disk_tokens),
        matched_tokens: tokens(told.matched_tokens),
        miss: Miss::ALL.into_iter().find(|miss| Some(miss.name()) == told.miss.as_deref()),
    }
}
