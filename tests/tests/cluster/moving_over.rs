//! What someone who comes from SGLang or vLLM tries first.

use baton_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

#[test]
fn health_generate_computes_one_token_a_second_however_often_it_is_asked() {
    let cluster = Cluster::up(&fixture(AGENT), "--prefill 0");
    let began = std::time::Instant::now();
    at_once(0..64, |_| assert_eq!(cluster.send("/health_generate", None).status(), 200));
    let tokens = cluster.metric("baton_computed_tokens_total", "");
    assert!((1.0..=1.0 + began.elapsed().as_secs_f64()).contains(&tokens), "{tokens} tokens");
}

#[test]
fn sglangs_routes_answer_and_generate_gives_what_completions_does() {
    let cluster = Cluster::up(&fixture(AGENT), "--max-context 4096");
    for path in
        ["/health_generate", "/ping", "/liveness", "/readiness", "/version", "/get_model_info"]
    {
        assert_eq!(cluster.send(path, None).status(), 200, "{path}");
    }
    assert_eq!(cluster.get("/get_server_info")["context_length"], 4096);

    let plain = json!({"prompt": "say hello", "max_tokens": 9, "seed": 3, "ignore_eos": true, "return_token_ids": true});
    let wanted = cluster.post("/v1/completions", &plain)["choices"][0].take();
    let parameters = json!({"max_new_tokens": 9, "sampling_seed": 3, "ignore_eos": true});
    let body = |field: &str, prompt: &Value| json!({field: prompt, "sampling_params": parameters, "lora_path": null, "return_logprob": false});
    let by_text = body("text", &plain["prompt"]);
    let streamed = cluster.stream("/generate", &by_text).last().unwrap();
    let by_ids = cluster.post("/generate", &body("input_ids", &wanted["prompt_token_ids"]));
    let batch = cluster.post("/generate", &body("text", &json!(["other", plain["prompt"]])));
    for reply in [&streamed, &by_ids, &batch[1]] {
        assert_eq!([&reply["text"], &reply["output_ids"]], [&wanted["text"], &wanted["token_ids"]]);
        assert_eq!(reply["meta_info"]["finish_reason"], json!({"type": "length", "length": 9}));
    }
    let (status, refusal) =
        cluster.try_post("/generate", &json!({"text": "a", "sampling_params": {"regex": "a"}}));
    assert_eq!((status, &refusal["error"]["param"]), (400, &json!("regex")));
}

#[test]
fn their_flags_are_answered_with_batons() {
    for (flag, advice) in [
        ("--max-model-len=9", "use --max-context"),
        ("--gpu-memory-utilization 0.9", "use --cache-tokens"),
        ("--chunked-prefill-size 9", "use --chunk-tokens"),
        ("--max_num_seqs 9", "use --max-running"),
        ("--reasoning-parser x", "none is needed"),
    ] {
        let (code, text) = try_baton(&format!("doctor {flag}"));
        assert!(code == 2 && text.contains(advice), "{text}");
    }
}

#[test]
fn an_alias_names_the_model_and_a_least_effort_beats_a_clients() {
    let flags = "--model-aliases gpt,claude-* --min-reasoning-effort max";
    let server = Scripted::start(&fixture(AGENT), flags);
    let ask = |model: &str, effort: &str| {
        let messages = json!([{"role": "user", "content": "hi"}]);
        server.try_post(
            "/tokenize",
            &json!({"model": model, "messages": messages, "reasoning_effort": effort}),
        )
    };
    assert_eq!(ask("claude-opus-5", "low"), ask("gpt", "max"));
    assert!(ask("gpt", "none").1["count"].as_u64().unwrap() < 20);
    assert!(ask("gpt", "high").1["count"].as_u64().unwrap() > 20);
    assert_eq!(ask("gpt-6", "max").0, 404);
}

#[test]
fn the_status_is_degraded_while_the_only_prefill_worker_is_frozen() {
    let cluster = Cluster::up(&fixture(TINY_V4), "");
    let status = || try_baton(&format!("status --url {}", cluster.url));
    let prefill = cluster.pid_of("prefill-0");
    assert_eq!(status().0, 0);
    signal(prefill, Signal::STOP);
    eventually("it is degraded", || {
        let (code, text) = status();
        code == 1 && text.contains("degraded: no prefill worker is ready")
    });
    signal(prefill, Signal::CONT);
    eventually("it serves", || status().0 == 0);
    assert!(cluster.get("/status")["events"].to_string().contains("prefill-0"));
}
