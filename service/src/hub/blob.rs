//! Downloads one file's contents, and keeps them only once they are whole and right.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use ureq::Response;

use super::{
    http::{Failure, Http, with_retries},
    is_plain,
};

const BAR: &str = "{msg} [{wide_bar}] {bytes}/{total_bytes} {eta}";
/// Smaller files come too fast to be worth a bar.
const SHOWN_BYTES: u64 = 1 << 20;

/// What the hub says of a file.
pub struct Wanted {
    /// The blob's name. The hub's is a SHA-256 of a large file, and git's SHA-1 of a small one.
    pub etag: String,
    size: Option<u64>,
}

impl Wanted {
    pub fn of(head: &Response, url: &str) -> Self {
        let etag = head.header("x-linked-etag").or(head.header("etag"));
        let etag = etag
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| is_plain(etag));
        let own_length = head.header("content-length").filter(|_| head.status() == 200);
        Self {
            // The URL has the commit, so for a mirror that gives no ETag it names the contents too.
            etag: etag
                .map_or_else(|| format!("url-{}", blake3::hash(url.as_bytes())), String::from),
            size: head.header("x-linked-size").or(own_length).and_then(|size| size.parse().ok()),
        }
    }

    fn check(&self, path: &Path) -> io::Result<Result<(), String>> {
        let size = path.metadata()?.len();
        let is_hex = self.etag.bytes().all(|digit| digit.is_ascii_hexdigit());
        let mut hash = match self.etag.len() {
            _ if self.size.is_some_and(|wanted| wanted != size) => {
                return Ok(Err(format!(
                    "it has {size} bytes, and should have {}",
                    self.size.unwrap_or(0)
                )));
            }
            64 if is_hex => Context::new(&SHA256),
            40 if is_hex => {
                let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                hash.update(format!("blob {size}\0").as_bytes());
                hash
            }
            _ => return Ok(Ok(())),
        };
        let mut file = File::open(path)?;
        let mut buffer = vec![0; 1 << 20];
        while let read @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..read]);
        }
        let found =
            String::from_iter(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")));
        let is_right = found.eq_ignore_ascii_case(&self.etag);
        Ok(if is_right {
            Ok(())
        } else {
            Err(format!("its hash is {found}, and should be {}", self.etag))
        })
    }
}

/// Puts the blob into `repository`'s folder, unless it is there. A download that was cut off is
/// resumed.
pub fn fetch(
    http: &Http,
    url: &str,
    file: &str,
    wanted: &Wanted,
    repository: &Path,
) -> io::Result<()> {
    let blob = repository.join("blobs").join(&wanted.etag);
    // `huggingface_hub` takes the same lock, so no two processes download into one file.
    let locks =
        repository.with_file_name(".locks").join(repository.file_name().unwrap_or_default());
    fs::create_dir_all(&locks).and_then(|()| fs::create_dir_all(repository.join("blobs")))?;
    let lock = File::create(locks.join(&wanted.etag).with_added_extension("lock"))?;
    lock.lock()?;
    if blob.exists() {
        return Ok(());
    }
    let partial = blob.with_added_extension("incomplete");
    let mut out = File::options().create(true).append(true).open(&partial)?;
    let mut furthest = 0;
    let mut has_been_wrong = false;
    let attempt = || {
        let appended = append(http, url, file, wanted, &mut out);
        let size = out.metadata().map_err(Failure::lasting)?.len();
        let is_short = wanted.size.is_some_and(|wanted| size < wanted);
        let got_further = size > furthest;
        furthest = furthest.max(size);
        match appended {
            Err(Failure::Passing(..)) | Ok(()) if got_further && is_short => {
                return Err(Failure::AfterProgress);
            }
            Ok(()) if is_short => return Err(Failure::Passing("it was cut off".into(), None)),
            other => other?,
        }
        wanted.check(&partial).map_err(Failure::lasting)?.or_else(|why| {
            out.set_len(0).map_err(Failure::lasting)?;
            // What an earlier run left may have been the damaged part.
            let is_again = std::mem::replace(&mut has_been_wrong, true);
            furthest = 0;
            Err(if is_again { Failure::Lasting(why) } else { Failure::Passing(why, None) })
        })
    };
    with_retries(attempt).map_err(Failure::into_error)?;
    out.sync_all().and_then(|()| fs::rename(partial, blob))
}

fn append(
    http: &Http,
    url: &str,
    file: &str,
    wanted: &Wanted,
    out: &mut File,
) -> Result<(), Failure> {
    let mut have = out.metadata().map_err(Failure::lasting)?.len();
    if wanted.size.is_some_and(|size| have >= size) {
        return Ok(());
    }
    // Without a size, a range might begin at the very end, which servers refuse.
    let response = http.get(url, wanted.size.map_or(0, |_| have))?;
    if response.status() != 206 {
        out.set_len(0).map_err(Failure::lasting)?;
        have = 0;
    }
    let size = wanted.size.unwrap_or(0);
    let mut body = progress(file, have, size)
        .wrap_read(response.into_reader())
        .take(wanted.size.map_or(u64::MAX, |size| size.saturating_add(1) - have));
    io::copy(&mut body, out).map(drop).map_err(|error| match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Failure::lasting(error),
        _ => Failure::Passing(error.to_string(), None),
    })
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
