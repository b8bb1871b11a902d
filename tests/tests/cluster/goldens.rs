//! Baton against `transformers`, through three processes.

use baton_tests::*;
use serde_json::json;

#[test]
fn smollm2_gives_the_golden_prompts_tokens_and_text() {
    let (cluster, cases) =
        (Cluster::up(SMOLLM2, "--cache-dtype f32"), golden_cases("smollm2-135m"));
    let differences = at_once(&cases, |case| {
        let chat = json!({
            "messages": case.messages, "temperature": 0, "max_tokens": 32, "return_token_ids": true,
        });
        let reply = cluster.post("/v1/chat/completions", &chat);
        assert_eq!(reply["prompt_token_ids"], json!(case.prompt_ids));
        assert_eq!(cluster.post("/tokenize", &chat)["tokens"], json!(case.prompt_ids));
        let choice = &reply["choices"][0];
        assert_eq!(choice["token_ids"], json!(case.output_ids));
        assert_eq!(choice["finish_reason"], json!(case.finish_reason));
        assert_eq!(choice["message"]["content"], case.output_text.trim_end_matches("<|im_end|>"));
        case.check(&cluster.complete(&Output::request(&case.prompt_ids, case.steps.len(), None)))
    });
    println!("largest difference: {:e}", differences.into_iter().fold(0., f64::max));

    assert_eq!(cluster.audit()["matched"], 2 * cases.len());
    assert_eq!(cluster.metric("baton_local_prefills_total", ""), 0.);
    assert!(cluster.workers().iter().all(|w| w["transport"].as_str().unwrap().starts_with("ucx/")));
}
