//! Keeps what a replay needs: each reply's order and its tokens.
//!
//! A prompt, or a set of rules, is a chain of chunks, each named by the hash of all up to its end.
//! A file has each chunk once, so a conversation's next turn adds only its new tokens. No file
//! needs another, so the oldest can simply be removed.
//!
//! ```text
//!  turn 1   [ a ]<-[ b ]<-[c]               <- reply
//!  turn 2             ^---[ c' ]<-[ d ]     <- reply
//! ```

use std::{
    collections::{HashMap, HashSet},
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use baton_jsonl::{RotatingLog, Rotation, line_of};
use serde::{Deserialize, Serialize};

use crate::{ChoiceRecord, Drawn, Order, ReadError, RequestRecord, VERSION, hash, read};

const FOLDER: &str = "captures";
const CHUNK_BYTES: usize = 1024;
const OWNER_ONLY: u32 = 0o700;

/// 128 bits of a hash.
type ChunkKey = [u8; 16];

#[derive(Debug, Default, PartialEq)]
pub struct Capture {
    pub order: Order,
    pub reply: Vec<Drawn>,
}

pub struct CaptureLog {
    log: RotatingLog,
    /// The chunks that the current file has.
    written: HashSet<ChunkKey>,
}

#[derive(Serialize, Deserialize)]
struct ChunkLine {
    version: u32,
    chunk: String,
    after: Option<String>,
    bytes: String,
}

#[derive(Serialize, Deserialize)]
struct ReplyLine {
    version: u32,
    request_id: String,
    time: jiff::Timestamp,
    choice: usize,
    /// The last chunk of each.
    prompt: Option<String>,
    rules: Option<String>,
    /// Each token, its logprob and the checksum of its logits.
    reply: Vec<(u32, Option<f32>, Option<u32>)>,
}

impl CaptureLog {
    pub fn folder(state_dir: &Path) -> PathBuf {
        state_dir.join(FOLDER)
    }

    pub fn open(state_dir: &Path, folder_bytes: u64, lifetime: Duration) -> io::Result<Self> {
        let rotation = Rotation {
            folder: Self::folder(state_dir),
            prefixes: &[FOLDER],
            folder_bytes,
            lifetime: Some(lifetime),
            mode: OWNER_ONLY,
        };
        // The state folder itself must not become the owner's alone.
        fs::create_dir_all(state_dir)?;
        rotation.create_folder()?;
        fs::set_permissions(&rotation.folder, Permissions::from_mode(OWNER_ONLY))?;
        rotation.prune(0)?;
        Ok(Self { log: RotatingLog::new(rotation, FOLDER), written: HashSet::new() })
    }

    pub fn remove_expired(&self) -> io::Result<()> {
        self.log.rotation().prune(0)
    }

    /// Gives the name of the file that has it.
    pub fn write(
        &mut self,
        request: &RequestRecord,
        choice: usize,
        capture: &Capture,
    ) -> io::Result<String> {
        let mut lines = self.lines(request, choice, capture)?;
        if !self.log.continues_with(lines.len()) {
            self.written.clear();
            lines = self.lines(request, choice, capture)?;
        }
        if lines.len() as u64 > self.log.rotation().folder_bytes / 2 {
            return Err(io::Error::other("it would take more than half of --capture-mb"));
        }
        self.log.write(&lines).map(String::from)
    }

    fn lines(
        &mut self,
        request: &RequestRecord,
        choice: usize,
        capture: &Capture,
    ) -> io::Result<Vec<u8>> {
        let Capture { order, reply } = capture;
        let mut lines = Vec::new();
        let last = ReplyLine {
            version: VERSION,
            request_id: request.request_id.clone(),
            time: request.time,
            choice,
            prompt: self.add_chain(bytemuck::cast_slice(&order.prompt), &mut lines)?,
            rules: self.add_chain(&serde_json::to_vec(&order.rules)?, &mut lines)?,
            reply: reply.iter().map(|own| (own.token, own.logprob, own.logits_checksum)).collect(),
        };
        lines.extend(line_of(&last)?);
        Ok(lines)
    }

    /// Adds the chunks that the file lacks, and gives the name of the last.
    fn add_chain(&mut self, bytes: &[u8], lines: &mut Vec<u8>) -> io::Result<Option<String>> {
        let name = |key: ChunkKey| BASE64_STANDARD.encode(key);
        let mut before: Option<ChunkKey> = None;
        for chunk in bytes.chunks(CHUNK_BYTES) {
            let digest =
                blake3::Hasher::new().update(&before.unwrap_or_default()).update(chunk).finalize();
            let key = digest.as_bytes().as_chunks().0[0];
            if self.written.insert(key) {
                let bytes = BASE64_STANDARD.encode(chunk);
                let after = before.map(name);
                lines.extend(line_of(&ChunkLine {
                    version: VERSION,
                    chunk: name(key),
                    after,
                    bytes,
                })?);
            }
            before = Some(key);
        }
        Ok(before.map(name))
    }
}

impl Capture {
    /// `None` if none was made, or it has been removed. It is checked against the logged hashes.
    pub fn read(
        state_dir: &Path,
        request: &RequestRecord,
        choice: &ChoiceRecord,
    ) -> Result<Option<Self>, ReadError> {
        let Some(name) = choice.capture.as_deref().and_then(|name| Path::new(name).file_name())
        else {
            return Ok(None);
        };
        let path = CaptureLog::folder(state_dir).join(name);
        let mut chunks = HashMap::new();
        let mut found = None;
        let is_own = |line: &ReplyLine| line.time == request.time && line.choice == choice.index;
        let is_there = read::each_line(&path, |request_id, line| match request_id {
            None => {
                let chunk = serde_json::from_slice::<ChunkLine>(line);
                chunks.extend(chunk.map(|own| (own.chunk.clone(), own)));
            }
            Some(id) if id == request.request_id && found.is_none() => {
                found = serde_json::from_slice(line).ok().filter(is_own);
            }
            Some(_) => {}
        })?;
        if !is_there {
            return Ok(None);
        }
        let capture = found.and_then(|line| Self::assemble(line, choice.seed, &chunks));
        capture.filter(|own| own.is_of(choice)).map(Some).ok_or(ReadError::Damaged(path))
    }

    fn assemble(line: ReplyLine, seed: u64, chunks: &HashMap<String, ChunkLine>) -> Option<Self> {
        let bytes_of = |last: Option<String>| {
            let chain =
                std::iter::successors(chunks.get(&last?), |own| chunks.get(own.after.as_ref()?));
            // A damaged chain may be a circle.
            let parts = chain.take(chunks.len()).map(|own| BASE64_STANDARD.decode(&own.bytes).ok());
            let mut parts = parts.collect::<Option<Vec<_>>>()?;
            parts.reverse();
            Some(parts.concat())
        };
        let prompt = bytes_of(line.prompt)?;
        let prompt = prompt.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        let rules = serde_json::from_slice(&bytes_of(line.rules)?).ok()?;
        let drawn = |(token, logprob, logits_checksum)| Drawn { token, logprob, logits_checksum };
        let reply = line.reply.into_iter().map(drawn).collect();
        Some(Self { order: Order { prompt, seed, rules }, reply })
    }

    /// The seed, the length and the hashes that the request log has of it.
    pub fn summary(&self) -> ChoiceRecord {
        ChoiceRecord {
            seed: self.order.seed,
            completion_tokens: self.reply.len(),
            prompt_hash: hash(&self.order.prompt),
            rules_hash: self.order.rules.hash(),
            reply_hash: hash(&Drawn::tokens(&self.reply)),
            logits_hash: Drawn::logits_hash(&self.reply),
            ..ChoiceRecord::default()
        }
    }

    fn is_of(&self, choice: &ChoiceRecord) -> bool {
        let own = self.summary();
        own.prompt_hash == choice.prompt_hash
            && own.rules_hash == choice.rules_hash
            && own.reply_hash == choice.reply_hash
            && own.logits_hash == choice.logits_hash
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Captures a conversation's turns, and gives each with its record and the bytes on disk.
    fn converse(state: &Path, folder_bytes: u64) -> (Vec<(RequestRecord, Capture)>, u64) {
        let mut log = CaptureLog::open(state, folder_bytes, Duration::from_secs(3600)).unwrap();
        let turn = |turn: u32| {
            let order = Order { prompt: (0..500 * turn).collect(), seed: 7, ..Order::default() };
            let reply = vec![Drawn { token: turn, logprob: Some(-0.1), logits_checksum: Some(9) }];
            let capture = Capture { order, reply };
            let mut request = RequestRecord { request_id: turn.to_string(), ..Default::default() };
            let name = log.write(&request, 0, &capture).unwrap();
            request.choices.push(ChoiceRecord { capture: Some(name), ..capture.summary() });
            (request, capture)
        };
        let turns = (1..=60).map(turn).collect();
        let files = baton_jsonl::files_in(&CaptureLog::folder(state)).unwrap();
        (turns, files.iter().map(|path| path.metadata().unwrap().len()).sum())
    }

    fn read(state: &Path, request: &RequestRecord) -> Result<Option<Capture>, ReadError> {
        Capture::read(state, request, &request.choices[0])
    }

    #[test]
    fn a_growing_conversation_is_stored_about_once_and_every_turn_comes_back() {
        let state = tempfile::tempdir().unwrap();
        let (turns, bytes) = converse(state.path(), 1 << 30);
        assert!(bytes < 10 * 30_000, "{bytes} bytes for 30,000 tokens");
        for (request, capture) in turns {
            assert_eq!(read(state.path(), &request).unwrap(), Some(capture));
        }
    }

    #[test]
    fn a_full_folder_loses_its_oldest_captures_whole() {
        let state = tempfile::tempdir().unwrap();
        let (turns, bytes) = converse(state.path(), 1 << 20);
        let is_kept = |(request, _): &(_, _)| read(state.path(), request).unwrap().is_some();
        assert!(bytes <= 1 << 20 && !is_kept(&turns[0]) && is_kept(&turns[59]));
        assert!(turns.iter().filter(|turn| is_kept(turn)).count() >= 4);
    }

    #[test]
    fn a_capture_with_any_line_lost_or_changed_is_damaged() {
        let state = tempfile::tempdir().unwrap();
        let (request, _) = &converse(state.path(), 1 << 30).0[0];
        let path =
            CaptureLog::folder(state.path()).join(request.choices[0].capture.as_ref().unwrap());
        let text = fs::read_to_string(&path).unwrap();
        let own = Vec::from_iter(text.lines().take(4));
        let lost = own.iter().map(|line| own.join("\n").replace(line, ""));
        for damaged in lost.chain([own.join("\n").replace("AAAB", "AAAC")]) {
            fs::write(&path, damaged).unwrap();
            assert!(matches!(read(state.path(), request), Err(ReadError::Damaged(_))));
        }
    }
}
