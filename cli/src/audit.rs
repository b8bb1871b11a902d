//! `baton audit`.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use baton_transfer::audit::{AuditError, CacheDamage, DamageRecord, Peer, Record, Rooms, Summary};
use clap::Subcommand;

use crate::printable;

#[derive(Subcommand)]
pub enum Arguments {
    /// Compare what both sides recorded of each room. Exits 1 if a used room's sides disagree
    Verify(Logs),
    /// Tell the story of a room, or of all the rooms of a request. Exits 1 if there is none
    Show {
        /// A room's id, or a request's `x-request-id`
        id: String,
        #[command(flatten)]
        logs: Logs,
    },
}

#[derive(clap::Args)]
pub struct Logs {
    /// State folders, audit folders or log files, from any number of hosts [default: the state
    /// folder]
    paths: Vec<PathBuf>,
    /// The state folder to read when no path is given
    #[arg(long, env = "BATON_STATE_DIR", value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Audit(#[from] AuditError),
    #[error("cannot print: {0}")]
    Output(#[from] io::Error),
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let (text, good) = match arguments {
        Arguments::Verify(logs) => {
            let summary = logs.read()?.summary();
            (logs.either(&summary, || verdict(&summary))?, summary.mismatched == 0)
        }
        Arguments::Show { id, logs } => {
            let rooms = logs.read()?;
            let story = rooms.story(&id);
            let told = || match story.is_empty() {
                true => format!("no room or request has the id {id:?}"),
                false => story.iter().map(|record| describe(record)).collect::<Vec<_>>().join("\n"),
            };
            (logs.either(&story, told)?, !story.is_empty())
        }
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(if good { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Logs {
    fn read(&self) -> Result<Rooms, AuditError> {
        let usual = [self.state_dir.clone().unwrap_or_else(baton_service::default_state_dir)];
        Rooms::read(if self.paths.is_empty() { &usual } else { &self.paths })
    }

    fn either(
        &self,
        data: &impl serde::Serialize,
        prose: impl FnOnce() -> String,
    ) -> io::Result<String> {
        Ok(if self.json { serde_json::to_string(data)? } else { printable(&prose()) })
    }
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
    if summary.damaged_lines > 0 {
        lines.push(format!("{} damaged lines were left out", summary.damaged_lines));
    }
    lines.push(format!(
        "{rooms} rooms: {matched} matched, {repaired} repaired, {aborted} aborted, \
         {mismatched} mismatched, {unpaired} unpaired"
    ));
    lines.join("\n")
}

fn describe(record: &Record) -> String {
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
