//! How one comparison between workers went.

use std::path::Path;

use baton_jsonl::{RotatingLog, Rotation};
use serde::{Deserialize, Serialize};

use crate::{ReadError, VERSION, read};

const ROUTER: &str = "router";
const MISMATCHES: &str = "audit";
const OTHERS: &str = "checks";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckRecord {
    pub version: u32,
    pub request_id: String,
    pub time: jiff::Timestamp,
    pub kind: CheckKind,
    pub outcome: CheckOutcome,
    /// Those whose results were compared.
    pub workers: Vec<String>,
    /// What was compared, where it differed, or why it was skipped.
    pub detail: String,
    /// After a mismatch, of each worker that was tested.
    pub verdicts: Vec<Verdict>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckKind {
    Pages,
    SpotCheck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckOutcome {
    Match,
    Mismatch,
    Skipped,
}

/// A worker with neither a fault nor a doubt has passed its tests.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub worker: String,
    pub fault: Option<String>,
    /// Why it could not be tested.
    pub doubt: Option<String>,
}

impl CheckRecord {
    pub fn new(
        request_id: &str,
        kind: CheckKind,
        outcome: CheckOutcome,
        workers: Vec<String>,
        detail: String,
    ) -> Self {
        let request_id = request_id.into();
        let time = jiff::Timestamp::now();
        let verdicts = Vec::new();
        Self { version: VERSION, request_id, time, kind, outcome, workers, detail, verdicts }
    }

    /// Where checks with that outcome go.
    pub fn log(state_dir: &Path, outcome: CheckOutcome, folder_bytes: u64) -> RotatingLog {
        let folder =
            state_dir.join(if outcome == CheckOutcome::Mismatch { MISMATCHES } else { OTHERS });
        let rotation =
            Rotation { folder, prefixes: &[ROUTER], folder_bytes, lifetime: None, mode: 0o750 };
        RotatingLog::new(rotation, ROUTER)
    }

    /// The oldest first.
    pub fn find(state_dir: &Path, id: &str) -> Result<Vec<Self>, ReadError> {
        let mut found: Vec<Self> = read::find(&state_dir.join(MISMATCHES), id)?;
        found.extend(read::find(&state_dir.join(OTHERS), id)?);
        found.sort_by_key(|record| record.time);
        Ok(found)
    }

    /// Who is to blame for a mismatch, in one sentence.
    pub fn conclusion(&self) -> String {
        let said = |of: fn(&Verdict) -> Option<String>| {
            Some(Vec::from_iter(self.verdicts.iter().filter_map(of)).join("; "))
                .filter(|text| !text.is_empty())
        };
        let faults = said(|Verdict { worker, fault, .. }| {
            Some(format!("{worker} is at fault and has left service, as {}", fault.as_ref()?))
        });
        let doubts = said(|Verdict { worker, doubt, .. }| {
            Some(format!("{worker} could not be tested, as {}", doubt.as_ref()?))
        });
        faults.or(doubts).unwrap_or("no worker failed its tests, so all stay in service".into())
    }
}

impl CheckKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pages => "pages",
            Self::SpotCheck => "spot_check",
        }
    }
}

impl CheckOutcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Match => "match",
            Self::Mismatch => "mismatch",
            Self::Skipped => "skipped",
        }
    }
}
