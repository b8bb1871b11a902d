//! Real clients, which `make test-clients` installs.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use baton_tests::*;
use serde_json::{Value, json};

use crate::histories::dsml_call;

fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{}", text.concat());
    text[0].clone()
}

/// All the settings that an agent is given.
fn connect(agent: &str, server: &Client) -> String {
    succeeds(program("baton").args(["connect", agent, "--api-key=sesame", "--url", &server.url]))
}

#[test]
#[ignore = "needs the clients that `make test-clients` installs"]
fn the_sdks_run_a_tool_loop_on_all_three_apis() {
    let cluster = Cluster::up(&fixture(AGENT), "--api-key sesame --served-model-name tiny");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/tool_loops.py");
    succeeds(Command::new(programs().with_file_name("venv/bin/python")).args([
        script,
        &cluster.url,
        "sesame",
    ]));
}

#[test]
#[ignore = "needs the clients that `make test-clients` installs"]
fn opencode_runs_the_call_and_finishes() {
    let cluster = Cluster::up(&fixture(AGENT), "--served-model-name tiny");
    let installed = programs().with_file_name("opencode");
    let home = tempfile::tempdir().unwrap();
    let project = home.path().join("project");
    let config = home.path().join(".config/opencode");
    for folder in [&project, &config] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(project.join("landmark.txt"), "").unwrap();
    // It would otherwise download its plugin package at start.
    for name in ["node_modules", "package.json", "package-lock.json"] {
        std::os::unix::fs::symlink(installed.join(name), config.join(name)).unwrap();
    }
    fs::write(config.join("opencode.json"), connect("opencode", &cluster)).unwrap();

    let mut opencode = Command::new("timeout");
    opencode
        .arg(PATIENCE.as_secs().to_string())
        .arg(installed.join("node_modules/opencode-linux-x64/bin/opencode"));
    opencode.args(["run", "--format=json", "list", "the", "files"]).current_dir(&project);
    opencode.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", home.path());
    let switches = [
        "PURE",
        "DISABLE_AUTOUPDATE",
        "DISABLE_MODELS_FETCH",
        "DISABLE_LSP_DOWNLOAD",
        "DISABLE_DEFAULT_PLUGINS",
    ];
    opencode
        .envs(switches.map(|name| (format!("OPENCODE_{name}"), "1")))
        .env("npm_config_offline", "true")
        .env("OPENCODE_CONFIG_CONTENT", r#"{"enabled_providers": ["baton"], "share": "disabled"}"#);
    let output = succeeds(&mut opencode);
    let parts: Vec<Value> =
        output.lines().map(|line| line.parse::<Value>().unwrap()["part"].take()).collect();
    let listing =
        parts.iter().find(|part| part["tool"] == "bash").map(|part| &part["state"]["output"]);
    assert!(
        listing.is_some_and(|listing| listing.to_string().contains("landmark.txt")),
        "{output}"
    );
    assert!(parts.iter().any(|part| part["text"] == "All done."), "{output}");
}

const PICTURE: &[u8] = include_bytes!("../../clients/dot.png");

/// An agent from `target/clients` in a project of its own, with a home that has no settings.
fn agent(binary: &str, home: &Path) -> Command {
    let project = home.join("project");
    fs::create_dir_all(&project).unwrap();
    fs::write(project.join("landmark.txt"), "").unwrap();
    fs::write(project.join("dot.png"), PICTURE).unwrap();
    let mut command = Command::new("timeout");
    command
        .arg(PATIENCE.as_secs().to_string())
        .arg(programs().with_file_name("clients/node_modules").join(binary));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", home);
    // Whatever it sends to any other host goes to a port on which nothing listens.
    command.envs([
        ("HTTPS_PROXY", "http://127.0.0.1:1"),
        ("HTTP_PROXY", "http://127.0.0.1:1"),
        ("NO_PROXY", "127.0.0.1"),
    ]);
    command.current_dir(project).stdin(Stdio::null());
    command
}

/// A model that makes each of `calls` in turn, and then says that it is done.
fn take_turns(server: &Scripted, calls: Vec<String>, delay: Duration) {
    server.follow(move |prompt| {
        let results = prompt.matches("<tool_result>").count();
        let text = calls.get(results).map_or("</think>All done.", String::as_str);
        Line {
            delay: if results == 0 { delay } else { Duration::ZERO },
            ..Line::from(format!("Step {results}.{text}"))
        }
    });
}

#[track_caller]
fn check_has_seen(server: &Scripted, wanted: &[&str]) {
    let prompt = server.prompts().into_iter().max_by_key(String::len).unwrap();
    let turns = &prompt[prompt.find("<｜Assistant｜>").unwrap()..];
    assert!(wanted.iter().all(|text| turns.contains(text)) && !prompt.contains("iVBOR"), "{turns}");
}

#[test]
#[ignore = "needs the clients that `make test-clients` installs"]
fn codex_waits_out_a_queue_runs_its_calls_and_goes_on_after_an_image() {
    const IDLE_SECONDS: u64 = 7;
    let server = Scripted::start(&fixture(AGENT), "--api-key sesame");
    let home = tempfile::tempdir().unwrap();
    fs::create_dir(home.path().join(".codex")).unwrap();
    fs::write(home.path().join(".codex/config.toml"), connect("codex", &server)).unwrap();
    let codex = |arguments: &[&str]| {
        let mut command = agent("@openai/codex/bin/codex.js", home.path());
        command
            .args(["exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"])
            .args(arguments);
        // These only make it less patient and less talkative.
        for setting in [
            "analytics.enabled=false",
            &format!("model_providers.baton.stream_idle_timeout_ms={IDLE_SECONDS}000"),
            "model_providers.baton.stream_max_retries=0",
        ] {
            command.args(["--config", setting]);
        }
        command
    };

    let calls =
        vec![dsml_call("exec_command", "cmd", "ls"), dsml_call("view_image", "path", "dot.png")];
    take_turns(&server, calls, Duration::from_secs(2 * IDLE_SECONDS));
    assert!(succeeds(&mut codex(&["list the files"])).contains("All done."));
    check_has_seen(&server, &["<think>Step 0.</think>", "landmark.txt", "[image left out"]);
    for more in [&["--image=dot.png", "and this?"][..], &["say hello"]] {
        assert!(succeeds(codex(&["resume", "--last"]).args(more)).contains("All done."));
    }
}

#[test]
#[ignore = "needs the clients that `make test-clients` installs"]
fn claude_code_runs_its_calls_and_goes_on_after_an_image() {
    let server = Scripted::start(&fixture(AGENT), "--api-key sesame");
    let exports = connect("claude-code", &server);
    let shell =
        succeeds(Command::new("sh").env_clear().args(["-c", &(exports + "/usr/bin/env -u PWD")]));
    let home = tempfile::tempdir().unwrap();
    let claude = |arguments: &[&str]| {
        let mut command = agent("@anthropic-ai/claude-code-linux-x64/claude", home.path());
        command.args(["--allowedTools=Bash(ls),Read", "--print"]).args(arguments);
        command.envs(shell.lines().filter_map(|line| line.split_once('=')));
        command
    };
    let picture = home.path().join("project/dot.png");
    let calls = vec![
        dsml_call("Bash", "command", "ls"),
        dsml_call("Read", "file_path", picture.to_str().unwrap()),
    ];
    take_turns(&server, calls, Duration::ZERO);
    assert!(succeeds(&mut claude(&["list the files"])).contains("All done."));
    check_has_seen(&server, &["<think>Step 0.</think>", "landmark.txt", "[image left out"]);
    assert!(succeeds(&mut claude(&["--continue", "say hello"])).contains("All done."));
}

#[test]
#[ignore = "needs the clients that `make test-clients` installs"]
fn the_ai_sdk_runs_a_tool_loop_and_sends_the_reasoning_back_with_each_provider() {
    let server = Scripted::start(&fixture(AGENT), "--served-model-name tiny");
    take_turns(&server, vec![dsml_call("read_file", "path", "a.txt")], Duration::ZERO);
    // Node looks for packages beside the script.
    let script = programs().with_file_name("clients/ai_sdk.mjs");
    fs::write(&script, include_str!("../../clients/ai_sdk.mjs")).unwrap();
    for provider in ["anthropic", "responses", "compatible"] {
        let output = succeeds(Command::new("node").arg(&script).args([&server.url, provider]));
        assert_eq!(output.trim(), "All done.", "{provider}");
        let prompt = server.prompts().pop().unwrap();
        assert!(
            prompt.contains("<think>Step 0.</think>") && prompt.contains("a note in a.txt"),
            "{provider}: {prompt}"
        );
    }
}

#[test]
#[ignore = "needs the clients that `make test-clients` installs"]
fn lm_eval_scores_choices_and_perplexity_as_the_completions_route_does() {
    let cluster = Cluster::up(&fixture(AGENT), "--served-model-name tiny");
    let results = tempfile::tempdir().unwrap();
    let model = format!(
        "model=tiny,base_url={}/v1/completions,tokenizer_backend=remote,max_length=512",
        cluster.url
    );
    let mut lm_eval = Command::new(programs().with_file_name("lm-eval/bin/lm_eval"));
    lm_eval.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/clients/lm_eval"));
    lm_eval.args(["--model", "local-completions", "--model_args", &model, "--batch_size", "2"]);
    lm_eval.args(["--include_path", ".", "--tasks", "choices,perplexity", "--log_samples"]);
    lm_eval.arg("--output_path").arg(results.path()).env("HF_HOME", results.path());
    let table = succeeds(lm_eval.envs([("HF_HUB_OFFLINE", "1"), ("HF_DATASETS_OFFLINE", "1")]));
    assert!(table.contains("|acc ") && table.contains("word_perplexity"), "{table}");

    let files = fs::read_dir(results.path().join("tiny")).unwrap().map(|file| file.unwrap().path());
    let samples = files.into_iter().find(|path| path.to_str().unwrap().contains("samples_choices"));
    let samples = fs::read_to_string(samples.unwrap()).unwrap();
    let sample: Value = samples.lines().next().unwrap().parse().unwrap();
    let score = |text: String| {
        let body = json!({"prompt": text, "max_tokens": 0, "echo": true, "logprobs": 0, "add_special_tokens": false});
        let all =
            cluster.post("/v1/completions", &body)["choices"][0]["logprobs"]["token_logprobs"]
                .take();
        all.as_array().unwrap().iter().filter_map(Value::as_f64).sum::<f64>()
    };
    let [question, choice] =
        [&sample["doc"]["question"], &sample["doc"]["choices"][0]].map(|own| own.as_str().unwrap());
    let found: f64 = sample["filtered_resps"][0][0].as_str().unwrap().parse().unwrap();
    assert!(
        (found - (score(format!("{question} {choice}")) - score(question.into()))).abs() < 1e-6
    );
}
