//! `baton request`.

use std::process::ExitCode;

use baton_proto::Reuse;
use baton_records::{
    CheckOutcome, CheckRecord, ChoiceRecord, Leg, RequestRecord, SamplingRecord, id::leads_to,
};
use clap::Subcommand;
use serde_json::json;

use crate::{Failure, audit, logs::Logs};

#[derive(Subcommand)]
pub enum Arguments {
    /// Tell one request's story, with its rooms and its checks. Exits 1 if the id is unknown
    Show {
        /// Any id that its client saw: of the request, of the reply or of a tool call
        id: String,
        #[command(flatten)]
        logs: Logs,
    },
}

pub fn run(Arguments::Show { id, logs }: Arguments) -> Result<ExitCode, Failure> {
    let requests = logs.find(&id, RequestRecord::find)?;
    let checks = logs.find(&id, CheckRecord::find)?;
    let all_rooms = logs.rooms()?;
    let rooms = all_rooms.story(|record| leads_to(&id, &record.request_id));

    let mut told = Vec::from_iter(requests.iter().map(story));
    if requests.is_empty() {
        told.push(format!("no request that has ended has the id {id:?}"));
    }
    told.extend(rooms.iter().map(|record| audit::describe(record)));
    told.extend(checks.iter().map(check));
    let data = json!({"requests": requests, "rooms": rooms, "checks": checks});
    logs.print(&data, told.join("\n"), !requests.is_empty())
}

fn story(record: &RequestRecord) -> String {
    let RequestRecord { time, request_id, route, status, finish_reason, .. } = record;
    let RequestRecord { prompt_tokens, cached_tokens, completion_tokens, .. } = record;
    let key = record.key.as_ref().map(|key| format!(" with key {key}")).unwrap_or_default();
    let mut lines =
        vec![format!("{time} request {request_id} to {route}{key}: {status}, {finish_reason}")];
    lines.extend(record.error.iter().map(|error| {
        let detail = error.reason.clone().or(error.field.as_ref().map(|own| format!("in `{own}`")));
        format!("failed with {} {}", error.code, detail.unwrap_or_default())
    }));
    if !record.looks_wrong.is_empty() {
        lines.push(format!("LOOKS WRONG: {}", record.looks_wrong.join(", ").replace('_', " ")));
    }
    let times = [
        ("prepared", record.prepared_ms),
        ("first token", record.first_token_ms),
        ("ended", Some(record.total_ms)),
    ];
    let times =
        times.iter().filter_map(|(what, ms)| Some(format!("{what} after {:.1} ms", (*ms)?)));
    lines.push(Vec::from_iter(times).join(", "));
    if let Some((sampling, seed)) = record.sampling.as_ref().zip(record.seed) {
        lines.push(format!(
            "{prompt_tokens} prompt tokens, of which {cached_tokens} were cached; \
             {completion_tokens} generated; {} failovers",
            record.failovers
        ));
        lines.push(format!("seed {seed}, {}", settings(sampling)));
    }
    lines.extend(record.reasoning_effort.iter().map(|own| format!("reasoning effort {own}")));
    lines.extend(record.system_fingerprint.iter().map(|own| format!("fingerprint {own}")));
    lines.extend(record.choices.iter().map(choice));
    lines.join("\n  ")
}

fn settings(sampling: &SamplingRecord) -> String {
    let SamplingRecord { max_tokens, temperature, top_k, top_p, min_p, biased_tokens, .. } =
        sampling;
    let SamplingRecord { presence_penalty, frequency_penalty, repetition_penalty, .. } = sampling;
    let grammar = if sampling.has_grammar { ", under a grammar" } else { "" };
    format!(
        "at most {max_tokens} tokens, temperature {temperature}, top_k {top_k}, top_p {top_p}, \
         min_p {min_p}\n  penalties: presence {presence_penalty}, frequency {frequency_penalty}, \
         repetition {repetition_penalty}; {biased_tokens} biased tokens{grammar}"
    )
}

fn choice(choice: &ChoiceRecord) -> String {
    let ChoiceRecord { index, finish_reason, completion_tokens, prompt_hash, reply_hash, .. } =
        choice;
    let capture =
        choice.capture.as_ref().map_or("not captured".into(), |own| format!("captured in {own}"));
    let mut lines = vec![
        format!("choice {index}: {finish_reason} after {completion_tokens} tokens, {capture}"),
        format!("prompt hash {prompt_hash}, reply hash {reply_hash}"),
    ];
    lines.extend(choice.workers.iter().flat_map(leg));
    lines.extend(choice.repairs.iter().map(|(kind, count)| format!("{count} repaired: {kind}")));
    if choice.is_grammar_loosened {
        lines.push("its schemas were held only to their types".into());
    }
    lines.extend(choice.interjection.iter().map(|own| {
        format!("its thinking budget ended the reasoning after {} tokens", own.after_tokens)
    }));
    lines.join("\n    ")
}

fn leg(leg: &Leg) -> Vec<String> {
    let Leg { decode, incarnation, after_tokens, skipped_tokens, .. } = leg;
    let wait =
        leg.queued_ms.map(|ms| format!(", after {ms:.1} ms in its queue")).unwrap_or_default();
    let mut lines =
        vec![format!("{decode} ({incarnation}) had it from token {after_tokens}{wait}")];
    lines.extend(leg.prefill.iter().map(|prefill| {
        format!("  {prefill} computed the prompt, and did not send {skipped_tokens} tokens that decode had")
    }));
    lines.extend(
        leg.local_reason.iter().map(|why| format!("  it computed the prompt itself ({why})")),
    );
    lines.extend(leg.cache.iter().map(|reuse| format!("  {}", cache(reuse))));
    lines.extend(leg.left_because.iter().map(|why| format!("  it was left because {why}")));
    lines
}

fn cache(reuse: &Reuse) -> String {
    let Reuse { device_tokens, host_tokens, disk_tokens, matched_tokens, .. } = reuse;
    let limit = match reuse.miss.as_deref() {
        None => "there was no further whole page".into(),
        Some("unseen") => "the next page was new to that worker".into(),
        Some("no_snapshot") => {
            format!("pages matched up to token {matched_tokens}, but no snapshot of the state did")
        }
        Some("unloaded") => "the next page could not be loaded".into(),
        Some(fate) => format!("the next page had been {fate}"),
    };
    format!(
        "cached tokens: {device_tokens} on the device, {host_tokens} in host memory, \
         {disk_tokens} on disk; {limit}"
    )
}

pub fn check(record: &CheckRecord) -> String {
    let CheckRecord { time, request_id, detail, .. } = record;
    let kind = record.kind.name().replace('_', " ");
    let workers = record.workers.join(" and ");
    let heading = format!("{time} {kind} of request {request_id}");
    match record.outcome {
        CheckOutcome::Match => format!("{heading} matched: {detail}"),
        CheckOutcome::Skipped => format!("{heading} was skipped: {detail}"),
        CheckOutcome::Mismatch => {
            format!("{heading} MISMATCHED between {workers}: {detail}\n  {}", record.conclusion())
        }
    }
}
