//! `echo` and `prompt_logprobs`.

use baton_tests::*;
use serde_json::{Value, json};

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

/// Gives the largest difference from `transformers`.
fn check_prompt_logprobs(client: &Client, model: &str) -> f64 {
    let golden = std::fs::read_to_string(format!("{}/prompt_logprobs.json", fixture(model)));
    let golden: Value = golden.unwrap().parse().unwrap();
    let cases = list(&golden["cases"]);
    let prompts = Vec::from_iter(cases.iter().map(|case| &case["prompt_ids"]));
    let request = json!({"prompt": prompts, "max_tokens": 0, "echo": true, "logprobs": 1});
    let cold = client.post(COMPLETIONS, &request);
    assert_eq!(client.post(COMPLETIONS, &request)["choices"], cold["choices"], "when cached");
    let mut largest = 0f64;
    for (case, choice) in cases.iter().zip(list(&cold["choices"])) {
        let found = list(&choice["logprobs"]["token_logprobs"]);
        let wanted = list(&case["logprobs"]);
        assert!(found[0].is_null() && found.len() == 1 + wanted.len(), "{model}");
        for (found, wanted) in found[1..].iter().zip(wanted) {
            largest = largest.max((found.as_f64().unwrap() - wanted.as_f64().unwrap()).abs());
        }
    }
    assert!(largest <= 1e-3, "{model}: {largest}");
    largest
}

#[test]
fn prompt_logprobs_are_those_of_transformers_whether_cached_or_not() {
    for model in [TINY_V4, "dsv4-tiny-native", TINY_GLM] {
        let cluster = Cluster::up(&fixture(model), "--cache-dtype f32 --chunk-tokens 100");
        println!("{model}: {:e}", check_prompt_logprobs(&cluster, model));
    }
}

#[test]
fn a_reply_that_is_sent_back_as_a_prompt_has_its_own_logprobs_in_every_shape() {
    let cluster = Cluster::up(&fixture(TINY_V4), "--max-running 4");
    let tokens = prompt(0, 150);
    let reply = cluster.complete(&Output::request(&tokens, 20, Some(3)));
    let mut request = Output::request(&[&tokens[..], &reply.tokens].concat(), 3, None);
    let plain = cluster.post(COMPLETIONS, &request)["choices"][0].take();
    request["echo"] = true.into();
    request["prompt_logprobs"] = 0.into();
    let whole = cluster.post(COMPLETIONS, &request)["choices"][0].take();
    assert_eq!(whole["token_ids"], plain["token_ids"]);
    let spelt = cluster.post("/detokenize", &json!({"tokens": request["prompt"]}))["prompt"].take();
    assert_eq!(whole["text"], [spelt.as_str().unwrap(), plain["text"].as_str().unwrap()].concat());

    let listed = list(&whole["prompt_logprobs"]);
    assert!(
        listed.len() == 170
            && listed[0].is_null()
            && whole["logprobs"]["top_logprobs"][0].is_null()
    );
    for (at, (token, top)) in (150..).zip(reply.tokens.iter().zip(&reply.logprobs)) {
        let echoed = whole["logprobs"]["top_logprobs"][at].as_object().unwrap();
        assert_eq!(Vec::from_iter(echoed.values()), Vec::from_iter(top.iter().map(|own| &own.1)));
        let place = top.iter().position(|own| own.0 == *token).unwrap();
        let own = &listed[at][token.to_string()];
        assert!(own["logprob"] == top[place].1 && listed[at].as_object().unwrap().len() == 1);
        assert_eq!(own["rank"].as_u64().unwrap().min(6), place as u64 + 1);
    }

    let events = Vec::from_iter(cluster.stream(COMPLETIONS, &request));
    for name in ["tokens", "token_logprobs", "text_offset"] {
        let parts = events.iter().flat_map(|event| list(&event["choices"][0]["logprobs"][name]));
        assert_eq!(Value::from_iter(parts.cloned()), whole["logprobs"][name], "{name}");
    }

    let chat = json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "prompt_logprobs": 2});
    let reply = cluster.post("/v1/chat/completions", &chat);
    assert_eq!(list(&reply["prompt_logprobs"]).len(), reply["usage"]["prompt_tokens"]);
    let alone = json!({"prompt": [[30]], "max_tokens": 0, "echo": true, "logprobs": 0});
    let reply = cluster.post(COMPLETIONS, &alone);
    assert_eq!(reply["choices"][0]["logprobs"]["token_logprobs"], json!([null]));
    assert_eq!(reply["usage"]["completion_tokens"], 0);
    assert!(cluster.get("/tokenizer_info")["eos_token"].is_string());

    let steps = cluster.metric("baton_steps_total", "");
    let huge = json!({"prompt": prompt(0, 2000), "n": 128, "max_tokens": 1, "prompt_logprobs": 20});
    assert_eq!(cluster.try_post(COMPLETIONS, &huge).0, 400);
    assert_eq!(cluster.metric("baton_steps_total", ""), steps, "it is refused before any work");
}
