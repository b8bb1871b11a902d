//! Reads logs and compares what the two sides of each room wrote.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
};

use baton_jsonl::{files_in, lines, version_of};
use serde::Serialize;
use serde_json::Value;

use super::{DamageRecord, Outcome, Record, Side, record::VERSION};

/// Far longer than any record.
const LONGEST_LINE_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum AuditError {
    #[error("cannot read {path}: {source}")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{path} has records of version {version}, and this program reads version {VERSION}")]
    Newer { path: PathBuf, version: u64 },
}

/// Every record of some logs, by room.
#[derive(Default)]
pub struct Rooms {
    records: BTreeMap<String, Vec<Record>>,
    damaged_lines: usize,
    cache_damage: Vec<DamageRecord>,
    mismatched_checks: Vec<Value>,
}

/// Each room is counted under one of the five results.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    pub rooms: usize,
    pub matched: usize,
    pub repaired: usize,
    pub aborted: usize,
    pub mismatched: usize,
    pub unpaired: usize,
    pub damaged_lines: usize,
    pub mismatched_rooms: Vec<Finding>,
    pub unpaired_rooms: Vec<Finding>,
    /// What the caches found damaged, and did not use.
    pub cache_damage: Vec<DamageRecord>,
    /// The routers' records of pages and replies that two workers computed differently.
    pub mismatched_checks: Vec<Value>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Finding {
    pub room: String,
    pub problem: String,
}

enum Judgement {
    Matched,
    Repaired,
    Aborted,
    Mismatched(String),
    Unpaired(&'static str),
}

impl Rooms {
    /// Each path is a log, a folder of logs, or a state folder with `audit` in it.
    pub fn read(paths: &[PathBuf]) -> Result<Self, AuditError> {
        let mut rooms = Self::default();
        for path in paths {
            let nested = path.join("audit");
            let path = if nested.is_dir() { &nested } else { path };
            let logs = if path.is_file() { Ok(vec![path.clone()]) } else { files_in(path) };
            for log in logs.map_err(unreadable(path))? {
                match File::open(&log) {
                    // A running worker may remove its oldest log at any time.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    file => {
                        rooms.read_log(&log, BufReader::new(file.map_err(unreadable(&log))?))?
                    }
                }
            }
        }
        Ok(rooms)
    }

    pub(super) fn read_log(&mut self, path: &Path, log: impl BufRead) -> Result<(), AuditError> {
        for line in lines(log, LONGEST_LINE_BYTES) {
            let line = line.map_err(unreadable(path))?;
            match serde_json::from_slice::<Record>(&line) {
                Ok(record) if record.version == VERSION => self.add(record),
                _ => match version_of(&line).filter(|&version| version > VERSION.into()) {
                    Some(version) => return Err(AuditError::Newer { path: path.into(), version }),
                    None => self.add_other(serde_json::from_slice(&line).unwrap_or_default()),
                },
            }
        }
        Ok(())
    }

    fn add_other(&mut self, line: Value) {
        if line["outcome"] == "mismatch" {
            return self.mismatched_checks.push(line);
        }
        match serde_json::from_value(line) {
            Ok(damage) => self.cache_damage.push(damage),
            Err(_) => self.damaged_lines += 1,
        }
    }

    pub fn add(&mut self, record: Record) {
        self.records.entry(record.room.clone()).or_default().push(record);
    }

    /// The records that are `wanted`, oldest first.
    pub fn story(&self, wanted: impl Fn(&Record) -> bool) -> Vec<&Record> {
        let records = self.records.values().flatten();
        let mut story: Vec<_> = records.filter(|r| wanted(r)).collect();
        story.sort_by_key(|record| record.time);
        story
    }

    pub fn summary(&self) -> Summary {
        let rooms = self.records.len();
        let damaged_lines = self.damaged_lines;
        let mut summary = Summary {
            rooms,
            damaged_lines,
            cache_damage: self.cache_damage.clone(),
            mismatched_checks: self.mismatched_checks.clone(),
            ..Summary::default()
        };
        for (room, records) in &self.records {
            let finding = |problem| Finding { room: room.clone(), problem };
            match judge(records) {
                Judgement::Matched => summary.matched += 1,
                Judgement::Repaired => summary.repaired += 1,
                Judgement::Aborted => summary.aborted += 1,
                Judgement::Mismatched(problem) => summary.mismatched_rooms.push(finding(problem)),
                Judgement::Unpaired(why) => summary.unpaired_rooms.push(finding(why.into())),
            }
        }
        summary.mismatched = summary.mismatched_rooms.len();
        summary.unpaired = summary.unpaired_rooms.len();
        summary
    }
}

fn judge(records: &[Record]) -> Judgement {
    let of = |side| records.iter().filter(move |record| record.side == side);
    let used: Vec<_> = of(Side::Receiver).filter(|r| r.outcome != Outcome::Aborted).collect();
    let mut pairs = used.iter().flat_map(|&used| of(Side::Sender).map(move |sent| (sent, used)));
    if let Some(problem) = pairs.find_map(|(sent, used)| disagreement(sent, used)) {
        return Judgement::Mismatched(problem);
    }
    match used.first() {
        None if records.iter().any(|r| r.outcome == Outcome::Aborted) => Judgement::Aborted,
        None => Judgement::Unpaired("prefill sent it, and decode has no record"),
        Some(_) if of(Side::Sender).next().is_none() => {
            Judgement::Unpaired("decode used it, and prefill has no record")
        }
        Some(used) if used.outcome == Outcome::Repaired => Judgement::Repaired,
        Some(_) => Judgement::Matched,
    }
}

fn disagreement(sent: &Record, used: &Record) -> Option<String> {
    let (Outcome::Sent, Some(sealed), Some(found)) = (sent.outcome, &sent.contents, &used.contents)
    else {
        return Some("decode used pages that prefill did not send".into());
    };
    let parties = |r: &Record| (r.request_id.clone(), r.sender.clone(), r.receiver.clone());
    if let Some((pool, _)) = sealed.pools.iter().zip(&found.pools).find(|(a, b)| a != b) {
        Some(format!("the sides differ on pool {:?}", pool.name))
    } else if sealed != found {
        Some(format!("prefill sent {}, and decode found {}", sealed.checksum, found.checksum))
    } else {
        (parties(sent) != parties(used)).then(|| "the sides name other peers or requests".into())
    }
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> AuditError {
    move |source| AuditError::Unreadable { path: path.into(), source }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    use super::{Outcome::*, Side::*, *};
    use crate::audit::invariants::{check_log, line, record};

    fn read(log: &[u8]) -> Result<Rooms, AuditError> {
        let mut rooms = Rooms::default();
        rooms.read_log(Path::new("log"), log).map(|()| rooms)
    }

    #[test]
    fn each_room_is_counted_once_by_what_its_sides_say() {
        let rooms: [&[_]; 8] = [
            &[(Sender, Sent, 7), (Receiver, Verified, 7)],
            &[(Sender, Sent, 7), (Sender, Sent, 7), (Receiver, Repaired, 7)],
            &[(Sender, Sent, 7), (Receiver, Aborted, 8)],
            &[(Sender, Aborted, 7)],
            &[(Sender, Sent, 7), (Receiver, Verified, 8)],
            &[(Sender, Aborted, 7), (Receiver, Verified, 7)],
            &[(Sender, Sent, 7)],
            &[(Receiver, Verified, 7)],
        ];
        let mut log = Vec::new();
        for (number, records) in (0..).zip(rooms) {
            for &(side, outcome, checksum) in records {
                log.extend(line(&record(number, side, outcome, checksum)));
            }
        }
        let Summary { matched, repaired, aborted, mismatched_rooms, unpaired, .. } =
            read(&log).unwrap().summary();
        assert_eq!((matched, repaired, aborted, unpaired), (1, 1, 2, 2));
        let named: Vec<_> = mismatched_rooms.iter().map(|finding| &finding.room).collect();
        assert_eq!(named, ["0000000000000001-4", "0000000000000001-5"]);
    }

    /// A broken link, too, is listed and cannot be opened.
    #[test]
    fn a_log_that_is_rotated_away_meanwhile_costs_only_itself() {
        let folder = tempfile::tempdir().unwrap();
        let gone = folder.path().join("oldest.jsonl");
        std::os::unix::fs::symlink("nothing", &gone).unwrap();
        let kept = line(&record(1, Sender, Aborted, 7));
        std::fs::write(folder.path().join("newest.jsonl"), kept).unwrap();
        assert_eq!(Rooms::read(&[folder.path().into()]).unwrap().summary().aborted, 1);
        assert!(Rooms::read(&[gone]).is_err());
    }

    #[test]
    fn a_log_of_a_later_version_is_refused() {
        assert!(matches!(read(b"{\"version\":2}\n"), Err(AuditError::Newer { version: 2, .. })));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_log_counts_each_room_once(bytes in vec(prop_oneof![any::<u8>(), 0xE0u8..], 0..40)) {
            check_log(&bytes);
        }

        #[test]
        fn a_torn_line_costs_only_itself(cut: Index, noise in vec(128..=255u8, 0..9), id: String) {
            let whole = Record { request_id: id, ..record(1, Sender, Sent, 7) };
            let text = line(&whole);
            let torn = &text[..1 + cut.index(text.len() - 2)];
            let rooms = read(&[&text, torn, &noise, b"\n", &text, torn].concat()).unwrap();
            prop_assert_eq!(rooms.story(|own| own.room == whole.room), [&whole, &whole]);
            prop_assert_eq!(rooms.summary().damaged_lines, 2);
        }
    }
}
