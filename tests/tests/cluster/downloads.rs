//! Downloads from a hub that misbehaves, into a cache that other clients share.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
    thread,
};

use baton_tests::*;
use ring::digest::{SHA256, digest};

const MODEL: &str = "owner/tiny";
const SHARD: &str = "model-00001-of-00002.safetensors";
const FOLDER: &str = "dsv4-tiny-native";

/// How the hub answers. Its faults are for [`SHARD`].
#[derive(Default)]
struct Conduct {
    main: &'static str,
    refusals: usize,
    /// It sends at most this many bytes of a body, and no length.
    cut_after: Option<usize>,
    flips_a_bit: bool,
    /// Each request's first line, and its token.
    requests: Vec<String>,
}

struct Hub {
    url: String,
    conduct: Arc<Mutex<Conduct>>,
    home: tempfile::TempDir,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let conduct = Arc::new(Mutex::new(Conduct { main: "first", ..Conduct::default() }));
        let own = conduct.clone();
        thread::spawn(move || {
            listener.incoming().for_each(|socket| answer(socket.unwrap(), &mut own.lock().unwrap()))
        });
        Self { url, conduct, home: tempfile::tempdir().unwrap() }
    }

    /// A command that needs all of the model.
    fn command(&self) -> Command {
        let mut command = program("baton");
        command
            .args(["trace", MODEL, "--tokens=5"])
            .env("HF_ENDPOINT", &self.url)
            .env("HF_HOME", self.home.path());
        command.env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN");
        command
    }

    /// Runs `command`, which must succeed, and gives the requests that it made.
    #[track_caller]
    fn requests_of(&self, command: &mut Command) -> Vec<String> {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        std::mem::take(&mut self.conduct.lock().unwrap().requests)
    }

    fn cache(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny").join(path)
    }
}

fn answer(mut socket: TcpStream, conduct: &mut Conduct) {
    let head = Vec::from_iter(
        BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
    );
    let header = |name| head.iter().find_map(|line| line.strip_prefix(name));
    conduct.requests.push(format!("{} {}", head[0], header("authorization: ").unwrap_or_default()));
    let (revision, file) = head[0]
        .split(' ')
        .nth(1)
        .unwrap()
        .split_once("/resolve/")
        .unwrap()
        .1
        .split_once('/')
        .unwrap();
    let is_get = head[0].starts_with("GET");
    let Ok(mut bytes) = fs::read(Path::new(&fixture(FOLDER)).join(file)) else {
        return drop(write!(socket, "HTTP/1.1 404 No\r\ncontent-length: 0\r\n\r\n"));
    };
    if conduct.refusals > 0 && (file == SHARD || revision == "main") {
        conduct.refusals -= 1;
        return drop(write!(
            socket,
            "HTTP/1.1 429 Wait\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n"
        ));
    }
    let etag = String::from_iter(
        digest(&SHA256, &bytes).as_ref().iter().map(|byte| format!("{byte:02x}")),
    );
    let commit = if revision == "main" { conduct.main } else { revision };
    let start =
        header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let status = if start > 0 { 206 } else { 200 };
    let size = bytes.len();
    let _ = write!(
        socket,
        "HTTP/1.1 {status} Ok\r\nconnection: close\r\nx-repo-commit: {commit}\r\nx-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n\r\n"
    );
    bytes[size - 1] ^= u8::from(conduct.flips_a_bit && file == SHARD);
    let length = conduct.cut_after.unwrap_or(size).min(size - start);
    let _ = socket.write_all(&bytes[start..start + if is_get { length } else { 0 }]);
}

fn downloads(requests: &[String], file: &str) -> usize {
    requests.iter().filter(|line| line.starts_with("GET") && line.contains(file)).count()
}

#[test]
fn a_download_outlasts_cuts_and_refusals_and_is_checked() {
    let hub = Hub::start();
    hub.conduct.lock().unwrap().flips_a_bit = true;
    assert!(complaint(&mut hub.command()).contains("its hash is"));
    assert!(!hub.cache(&format!("snapshots/first/{SHARD}")).exists());

    let size = fs::metadata(Path::new(&fixture(FOLDER)).join(SHARD)).unwrap().len() as usize;
    *hub.conduct.lock().unwrap() =
        Conduct { main: "first", refusals: 2, cut_after: Some(size / 9), ..Conduct::default() };
    let token = hub.home.path().join("elsewhere");
    fs::write(&token, "sesame\n").unwrap();
    let mut command = hub.command();
    // Nothing listens on that port.
    command
        .env("HF_TOKEN_PATH", token)
        .env("HTTP_PROXY", "http://127.0.0.1:1")
        .env("NO_PROXY", "127.0.0.1");
    let requests = hub.requests_of(&mut command);
    assert!(
        downloads(&requests, SHARD) > 8
            && requests.iter().all(|line| line.ends_with("Bearer sesame"))
    );
    assert_eq!(hub.requests_of(&mut hub.command()), [""; 0]);
}

#[test]
fn commits_share_their_files_and_a_whole_one_serves_offline() {
    let hub = Hub::start();
    assert!(complaint(hub.command().env("HF_HUB_OFFLINE", "1")).contains("HF_HUB_OFFLINE"));
    assert_eq!(downloads(&hub.requests_of(&mut hub.command()), SHARD), 1);

    // Another client has fetched one file of a later commit.
    fs::create_dir(hub.cache("snapshots/second")).unwrap();
    for file in ["config.json", "tokenizer.json"] {
        fs::copy(
            hub.cache(&format!("snapshots/first/{file}")),
            hub.cache(&format!("snapshots/second/{file}")),
        )
        .unwrap();
    }
    fs::write(hub.cache("refs/main"), "second").unwrap();
    hub.conduct.lock().unwrap().main = "second";
    assert_eq!(hub.requests_of(hub.command().env("HF_HUB_OFFLINE", "1")), [""; 0]);
    assert_eq!(hub.requests_of(hub.command().arg("--revision=first")), [""; 0]);

    assert_eq!(downloads(&hub.requests_of(&mut hub.command()), ""), 0);
    assert!(hub.cache(&format!("snapshots/second/{SHARD}")).is_symlink());
    assert!(hub.cache(".no_exist/second/chat_template.jinja").exists());

    fs::remove_dir_all(hub.cache(".no_exist")).unwrap();
    assert!(
        hub.requests_of(&mut hub.command()).iter().any(|line| line.contains("chat_template.jinja"))
    );
}
