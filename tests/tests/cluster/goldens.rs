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
    assert!(cluster.workers().iter().all(|w| w["transport"] == "ucx/sysv"));
}

#[test]
fn with_f32_caches_each_tiny_model_gives_its_golden_tokens_and_logprobs() {
    for model in TINY_MODELS {
        let (cluster, cases) =
            (Cluster::up(&fixture(model), "--cache-dtype f32"), golden_cases(model));
        let differences = at_once(&cases, |case| {
            case.check(&cluster.complete(&Output::request(
                &case.prompt_ids,
                case.steps.len(),
                None,
            )))
        });
        println!("{model}: largest difference {:e}", differences.into_iter().fold(0., f64::max));
        assert_eq!(
            cluster.audit()["matched"],
            cases.iter().filter(|c| c.prompt_ids.len() > 1).count()
        );
    }
}

/// Rounding flips some top-k choices, so this follows the golden tokens and bounds the median.
#[test]
fn with_bf16_caches_each_tiny_model_stays_near_its_goldens() {
    for model in TINY_MODELS {
        let cluster = Cluster::up(&fixture(model), "");
        let steps = at_once(golden_cases(model), |case| {
            let forced = |(at, step): (usize, &Step)| {
                let mut request = Output::request(
                    &[&case.prompt_ids[..], &case.output_ids[..at]].concat(),
                    1,
                    None,
                );
                request["logprobs"] = 20.into();
                let output = cluster.complete(&request);
                let found =
                    |id| output.logprobs[0].iter().find(|(token, _)| token == id).map(|top| top.1);
                let pairs = step.top_ids.iter().zip(&step.top_logprobs);
                let moved = pairs
                    .map(|(id, wanted)| found(id).map_or(f64::MAX, |found| (found - wanted).abs()));
                (moved.fold(0., f64::max), output.tokens[0] == step.top_ids[0])
            };
            case.steps.iter().enumerate().map(forced).collect::<Vec<_>>()
        });
        let mut steps = steps.concat();
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (median, same) = (steps[steps.len() / 2].0, steps.iter().filter(|step| step.1).count());
        println!("{model}: median {median:.3}, the same token in {same} of {} steps", steps.len());
        assert!(median <= 0.15 && same * 10 >= steps.len() * 9, "{model}: {median}, {same}");
    }
}
