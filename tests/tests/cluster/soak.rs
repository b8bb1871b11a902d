//! `baton soak` passes a sound server, and catches each way of being a bad one.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    thread,
};

use baton_tests::*;
use serde_json::{Value, json};

/// Four sessions of three turns, all of which are replayed.
const TURNS: usize = 12;

fn soak(url: &str, flags: &str) -> Value {
    let mut command = program("baton");
    command.args(["soak", "--url", url]).args("--sessions 4 --words 5 --seed 1 --json".split(' '));
    let ran = command.args(flags.split_whitespace()).output().unwrap();
    let report: Value = serde_json::from_slice(&ran.stdout).unwrap();
    assert_eq!(ran.status.success(), report["passed"] == true);
    report
}

#[test]
fn baton_passes() {
    let report = soak(&Cluster::up(&fixture(AGENT), "").url, "--logprobs --turns=2");
    let counts = ["passed", "turns", "replays", "tool_calls"].map(|name| report[name].clone());
    assert_eq!(counts, [json!(true), json!(8), json!(8), json!(4)], "{report}");
}

/// A server that remembers its facts. `garble` may change its `n`th reply, or cut it off.
fn against(garble: fn(usize, String) -> Option<String>) -> Value {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let serve = move |(nth, socket): (usize, std::io::Result<TcpStream>)| {
        let mut socket = BufReader::new(socket.unwrap());
        let headers = Vec::from_iter(
            (&mut socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
        );
        let length = headers.iter().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
        let request: Value =
            serde_json::from_reader((&mut socket).take(length.parse().unwrap())).unwrap();
        let planted =
            request["messages"][1]["content"].as_str().unwrap().rsplit("vault").next().unwrap();
        let stream = garble(nth, planted.into()).map(|content| {
            let event =
                json!({"choices": [{"delta": {"content": content}, "finish_reason": "stop"}]});
            format!("data: {event}\n\ndata: [DONE]\n\n")
        });
        write!(
            socket.get_mut(),
            "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{}",
            stream.unwrap_or_default()
        )
        .unwrap();
    };
    thread::spawn(move || listener.incoming().take(2 * TURNS).enumerate().for_each(serve));
    soak(&url, "--model any --turns 3")
}

#[test]
fn a_server_that_garbles_replies_under_load_is_reported() {
    let counts = |report: Value| {
        ["differing_replays", "leaked_markup", "errors", "facts_recalled"]
            .map(|name| report[name].as_u64().unwrap())
    };
    assert_eq!(counts(against(|_, reply| Some(reply))), [0, 0, 0, 4]);
    assert_eq!(
        counts(against(|nth, reply| Some(if nth == 5 { reply + "x" } else { reply }))),
        [1, 0, 0, 4]
    );
    assert_eq!(counts(against(|_, reply| Some(reply + "<｜DSML｜invoke"))), [0, 12, 0, 4]);
    assert_eq!(counts(against(|nth, reply| (nth != 0).then_some(reply))), [0, 0, 1, 4]);
    assert_eq!(counts(against(|_, _| Some("I forget.".into()))), [0; 4]);
}
