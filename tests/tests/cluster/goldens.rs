//! Baton against `transformers`, through three processes.

use baton_tests::*;
use serde_json::json;

#[test]
fn smollm2_gives_the_golden_prompts_tokens_and_text() {
    let cluster = Cluster::up(SMOLLM2, "--cache-dtype f32");
    let cases = golden_cases("smollm2-135m");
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
        case.check(&cluster.complete(&Output::cold(&Output::request(
            &case.prompt_ids,
            case.steps.len(),
            None,
        ))))
    });
    println!("largest difference: {:e}", differences.into_iter().fold(0., f64::max));

    assert_eq!(cluster.audit()["matched"], 2 * cases.len());
    assert_eq!(cluster.metric("baton_local_prefills_total", ""), 0.);
    assert!(cluster.workers().iter().all(|w| w["transport"] == "ucx/sysv"));
}

#[test]
fn with_f32_caches_each_tiny_model_gives_its_golden_tokens_and_logprobs() {
    for model in TINY_MODELS.into_iter().chain(MORE_MODELS).chain([V41]) {
        check_goldens(&Cluster::up(&fixture(model), "--cache-dtype f32"), model);
    }
}

#[test]
fn with_bf16_caches_each_tiny_model_stays_near_its_goldens() {
    for model in TINY_MODELS.into_iter().chain(MORE_MODELS).chain([V41]) {
        check_near_goldens(&Cluster::up(&fixture(model), ""), model);
    }
}

/// GLM-5.2's eight experts do not divide over its three ranks.
#[test]
fn split_over_ranks_each_model_gives_its_f32_goldens() {
    let tiny = TINY_MODELS
        .map(|model| (model, fixture(model), if model.starts_with("glm52") { 3 } else { 2 }));
    for (model, path, ranks) in tiny.into_iter().chain([("smollm2-135m", SMOLLM2.into(), 3)]) {
        let cluster = Cluster::up(&path, &format!("--cache-dtype f32 --tp {ranks}"));
        let differences = at_once(golden_cases(model), |case| {
            case.check(&cluster.complete(&Output::request(
                &case.prompt_ids,
                case.steps.len(),
                None,
            )))
        });
        println!(
            "{model} at --tp {ranks}: largest difference {:e}",
            differences.into_iter().fold(0., f64::max)
        );
        assert_eq!(cluster.metric("baton_local_prefills_total", "room_failed"), 0.);
        assert!(cluster.audit()["matched"].as_u64() > Some(0));
    }
}
