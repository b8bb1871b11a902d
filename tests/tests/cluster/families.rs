//! Qwen3, and GLM in NVFP4, have all that the first families have.

use baton_tests::*;
use serde_json::json;

use crate::{caching::Scene, layouts::Traffic, templates::with_files};

#[test]
fn every_layout_batch_and_chunk_gives_the_same_bits_and_so_does_each_tier() {
    for model in MORE_MODELS.map(fixture) {
        let traffic = Traffic(&[2, 17, 65, 130], 6);
        traffic.compare(
            &model,
            "--sum-parts 2 --chunk-tokens 50",
            &["tp2 dp2", "pp2 tp2", "dp2 pp2"],
        );
        let request = Output::request(&prompt(0, 130), 6, Some(1));
        let [whole, chunked] = ["--prefill 0", "--chunk-tokens 7"]
            .map(|flags| Cluster::up(&model, flags).complete(&request));
        assert_eq!(whole, chunked, "{model}");
        Scene::new(&model, 129, "--disk-cache-mb 64").check_disk_tier();
    }
}

#[test]
fn a_qwen_reply_outlives_its_worker_and_one_under_a_grammar_replays() {
    let cluster = Cluster::up(&fixture("qwen3-moe-tiny"), "--decode 2 --capture-hours 1");
    let mut reply = EndlessReply::start(&cluster, &prompt(0, 40));
    reply.read(5);
    signal(cluster.pid_of(&cluster.busy_decode_worker()), rustix::process::Signal::KILL);
    reply.read_until("it moved", || cluster.metric("baton_failovers_total", "") > 0.0);
    reply.read(5);
    reply.check_against(&cluster);

    let schema = json!({"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"], "additionalProperties": false});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let messages = json!([{"role": "user", "content": "go"}]);
    let chat = json!({"messages": messages, "response_format": format, "reasoning_effort": "none"});
    let mut reply = cluster.post("/v1/chat/completions", &chat);
    let content = reply["choices"][0]["message"]["content"].take();
    assert!(content.as_str().unwrap().parse::<serde_json::Value>().unwrap()["sure"].is_boolean());
    let id = reply["id"].as_str().unwrap();
    request_line(cluster.state(), &id["chatcmpl-".len()..]);
    let replay =
        format!("replay {id} --url {} --state-dir {}", cluster.url, cluster.state().display());
    assert!(baton(&replay).contains("identical"));
}

/// Unlike GLM's, its prompt does not open the reasoning.
#[test]
fn a_qwen_that_opens_its_own_reasoning_has_it_kept_apart_from_its_call() {
    let template = r#"{{ tools | tojson }} <tool_call>{"name": ..., "arguments": ...}</tool_call>{{ messages[0].content }}{% if not enable_thinking %}<think></think>{% endif %}"#;
    let model = with_files("qwen3-tiny", &[("chat_template.jinja", template)]);
    let server = Scripted::start(model.path(), "");
    server.say("<think>\nHm.\n</think>\n\n<tool_call>\n{\"name\": \"ls\", \"arguments\": {}}\n</tool_call>");
    let tools =
        json!([{"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}]);
    let chat = json!({"messages": [{"role": "user", "content": "go"}], "tools": tools});
    let message = server.post("/v1/chat/completions", &chat)["choices"][0]["message"].take();
    assert_eq!(message["reasoning_content"].as_str().unwrap().trim(), "Hm.");
    assert_eq!(message["tool_calls"][0]["function"]["name"], "ls");
}

#[test]
fn a_format_that_baton_lacks_is_refused_by_its_name() {
    let compressed = |format| json!({"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": {}}});
    let mut rotated = compressed("nvfp4-pack-quantized");
    rotated["transform_config"] = json!({"config_groups": {}});
    for (config, name) in [
        (json!({"quant_method": "awq"}), "awq"),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}), "NVFP4_AWQ"),
        (compressed("pack-quantized"), "compressed-tensors pack-quantized"),
        (rotated, "with transforms"),
    ] {
        let model = Checkpoint::copy_of("glm5-tiny-ct").configure("quantization_config", config);
        for format in ["--load-format=auto", "--load-format=dummy"] {
            let line = complaint(program("baton").args(["inspect", model.path(), format]));
            assert!(line.contains(name), "{line}");
        }
    }
}
