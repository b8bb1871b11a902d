//! Downloads from the Hugging Face hub into the cache that its own clients use.
//!
//! The `hf-hub` crate is not used: 1.0 brings some 300 crates with it, and 0.4 fails on mirrors
//! that put no `ETag` on a partial response.

use std::{
    env,
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::{Agent, RedirectAuthHeaders, Request};

const TIMEOUT: Duration = Duration::from_secs(30);
/// The limit that the safetensors format puts on a header.
const LARGEST_HEADER: u64 = 100_000_000;
const TRIES: usize = 4;
const BAR: &str = "{msg} [{wide_bar}] {bytes}/{total_bytes} {eta}";
/// Smaller files come too fast to be worth a bar.
const SHOWN_BYTES: u64 = 1 << 20;

pub struct Repository {
    url: String,
    folder: PathBuf,
    agent: Agent,
    token: Option<String>,
}

/// One commit of a repository.
pub struct Snapshot<'a> {
    repository: &'a Repository,
    commit: String,
    pub folder: PathBuf,
}

impl Repository {
    /// `None` unless `id` has the form `OWNER/NAME`.
    pub fn named(id: &str) -> Option<Self> {
        let (owner, name) = id.split_once('/').filter(|(a, b)| is_plain(a) && is_plain(b))?;
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").unwrap_or(caches.unwrap_or_default().join("huggingface"));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let agent = ureq::builder().timeout_connect(TIMEOUT).timeout_read(TIMEOUT);
        let agent = agent.redirect_auth_headers(RedirectAuthHeaders::SameHost);
        let cache = path("HF_HUB_CACHE").unwrap_or(home.join("hub"));
        Some(Self {
            url: format!("{}/{id}/resolve", endpoint.trim_end_matches('/')),
            folder: cache.join(format!("models--{owner}--{name}")),
            agent: agent.try_proxy_from_env(true).build(),
            token: variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok()),
        })
    }

    pub fn cached(&self) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(self.folder.join("snapshots").join(commit.trim()))
    }

    /// The main branch's commit, which is learnt by asking for a `file` that it has.
    pub fn latest(&self, file: &str) -> Result<Snapshot<'_>, String> {
        let response = self.request("HEAD", "main", file).call().map_err(explain)?;
        let commit = response.header("x-repo-commit").filter(|commit| is_plain(commit));
        let commit = commit.ok_or("the hub named no commit")?.to_owned();
        let refs = self.folder.join("refs");
        let folder = self.folder.join("snapshots").join(&commit);
        let noted = fs::create_dir_all(&refs).and_then(|()| fs::write(refs.join("main"), &commit));
        noted.map_err(|error| format!("cannot write to {}: {error}", self.folder.display()))?;
        Ok(Snapshot { repository: self, commit, folder })
    }

    fn request(&self, method: &str, revision: &str, file: &str) -> Request {
        let request = self.agent.request(method, &format!("{}/{revision}/{file}", self.url));
        // A compressed body could not be resumed, nor measured against its length.
        let request = request.set("accept-encoding", "identity");
        match &self.token {
            Some(token) => request.set("authorization", &format!("Bearer {}", token.trim())),
            None => request,
        }
    }
}

impl Snapshot<'_> {
    /// Returns whether the commit has `file`. A download that was cut off is resumed.
    pub fn fetch(&self, file: &str) -> io::Result<bool> {
        let path = self.folder.join(file);
        let partial = self.folder.join(format!("{file}.part"));
        fs::create_dir_all(path.parent().unwrap_or(&self.folder))?;
        // The lock keeps workers that start together from downloading into the same file.
        let lock = File::open(&self.folder)?;
        lock.lock()?;
        if path.exists() {
            return Ok(true);
        }
        let mut out = File::options().create(true).append(true).open(&partial)?;
        let mut found = self.append(file, &mut out);
        for _ in 1..TRIES {
            found = found.or_else(|_| self.append(file, &mut out));
        }
        if found? {
            out.sync_all().and_then(|()| fs::rename(partial, path)).map(|()| true)
        } else {
            fs::remove_file(partial).map(|()| false)
        }
    }

    /// Makes `to` as long as the safetensors `file`, with only its header filled in.
    pub fn fetch_header(&self, file: &str, to: &Path) -> io::Result<()> {
        let request = self.repository.request("GET", &self.commit, file);
        let response = request.call().map_err(|error| io::Error::other(explain(error)))?;
        let length = response.header("content-length").and_then(|length| length.parse().ok());
        let length =
            length.ok_or_else(|| io::Error::other("the hub did not say how long it is"))?;
        let mut body = response.into_reader();
        let mut header_bytes = [0; 8];
        let mut out = File::create(to)?;
        body.read_exact(&mut header_bytes)?;
        out.write_all(&header_bytes)?;
        io::copy(&mut body.take(u64::from_le_bytes(header_bytes).min(LARGEST_HEADER)), &mut out)?;
        out.set_len(length)
    }

    fn append(&self, file: &str, out: &mut File) -> io::Result<bool> {
        let mut request = self.repository.request("GET", &self.commit, file);
        if let have @ 1.. = out.seek(io::SeekFrom::End(0))? {
            request = request.set("range", &format!("bytes={have}-"));
        }
        let response = match request.call() {
            Ok(response) => response,
            Err(ureq::Error::Status(404, _)) => return Ok(false),
            Err(ureq::Error::Status(416, _)) => {
                return out.set_len(0).and(Err(io::Error::other("it could not be resumed")));
            }
            Err(error) => return Err(io::Error::other(explain(error))),
        };
        if response.status() != 206 {
            out.set_len(0)?;
        }
        let have = out.seek(io::SeekFrom::End(0))?;
        let rest = response.header("content-length").and_then(|length| length.parse().ok());
        let bar = progress(file, have, have.saturating_add(rest.unwrap_or(0)));
        io::copy(&mut bar.wrap_read(response.into_reader()), out).map(|_| true)
    }
}

fn progress(file: &str, have: u64, total: u64) -> ProgressBar {
    if total < SHOWN_BYTES {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::new(total).with_style(style.progress_chars("=> ")).with_position(have);
    if bar.is_hidden() {
        tracing::info!("downloading {file} ({} MB)", total / 1_000_000);
    }
    bar.with_message(file.to_owned()).with_finish(ProgressFinish::Abandon)
}

fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn explain(error: ureq::Error) -> String {
    match error {
        ureq::Error::Status(401 | 403 | 404, _) => {
            "the hub has no such model, or it needs HF_TOKEN".into()
        }
        other => other.to_string(),
    }
}
