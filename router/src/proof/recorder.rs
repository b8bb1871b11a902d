//! Writes lines, captures and checks on a thread of its own, so that a slow disk holds up no reply.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use baton_jsonl::RotatingLog;
use baton_records::{CaptureLog, CheckKind, CheckOutcome, CheckRecord, RequestRecord};
use baton_service::Settings;

use super::{
    allowance::{Allowance, Grant},
    spot_check::Picker,
    summary::Ended,
};
use crate::{activity::Activity, cluster::Course, error::StartError};

/// What may wait for the disk. Lines have their own allowance, so that captures are lost first.
const LINE_BYTES: usize = 64 << 20;
const TOKEN_BYTES: usize = 256 << 20;
const CHECK_BYTES: usize = 4 << 10;
/// A check's record is far smaller than a line, and rarer.
const LINES_PER_CHECK: u64 = 8;
const EXPIRE_EVERY: Duration = Duration::from_secs(1);
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Recorder {
    entries: Sender<(Entry, [Option<Grant>; 2])>,
    lines: Allowance,
    tokens: Allowance,
    keeps_captures: bool,
    activity: Arc<Activity>,
}

enum Entry {
    Request(Box<Ended>),
    Line(Box<RequestRecord>),
    Check(CheckRecord),
    Flush(Sender<()>),
}

struct Writer {
    requests: RotatingLog,
    mismatches: RotatingLog,
    checks: RotatingLog,
    captures: Option<CaptureLog>,
    picker: Picker,
    last_warning: Option<Instant>,
}

impl Recorder {
    pub fn start(settings: &Settings, picker: Picker) -> Result<Self, StartError> {
        let state_dir = settings.process.state_dir();
        let log_bytes = u64::from(settings.proof.request_log_mb.get()) << 20;
        let checks = |outcome| CheckRecord::log(&state_dir, outcome, log_bytes / LINES_PER_CHECK);
        let writer = Writer {
            requests: RequestRecord::log(&state_dir, log_bytes),
            mismatches: checks(CheckOutcome::Mismatch),
            checks: checks(CheckOutcome::Match),
            captures: open_captures(settings)?,
            picker,
            last_warning: None,
        };
        for kind in [CheckKind::Pages, CheckKind::SpotCheck] {
            for outcome in [CheckOutcome::Match, CheckOutcome::Mismatch] {
                verifications(kind, outcome).absolute(0);
            }
        }
        let keeps_captures = writer.captures.is_some();
        let (entries, queue) = mpsc::channel();
        let thread = std::thread::Builder::new().name("recorder".into());
        thread.spawn(move || writer.run(&queue)).map_err(baton_service::ServiceError::from)?;
        let [lines, tokens] = [LINE_BYTES, TOKEN_BYTES].map(Allowance::of);
        Ok(Self { entries, lines, tokens, keeps_captures, activity: Activity::begin().into() })
    }

    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    pub fn keeps_captures(&self) -> bool {
        self.keeps_captures
    }

    pub(super) fn record_request(&self, ended: Ended) {
        let line_bytes = ended.line_bytes();
        match self.tokens.take(ended.token_bytes()) {
            Some(tokens) => self.send(Entry::Request(ended.into()), line_bytes, Some(tokens)),
            None => {
                count_failures(if self.keeps_captures { ended.choices.len() } else { 0 });
                self.send(Entry::Line(ended.summarise().0.into()), line_bytes, None);
            }
        }
    }

    /// Writes a check's record, and counts it in the metrics.
    pub fn record_check(&self, check: CheckRecord) {
        count(&check);
        if check.outcome == CheckOutcome::Mismatch {
            self.activity.note_mismatch();
        }
        self.send(Entry::Check(check), CHECK_BYTES, None);
    }

    /// Waits a while for all that has been sent to be written.
    pub fn flush(&self) {
        let (done, flushed) = mpsc::channel();
        let _ = self.entries.send((Entry::Flush(done), [None, None]));
        if flushed.recv_timeout(FLUSH_PATIENCE).is_err() {
            tracing::warn!("the router is stopping before all its records have been written");
        }
    }

    fn send(&self, entry: Entry, line_bytes: usize, tokens: Option<Grant>) {
        let line = self.lines.take(line_bytes);
        let is_sent = line.is_some() && self.entries.send((entry, [line, tokens])).is_ok();
        count_failures((!is_sent).into());
    }
}

fn open_captures(settings: &Settings) -> Result<Option<CaptureLog>, StartError> {
    let state_dir = settings.process.state_dir();
    let folder = CaptureLog::folder(&state_dir);
    let Some(lifetime) = settings.proof.capture_lifetime() else {
        if baton_jsonl::files_in(&folder).is_ok_and(|files| !files.is_empty()) {
            let folder = folder.display();
            tracing::warn!(%folder, "capture is off, so earlier captures stay until you remove them");
        }
        return Ok(None);
    };
    let bytes = u64::from(settings.proof.capture_mb.get()) << 20;
    let log = CaptureLog::open(&state_dir, bytes, lifetime);
    log.map(Some).map_err(|source| StartError::Captures { folder, source })
}

fn count(&CheckRecord { kind, outcome, .. }: &CheckRecord) {
    match outcome {
        CheckOutcome::Skipped => metrics::counter!("baton_spot_checks_skipped_total").increment(1),
        _ => verifications(kind, outcome).increment(1),
    }
}

fn verifications(kind: CheckKind, outcome: CheckOutcome) -> metrics::Counter {
    metrics::counter!("baton_verifications_total", "kind" => kind.name(), "outcome" => outcome.name())
}

fn count_failures(records: usize) {
    metrics::counter!("baton_record_failures_total").increment(records as u64);
}

impl Writer {
    fn run(mut self, queue: &Receiver<(Entry, [Option<Grant>; 2])>) {
        let mut expired = Instant::now();
        loop {
            match queue.recv_timeout(EXPIRE_EVERY) {
                Ok((entry, _grants)) => self.write(entry),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if let Some(log) = self.captures.as_ref().filter(|_| expired.elapsed() >= EXPIRE_EVERY)
            {
                // A folder that has been removed holds nothing that could expire.
                let _ = log.remove_expired();
                expired = Instant::now();
            }
        }
    }

    fn write(&mut self, entry: Entry) {
        match entry {
            Entry::Request(ended) => {
                let (mut record, courses) = ended.summarise();
                self.capture(&mut record, &courses);
                self.write_line(&record);
                for (choice, course) in record.choices.iter().zip(courses) {
                    let skipped = self.picker.offer(&record.request_id, choice, course);
                    skipped.inspect(count).inspect(|check| self.write_check(check));
                }
            }
            Entry::Line(record) => self.write_line(&record),
            Entry::Check(check) => self.write_check(&check),
            Entry::Flush(done) => drop(done.send(())),
        }
    }

    fn capture(&mut self, record: &mut RequestRecord, courses: &[Course]) {
        for (at, Course { capture, .. }) in courses.iter().enumerate() {
            if let Some(log) = self.captures.as_mut().filter(|_| !capture.reply.is_empty()) {
                let file = log.write(record, record.choices[at].index, capture);
                record.choices[at].capture = self.unless_failed("a capture", file);
            }
        }
    }

    fn write_line(&mut self, record: &RequestRecord) {
        let written = self.requests.append(record);
        self.unless_failed("the request log", written);
        tracing::info!(
            request_id = record.request_id,
            status = record.status,
            finish_reason = record.finish_reason,
            error = record.error.as_ref().map(|error| &error.code),
            seed = record.seed,
            prompt_tokens = record.prompt_tokens,
            cached_tokens = record.cached_tokens,
            completion_tokens = record.completion_tokens,
            total_ms = record.total_ms,
            looks_wrong = Some(record.looks_wrong.join(",")).filter(|marks| !marks.is_empty()),
            "ended"
        );
    }

    fn write_check(&mut self, check: &CheckRecord) {
        let is_mismatch = check.outcome == CheckOutcome::Mismatch;
        let written =
            if is_mismatch { &mut self.mismatches } else { &mut self.checks }.append(check);
        self.unless_failed("a check's record", written);
    }

    /// Counts each failure, and logs one a minute.
    fn unless_failed<T>(&mut self, what: &str, result: io::Result<T>) -> Option<T> {
        if let Err(error) = &result {
            count_failures(1);
            if self.last_warning.is_none_or(|last| last.elapsed().as_secs() >= 60) {
                self.last_warning = Some(Instant::now());
                tracing::warn!(%error, "{what} could not be written to --state-dir");
            }
        }
        result.ok()
    }
}
