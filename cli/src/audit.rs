//! `baton audit`.

use std::process::ExitCode;

use baton_records::{CheckRecord, RequestRecord, id::leads_to};
use baton_transfer::audit::{CacheDamage, DamageRecord, Peer, Record, Summary};
use clap::Subcommand;
use serde::Deserialize;

use crate::{Failure, logs::Logs, request};

#[derive(Subcommand)]
pub enum Arguments {
    /// Compare what both sides recorded of each room. Exits 1 if a used room's sides disagree
    Verify(Logs),
    /// Tell the story of a room, or of all the rooms of a request. Exits 1 if the id is unknown
    Show {
        /// A room's id, or any id of a request that its client saw
        id: String,
        #[command(flatten)]
        logs: Logs,
    },
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    match arguments {
        Arguments::Verify(logs) => {
            let summary = logs.rooms()?.summary();
            logs.print(&summary, verdict(&summary), summary.mismatched == 0)
        }
        Arguments::Show { id, logs } => show(&id, &logs),
    }
}

fn show(id: &str, logs: &Logs) -> Result<ExitCode, Failure> {
    let rooms = logs.rooms()?;
    let story = rooms.story(|record| record.room == id.trim() || leads_to(id, &record.request_id));
    let mut told = Vec::from_iter(story.iter().map(|record| describe(record)));
    if told.is_empty() {
        told.extend(logs.find(id, RequestRecord::find)?.iter().map(without_room));
    }
    match told.is_empty() {
        true => logs.print(&story, format!("no room or request has the id {id:?}"), false),
        false => logs.print(&story, told.join("\n"), true),
    }
}

fn without_room(record: &RequestRecord) -> String {
    let RequestRecord { time, request_id, cached_tokens, prompt_tokens, status, .. } = record;
    let mut legs = record.choices.iter().flat_map(|choice| &choice.workers);
    let what = match legs.clone().find_map(|leg| leg.prefill.as_ref()) {
        Some(prefill) => format!("had a room from {prefill}, which these logs lack"),
        None if legs.any(|leg| leg.cache.is_some()) => format!(
            "needed no room: decode had {cached_tokens} of its {prompt_tokens} tokens cached, and \
             computed the rest itself"
        ),
        None => format!("had no room: it ended with status {status} before its first token"),
    };
    format!("{time} request {request_id} {what}")
}

fn verdict(summary: &Summary) -> String {
    let Summary { rooms, matched, repaired, aborted, mismatched, unpaired, .. } = summary;
    let mut lines = Vec::new();
    for (kind, findings) in
        [("MISMATCHED", &summary.mismatched_rooms), ("unpaired", &summary.unpaired_rooms)]
    {
        lines.extend(
            findings.iter().map(|found| format!("{kind} {}: {}", found.room, found.problem)),
        );
    }
    lines.extend(summary.cache_damage.iter().map(
        |DamageRecord { time, worker, cache_damage, .. }| {
            let CacheDamage { tier, pool, page, reason } = cache_damage;
            let worker = &worker.id;
            let pool = pool.as_deref().unwrap_or("a prefix");
            format!("{time} {worker} threw page {page} of {pool} out of its {tier} cache: {reason}")
        },
    ));
    lines.extend(summary.mismatched_checks.iter().map(|line| {
        CheckRecord::deserialize(line).map_or_else(|_| line.to_string(), |own| request::check(&own))
    }));
    if summary.damaged_lines > 0 {
        lines.push(format!("{} damaged lines were left out", summary.damaged_lines));
    }
    lines.push(format!(
        "{rooms} rooms: {matched} matched, {repaired} repaired, {aborted} aborted, \
         {mismatched} mismatched, {unpaired} unpaired"
    ));
    lines.join("\n")
}

pub fn describe(record: &Record) -> String {
    let Record { time, room, request_id, .. } = record;
    let side = record.side.name();
    let outcome = record.outcome.name();
    let ms = record.elapsed_us as f64 / 1e3;
    let name = |peer: &Option<Peer>| {
        peer.as_ref()
            .map_or("(no answer)".into(), |peer| format!("{} ({})", peer.id, peer.incarnation))
    };
    let over = record.transport.as_ref().map(|name| format!(" over {name}")).unwrap_or_default();
    let mut lines = vec![
        format!("{time} {side}: room {room} of request {request_id} {outcome} after {ms:.1} ms"),
        format!("from {} to {}{over}", name(&record.sender), name(&record.receiver)),
    ];
    lines.extend(record.reason.iter().map(|reason| format!("because {reason}")));
    if let Some(contents) = &record.contents {
        lines.push(format!("{} bytes, checksum {}", contents.bytes(), contents.checksum));
        lines.push(format!("prefill had {} tokens cached", record.reused_tokens));
        lines.extend(contents.pools.iter().map(|pool| {
            format!(
                "{}: {} pages, {} bytes, checksum {}",
                pool.name, pool.pages, pool.bytes, pool.checksum
            )
        }));
    }
    lines.extend(record.repairs.iter().map(|repair| {
        format!("page {} of {} was sent again in round {}", repair.page, repair.pool, repair.round)
    }));
    lines.join("\n  ")
}
