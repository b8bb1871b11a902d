//! Real clients, which `make test-clients` installs.

use std::{fs, process::Command};

use baton_tests::*;
use serde_json::{Value, json};

fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{}", text.concat());
    text[0].clone()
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
    let model =
        json!({"tool_call": true, "reasoning": true, "limit": {"context": 65536, "output": 8192}});
    let options = json!({"baseURL": format!("{}/v1", cluster.url), "apiKey": "none"});
    let settings = json!({
        "autoupdate": false,
        "share": "disabled",
        "enabled_providers": ["baton"],
        "model": "baton/tiny",
        "provider": {"baton": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"tiny": model}}},
    });
    fs::write(config.join("opencode.json"), settings.to_string()).unwrap();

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
        .env("npm_config_offline", "true");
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
