//! Downloads from the Hugging Face hub into the cache that its own clients use.
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION             the commit that a branch or a tag was last seen at
//!                     blobs/ETAG                a file's contents, which commits share
//!                     snapshots/COMMIT/FILE     a link to its blob
//!                     .no_exist/COMMIT/FILE     says that the commit has no such file
//! ```
//!
//! The `hf-hub` crate cannot do this job: 1.0 starts a download afresh when it is cut off, checks
//! neither its size nor its hash, and ignores `HF_HUB_OFFLINE`.

mod blob;
mod http;

use std::{
    env,
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use http::{Failure, Http};

/// The limit that the safetensors format puts on a header.
const LARGEST_HEADER: u64 = 100_000_000;
const MAIN: &str = "main";

pub struct Repository {
    url: String,
    folder: PathBuf,
    /// A branch, a tag or a commit.
    revision: String,
    http: Http,
}

/// One commit of a repository.
pub struct Snapshot<'a> {
    repository: &'a Repository,
    commit: String,
    pub folder: PathBuf,
}

impl Repository {
    /// `None` unless `id` has the form `OWNER/NAME`, and `revision` can be a branch's name.
    pub fn named(id: &str, revision: Option<&str>) -> Option<Self> {
        let (owner, name) = id.split_once('/').filter(|(a, b)| is_plain(a) && is_plain(b))?;
        let revision = Some(revision.unwrap_or(MAIN)).filter(|own| own.split('/').all(is_plain))?;
        let path = |name| variable(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").unwrap_or(caches.unwrap_or_default().join("huggingface"));
        let cache = path("HF_HUB_CACHE").unwrap_or(home.join("hub"));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let token_file = path("HF_TOKEN_PATH").unwrap_or(home.join("token"));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok());
        Some(Self {
            url: format!("{}/{id}/resolve", endpoint.trim_end_matches('/')),
            folder: cache.join(format!("models--{owner}--{name}")),
            revision: revision.into(),
            http: Http::new(token),
        })
    }

    /// The commit that the revision was last seen at.
    pub fn cached(&self) -> Option<Snapshot<'_>> {
        let noted = fs::read_to_string(self.folder.join("refs").join(&self.revision)).ok();
        let is_commit = self.folder.join("snapshots").join(&self.revision).is_dir();
        let commit = noted.or(is_commit.then(|| self.revision.clone()))?;
        Some(self.snapshot(commit.trim())).filter(|snapshot| is_plain(&snapshot.commit))
    }

    /// What may stand in for the revision while the hub is out of reach: the cached commit, and for
    /// the main branch every other one, the newest first.
    pub fn stand_ins(&self) -> impl Iterator<Item = Snapshot<'_>> {
        let entries = fs::read_dir(self.folder.join("snapshots")).into_iter().flatten().flatten();
        let mut others = Vec::from_iter(entries.filter(|_| self.revision == MAIN));
        others.sort_by_key(|entry| entry.metadata().and_then(|own| own.modified()).ok());
        let others = others
            .into_iter()
            .rev()
            .map(|entry| self.snapshot(&entry.file_name().to_string_lossy()));
        self.cached().into_iter().chain(others)
    }

    /// The revision's commit now, which is learnt by asking for a `file` that it has.
    pub fn latest(&self, file: &str) -> io::Result<Snapshot<'_>> {
        let revision = self.revision.replace('/', "%2F");
        let response =
            self.http.head(&self.url_of(&revision, file)).map_err(Failure::into_error)?;
        let commit = response.header("x-repo-commit").filter(|commit| is_plain(commit));
        let commit = commit.ok_or_else(|| io::Error::other("the hub named no commit"))?;
        if commit != self.revision {
            write_new(&self.folder.join("refs").join(&self.revision), commit)?;
        }
        Ok(self.snapshot(commit))
    }

    fn snapshot(&self, commit: &str) -> Snapshot<'_> {
        Snapshot {
            repository: self,
            commit: commit.into(),
            folder: self.folder.join("snapshots").join(commit),
        }
    }

    fn url_of(&self, revision: &str, file: &str) -> String {
        format!("{}/{revision}/{file}", self.url)
    }
}

impl Snapshot<'_> {
    /// Whether the cache has `file`, or knows that the commit has none.
    pub fn is_settled(&self, file: &str) -> bool {
        self.folder.join(file).exists() || self.absence_mark(file).exists()
    }

    /// Returns whether the commit has `file`.
    pub fn fetch(&self, file: &str) -> io::Result<bool> {
        let link = self.folder.join(file);
        if self.is_settled(file) {
            return Ok(link.exists());
        }
        let Repository { http, folder, .. } = self.repository;
        let url = self.repository.url_of(&self.commit, file);
        let wanted = match http.head(&url) {
            Ok(response) => blob::Wanted::of(&response, &url),
            Err(Failure::Absent) => return write_new(&self.absence_mark(file), "").map(|()| false),
            Err(failure) => return Err(failure.into_error()),
        };
        blob::fetch(http, &url, file, &wanted, folder)?;

        let up = Path::new(file).components().map(|_| "..");
        let target = PathBuf::from_iter(up).join("../blobs").join(&wanted.etag);
        fs::create_dir_all(link.parent().unwrap_or(&self.folder))?;
        // A link whose blob was deleted may be there. It leads to the same place.
        match std::os::unix::fs::symlink(target, &link) {
            Err(error) if !link.exists() => Err(error),
            _ => Ok(true),
        }
    }

    /// Makes `to` as long as the safetensors `file`, with only its header filled in.
    pub fn fetch_header(&self, file: &str, to: &Path) -> io::Result<()> {
        let url = self.repository.url_of(&self.commit, file);
        let response = http::with_retries(|| self.repository.http.get(&url, 0))
            .map_err(Failure::into_error)?;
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

    fn absence_mark(&self, file: &str) -> PathBuf {
        self.repository.folder.join(".no_exist").join(&self.commit).join(file)
    }
}

/// Other processes read these files meanwhile, so each appears whole.
fn write_new(path: &Path, text: &str) -> io::Result<()> {
    let unfinished = path.with_added_extension(std::process::id().to_string());
    let written = fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| fs::write(&unfinished, text))
        .and_then(|()| fs::rename(&unfinished, path));
    written.map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
