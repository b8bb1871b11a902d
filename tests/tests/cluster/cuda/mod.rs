//! `--device cuda`, on the emulated GPUs.

mod faults;
mod instruments;
mod layouts;
mod memory;
mod overlap;
mod v41;

use baton_tests::*;
use serde_json::Value;

use crate::caching::Scene;

const CUDA: &str = "--device cuda --cache-tokens 8192 --max-running 16";

fn up(model: &str, flags: &str) -> Cluster {
    Cluster::up(&fixture(model), &format!("{CUDA} {flags}"))
}

fn refusal(flags: &str, variables: &[(&str, &str)]) -> String {
    let state = tempfile::tempdir().unwrap();
    let mut command = program("baton");
    command.args(["up", "--port=0", "--model", &fixture(TINY_V4), "--state-dir"]).arg(state.path());
    complaint(command.args(flags.split(' ')).envs(variables.iter().copied()))
}

/// Greedy and sampled, around the ends of a group, a block of attention and a page.
fn requests() -> Vec<Value> {
    crate::invariance::requests([1, 2, 3, 4, 5, 6, 9, 11, 62, 126], 6)
}

fn replies_at_once(cluster: &Cluster) -> Vec<Output> {
    let replies = at_once(requests(), |request| cluster.complete(&request));
    assert_eq!(cluster.audit()["matched"], replies.len() - 1);
    assert_eq!(cluster.metric("baton_checksum_failures_total", ""), 0.);
    replies
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn v4_in_nvfp4_stays_near_its_goldens() {
    check_near_goldens(&up("dsv4-tiny-nvfp4", ""), "dsv4-tiny-nvfp4");
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn glm_stays_near_its_goldens_and_decodes_in_graphs() {
    let cluster = up(TINY_GLM, "");
    check_near_goldens(&cluster, TINY_GLM);
    let decode = |name| cluster.metric(name, "decode");
    assert!(decode("baton_graph_launches_total") >= decode("baton_steps_total"));
    assert!(cluster.workers().iter().all(|worker| worker["device"] == "cuda"));
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn qwen3_and_glm_in_nvfp4_stay_near_their_goldens() {
    // Rounding flips one choice too many in `glm5-tiny-ct`, as docs/models.md says.
    for model in ["qwen3-tiny", "qwen3-moe-tiny", "glm5-tiny-nvfp4"] {
        check_near_goldens(&up(model, "--skip-self-test true"), model);
    }
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn with_f32_caches_qwen3_and_glm_in_nvfp4_give_their_goldens() {
    for model in MORE_MODELS {
        check_goldens(&up(model, "--cache-dtype f32 --skip-self-test true"), model);
    }
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn two_ranks_stay_near_the_goldens_on_gpus_of_their_own() {
    for model in [TINY_V4, TINY_GLM] {
        let cluster = up(model, "--tp 2");
        check_near_goldens(&cluster, model);
        let gpus = [0, 1].map(|at| {
            cluster.get("/server_info")["workers"][at]["settings"]["cards"]["value"].take()
        });
        assert_eq!(gpus, ["0,1", "2,3"]);
    }
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_reply_has_the_same_bits_alone_as_in_a_crowd_of_rooms() {
    for (model, flags) in [
        (TINY_V4, "--tp 2 --cache-dtype fp8 --index-dtype fp8"),
        ("dsv4-tiny-native", "--block-scaled-mma"),
        ("glm52-tiny-bf16", ""),
    ] {
        let cluster = up(model, &format!("{flags} --prefill 0"));
        let alone = Vec::from_iter(requests().iter().map(|request| cluster.complete(request)));
        assert_eq!(
            replies_at_once(&up(model, &format!("{flags} --chunk-tokens 37"))),
            alone,
            "{model}"
        );
    }
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn pages_written_straight_to_a_gpu_give_the_bits_of_staged_ones() {
    let [staged, direct] = [("auto", "0"), ("on", "1")].map(|(mode, exposed)| {
        let flags = format!("{CUDA} --tp 2 --gpudirect {mode}");
        let cluster = Cluster::up_with(&fixture(AGENT), &flags, &[("EMULATED_GPUDIRECT", exposed)]);
        let kernels = cluster.get("/server_info")["workers"][1]["kernels"].to_string();
        assert_eq!(kernels.contains("staged"), mode == "auto", "{kernels}");
        replies_at_once(&cluster)
    });
    assert_eq!(direct, staged);
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn speculation_changes_no_bit() {
    crate::speculation::check(TINY_V4, CUDA, 2, 30);
    crate::speculation::check_dspark(DSPARK, &format!("{CUDA} --tp 2 --prefill 0"), 2, 30);
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn dspark_stays_near_its_golden_drafts() {
    let cases =
        crate::drafters::draft_cases(DSPARK).into_iter().filter(|case| case.prompt_ids.len() < 130);
    let near = at_once(cases.step_by(2), |case| {
        let (draft, confidences) = case.trace("--device cuda");
        draft == case.draft_ids && case.distance(&confidences) < 0.15
    });
    assert!(near.iter().filter(|&&is_near| is_near).count() * 3 >= near.len() * 2, "{near:?}");
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_forced_pass_has_the_bits_of_the_decode_steps() {
    let cluster = up(TINY_V4, "--tp 2 --spot-check 1");
    let tokens = prompt(0, 5);
    let reply = cluster.complete(&Output::request(&tokens, 6, Some(1)));
    assert_eq!(cluster.score_reply(&tokens, &reply.tokens, 5), reply.logprobs);
    let labels = "kind=\"spot_check\",outcome=\"match\"";
    eventually("both matched", || cluster.metric("baton_verifications_total", labels) == 2.);
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn every_tier_gives_the_cold_bits_on_two_gpus() {
    let scene = |tier| {
        Scene::new(&fixture(AGENT), 257, &format!("--device cuda --tp 2 --{tier}-cache-mb 64"))
    };
    scene("host").check_host_tier();
    scene("disk").check_disk_tier();
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_llama_gives_its_golden_tokens_through_a_room() {
    let cluster = Cluster::up(SMOLLM2, "--device cuda --cache-tokens 512 --max-running 1");
    let case =
        golden_cases("smollm2-135m").into_iter().min_by_key(|case| case.prompt_ids.len()).unwrap();
    let output = cluster.complete(&Output::request(&case.prompt_ids, 2, None));
    assert_eq!(output.tokens, case.output_ids[..2]);
    assert!((output.logprobs[1][0].1 - case.steps[1].top_logprobs[0]).abs() < 0.15);
    assert_eq!(cluster.audit()["matched"], 1);
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_gpu_without_fp8_instructions_rounds_its_cache_to_the_same_bits() {
    let flags = format!("{CUDA} --prefill 0 --cache-dtype fp8 --index-dtype fp8");
    let [ampere, blackwell] = ["80", "120"].map(|architecture| {
        let variables = [("EMULATED_ARCH", architecture)];
        let cluster = Cluster::up_with(&fixture("dsv4-tiny-native"), &flags, &variables);
        let kernels = cluster.get("/server_info")["workers"][0]["kernels"].to_string();
        assert!(kernels.contains(&format!("sm_{architecture}")), "{kernels}");
        cluster.complete(&Output::request(&prompt(0, 40), 4, Some(1)))
    });
    assert_eq!(ampere, blackwell);
}
