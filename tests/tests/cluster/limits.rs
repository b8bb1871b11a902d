//! No client can take more than its share of a router.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    process::{Command, Stdio},
};

use baton_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1})
}

#[test]
fn only_pages_that_are_allowed_or_the_servers_own_may_post() {
    let server = Scripted::start(&fixture(AGENT), "--cors-origins https://chat.example/");
    let own = &server.url;
    let rebound = own.replace("http://127.0.0.1", "evil.example");
    let send = |method: &str, headers: &[(&str, &str)]| {
        let request = ureq::request(method, &format!("{own}{CHAT}"));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.set(name, value));
        ureq::OrAnyStatus::or_any_status(request.send_string(&hello().to_string())).unwrap()
    };
    for (headers, status) in [
        (&[("origin", "https://evil.example")][..], 403),
        (&[("origin", "null")], 403),
        (&[("origin", "http://127.0.0.1:1")], 403),
        (&[("origin", &format!("http://{rebound}")), ("host", &rebound)], 403),
        (&[("origin", own)], 200),
        (&[("origin", "vscode-webview://abc")], 200),
        (&[("host", "llm.example")], 200),
        (&[("origin", "https://llm.example"), ("host", "llm.example")], 200),
        (&[("origin", "https://llm.example"), ("x-forwarded-host", "llm.example")], 200),
    ] {
        let response = send("POST", headers);
        assert_eq!(
            (response.status(), response.header("access-control-allow-origin")),
            (status, None),
            "{headers:?}"
        );
    }
    let page = [("origin", "https://chat.example"), ("access-control-request-method", "POST")];
    for method in ["OPTIONS", "POST"] {
        let response = send(method, &page);
        assert_eq!(
            (response.status(), response.header("access-control-allow-origin")),
            (200, Some(page[0].1))
        );
    }
}

#[test]
fn clients_that_send_nothing_or_half_a_body_keep_nobody_out() {
    const DESCRIPTORS: u64 = 128;
    let mut fleet = Fleet::plan(&fixture(TINY_V4), &["decode"], "--prefill 0");
    fleet.start("decode", "", &[]);
    let decode = fleet.listing("decode")["address"].as_str().unwrap().to_owned();
    let mut command = isolated(Command::new("sh"));
    command
        .args(["-c", &format!("ulimit -n {DESCRIPTORS}; exec \"$@\""), "sh"])
        .arg(programs().join("baton-router"));
    command.args([
        "--port=0",
        "--max-running=1",
        "--max-queued=1",
        "--model",
        &fixture(TINY_V4),
        "--decode-workers",
        &decode,
    ]);
    let mut router = Process::start(&mut command);
    let address = router.announcement("listening on ");
    let client = Client { url: format!("http://{address}"), key: None };
    eventually("it was healthy", || client.is_healthy());

    let mut running = client.stream("/v1/completions", &Output::request(&prompt(0, 9), 300, None));
    running.next().unwrap();
    let stall = |number: u64| {
        let mut socket = TcpStream::connect(&address).unwrap();
        let head = format!("POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n{{");
        socket.write_all(&head.as_bytes()[..[0, 9, head.len()][number as usize % 3]]).unwrap();
        socket
    };
    let _stalled = Vec::from_iter((0..3 * DESCRIPTORS).map(stall));
    client.post(CHAT, &hello());
    assert_eq!(running.count(), 299);
}

#[test]
fn a_log_that_nobody_reads_loses_lines_and_holds_up_no_request() {
    let mut fleet = Fleet::plan(&fixture(TINY_V4), &["decode"], "--prefill 0");
    fleet.start("decode", "", &[]);
    let decode = fleet.listing("decode")["address"].as_str().unwrap().to_owned();
    let mut command = program("baton-router");
    command.args([
        "--port=0",
        "--log-level=debug",
        "--model",
        &fixture(TINY_V4),
        "--decode-workers",
        &decode,
    ]);
    let mut router = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let first_line = BufReader::new(router.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let client = Client { url: first_line.replace("listening on ", "http://"), key: None };

    let agent = ureq::builder().timeout(PATIENCE).build();
    let answered = (0..10_000)
        .take_while(|_| {
            agent
                .get(&format!("{}/v1/models", client.url))
                .call()
                .is_ok_and(|reply| reply.into_string().is_ok())
        })
        .count();
    let dropped =
        (answered == 10_000).then(|| client.metric("baton_log_lines_dropped_total", "router"));
    signal(router.id(), Signal::TERM);
    assert!(router.wait().unwrap().success() && dropped > Some(0.), "{answered}, {dropped:?}");
}

#[test]
fn products_of_a_requests_lists_are_refused_by_their_limits() {
    let server = Scripted::start(&fixture(AGENT), "");
    let refusal = |path, request: Value| {
        let (status, reply) = server.try_post(path, &request);
        assert_eq!(status, 400, "{reply}");
        reply["error"]["message"].as_str().unwrap().to_owned()
    };
    let many_choices = json!({"prompt": vec![5; 200_000], "n": 128});
    assert!(refusal("/v1/completions", many_choices).contains("the prompts of all choices"));
    let call =
        json!({"function": {"name": "f", "arguments": json!({"a": vec![0; 300_000]}).to_string()}});
    let calls = json!({"messages": [{"role": "assistant", "tool_calls": [call, call]}]});
    assert!(refusal(CHAT, calls).contains("500000 JSON values"));
    let results = json!({"messages": vec![json!({"role": "tool", "content": ""}); 1025]});
    assert!(refusal(CHAT, results).contains("1024 calls or results"));

    let reference = |name| json!({"$ref": format!("#/$defs/{name}")});
    let parameters = json!({
        "properties": Value::from_iter((0..800).map(|at| (format!("p{at}"), reference("many")))),
        "$defs": {"many": {"anyOf": vec![reference("large"); 127]}, "large": {"enum": Vec::from_iter(0..4000)}},
    });
    let mut request = hello();
    request["tools"] =
        json!([{"function": {"name": "f", "strict": true, "parameters": parameters}}]);
    assert!(refusal(CHAT, request).contains("cannot be enforced"));
    let mut request = hello();
    let patterns = Value::from_iter((0..1000).map(|at| (format!("^p{at}$"), json!({}))));
    request["response_format"] =
        json!({"type": "json_schema", "json_schema": {"schema": {"patternProperties": patterns}}});
    assert!(refusal(CHAT, request).contains("64 patternProperties"));
}
