//! `baton status`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use serde_json::Value;

use crate::{
    printable,
    remote::{Error, Remote},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    remote: Remote,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Each column's title, and the JSON pointer to its value in a worker's entry.
const COLUMNS: [(&str, &str); 12] = [
    ("WORKER", "/id"),
    ("ROLE", "/role"),
    ("STATE", "/state"),
    ("DEVICE", "/device"),
    ("TRANSPORT", "/transport"),
    ("JOBS", "/jobs"),
    ("PAGES", "/pages/total"),
    ("IN USE", "/pages/in_use"),
    ("CACHED", "/pages/cached"),
    ("QUARANTINED", "/pages/quarantined"),
    ("REPAIRED", "/rooms/repaired"),
    ("PROBLEM", "/problem"),
];

pub fn run(Arguments { remote, json }: Arguments) -> Result<ExitCode, Error> {
    let status = remote.get("/status")?;
    writeln!(
        io::stdout(),
        "{}",
        if json { status.to_string() } else { printable(&prose(&status)) }
    )?;
    Ok(if reasons(&status).is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A router of the first release has only `trouble`.
fn reasons(status: &Value) -> Vec<&str> {
    let reasons = status["reasons"]
        .as_array()
        .map_or(std::slice::from_ref(&status["trouble"]), Vec::as_slice);
    reasons.iter().filter_map(Value::as_str).collect()
}

fn cell(value: Option<&Value>) -> String {
    match value {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Null) | None => String::new(),
        Some(other) => other.to_string(),
    }
}

fn prose(status: &Value) -> String {
    let workers = status["workers"].as_array().map_or(&[][..], Vec::as_slice);
    let mut rows = vec![COLUMNS.map(|(title, _)| title.to_owned())];
    rows.extend(workers.iter().map(|worker| COLUMNS.map(|(_, place)| cell(worker.pointer(place)))));
    let width = |column: usize| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(200)
    };
    let line = |row: &[String; 12]| {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}  ", width(column)));
        String::from_iter(cells).trim_end().to_owned()
    };
    let health = match reasons(status).join("; ") {
        reasons if reasons.is_empty() => "serving".into(),
        reasons => format!("degraded: {reasons}"),
    };
    let mut lines = vec![format!("{}: {health}\n", cell(status.get("model")))];
    lines.extend(rows.iter().map(line));
    let recent = |name: &str| status["recent"][name].as_f64().unwrap_or(0.0);
    lines.push(format!(
        "\nnow: {} replies under way, {} waiting for a first token; the oldest request is {:.1} s old",
        status["replies"],
        recent("waiting"),
        recent("oldest_request_seconds"),
    ));
    lines.push(format!(
        "last minute: {:.1} tokens/s generated; {:.1} prompt tokens/s, {:.0}% cached",
        recent("generated_tokens_per_second"),
        recent("prompt_tokens_per_second"),
        100.0 * recent("cached_share"),
    ));
    let counts =
        ["answered", "refused", "failed", "limited"].map(|name| format!("{} {name}", recent(name)));
    lines.push(format!("its requests: {}", counts.join(", ")));
    let totals = &status["totals"];
    lines.push(format!(
        "in all: {} of {} prompt tokens cached; {} tokens generated; {} failovers",
        totals["cached_prompt_tokens"],
        totals["prompt_tokens"],
        totals["generated_tokens"],
        totals["failovers"],
    ));
    for (name, latest) in
        [("first token", &status["first_token"][0]), ("token gap", &status["token_gap"][0])]
    {
        if let (Some(median), Some(tail)) = (latest["p50_ms"].as_f64(), latest["p99_ms"].as_f64()) {
            lines.push(format!(
                "{name}: median {median:.1} ms, 99th percentile {tail:.1} ms, {} s ago",
                latest["seconds_ago"]
            ));
        }
    }
    for event in status["events"].as_array().into_iter().flatten() {
        let [ago, times, message] =
            ["seconds_ago", "times", "message"].map(|name| cell(event.get(name)));
        lines.push(format!("{ago} s ago, {times} x: {message}"));
    }
    lines.join("\n")
}
