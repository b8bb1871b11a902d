//! Real and damaged checkpoints, and the commands that look inside them.

use std::fs;

use baton_tests::*;
use serde_json::{Value, json};

/// The exit code and the output of `baton` with these arguments, which are split at spaces.
fn outcome(arguments: &str) -> (i32, String) {
    let output = program("baton").args(arguments.split(' ')).output().unwrap();
    assert!(output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn the_flash_releases_pass_the_loaders_checks_and_have_their_published_sizes() {
    let native = flash(false);
    let nvfp4 = flash(true);
    let (_, text) = outcome(&format!("inspect {}", native.path()));
    println!("{text}");
    for figure in [
        "159,609,485,896 bytes in 69,187 tensors",
        "6,880 bytes",
        "5,636,096",
        "445,440",
        "recommended    --prefill-layout pp2 --decode-layout dp2",
    ] {
        assert!(text.contains(figure), "{figure} is not in:\n{text}");
    }
    let (_, text) = outcome(&format!(
        "inspect {} --json --cards 1 --cache-dtype fp8 --index-dtype fp8",
        nvfp4.path()
    ));
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(report["total_bytes"], 168_266_793_544u64);
    assert_eq!(
        (&report["bytes_per_token"], &report["fit"]["fits"]),
        (&json!(3850.25), &json!(false))
    );
    assert!(report["formats"]["NVFP4"].as_u64().unwrap() > 150_000_000_000);
}

#[test]
fn a_model_on_the_hub_is_inspected_without_its_weights_being_kept() {
    let home = tempfile::tempdir().unwrap();
    let mut inspect = program("baton");
    let output =
        inspect.args(["inspect", SMOLLM2]).env("HF_HUB_CACHE", home.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("269,030,016 bytes"), "{output:?}");
    let snapshots = home.path().join("models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots");
    let snapshot = fs::read_dir(snapshots).unwrap().next().unwrap().unwrap().path();
    assert!(snapshot.join("config.json").exists() && !snapshot.join("model.safetensors").exists());
}

#[test]
fn a_damaged_checkpoint_is_refused_by_the_name_of_its_file_or_tensor() {
    const SHARD: &str = "model-00002-of-00002.safetensors";
    const SCALE: &str = "layers.1.ffn.experts.2.w3.scale";
    const SINK: &str = "layers.3.attn.attn_sink";
    let copy = || Checkpoint::copy_of("dsv4-tiny-native");
    let truncated = copy();
    let incomplete = copy();
    let state = tempfile::tempdir().unwrap();
    fs::File::options()
        .write(true)
        .open(truncated.file(SHARD))
        .unwrap()
        .set_len(1_000_000)
        .unwrap();
    fs::remove_file(incomplete.file(SHARD)).unwrap();
    let rename = |header: &mut Value, _: &mut [u8]| {
        header["other"] = header.as_object_mut().unwrap().remove(SCALE).unwrap()
    };
    let refuses = |command: &str, checkpoint: &Checkpoint, words: [&str; 2]| {
        let mut baton = program("baton");
        let line = complaint(
            baton
                .args(command.split(' '))
                .arg(checkpoint.path())
                .env("BATON_STATE_DIR", state.path()),
        );
        assert!(words.iter().all(|word| line.contains(word)), "{line}");
    };
    for (checkpoint, words) in [
        (truncated, [SHARD, "truncated"]),
        (incomplete, [SHARD, "No such file"]),
        (copy().edit(SCALE, rename), [SCALE, "has no tensor"]),
        (copy().edit(SINK, |header, _| header[SINK]["shape"] = json!([2, 4])), [SINK, "[2, 4]"]),
        (copy().edit(SINK, |header, _| header[SINK]["dtype"] = "I32".into()), [SINK, "I32"]),
        (copy().configure("model_type", "deepseek_v3".into()), ["config.json", "deepseek_v3"]),
        (copy().configure("index_topk", 0.into()), ["config.json", "index_topk"]),
        (
            copy().configure("compress_ratios", json!([0, 2, 1, 1, 1])),
            ["config.json", "compress_ratios"],
        ),
    ] {
        refuses("up --port=0 --model", &checkpoint, words);
        refuses("inspect", &checkpoint, words);
    }
    let table = "layers.0.ffn.gate.tid2eid";
    refuses(
        "up --port=0 --model",
        &copy().edit(table, |_, bytes| bytes[0] = 6),
        [table, "expert 6"],
    );
}

#[test]
fn a_nan_fails_its_own_request_and_no_other_and_trace_finds_it() {
    for (model, embedding) in [(TINY_V4, "embed.weight"), (TINY_GLM, "model.embed_tokens.weight")] {
        // Token 7, which `prompt` never gives, gets a NaN in its embedding.
        let spoilt =
            Checkpoint::copy_of(model).edit(embedding, |_, bytes| bytes[7 * 256..][..2].fill(0xFF));
        let sound = Cluster::up(&fixture(model), "");
        let cluster = Cluster::up(spoilt.path(), "");
        at_once(0..12, |at| {
            let mut request = Output::request(&prompt(at, 300), 8, None);
            request["logit_bias"] = json!({"7": -100});
            if at % 2 == 0 {
                return assert_eq!(cluster.complete(&request), sound.complete(&request));
            }
            request["prompt"][at * 27] = 7.into();
            let (status, reply) = cluster.try_post("/v1/completions", &request);
            assert!(
                status == 500 && reply["error"]["message"].as_str().unwrap().contains("NaN"),
                "{reply}"
            );
        });
        cluster.settle();
        let (code, text) = outcome(&format!("trace {} --tokens 30,7,31", spoilt.path()));
        assert!(code == 1 && text.contains("first NaN or infinity is in the embedding"), "{text}");
    }
}

#[test]
fn trace_names_the_first_operation_at_which_two_runs_part() {
    let tokens = prompt(0, 300).iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    for (flags, verdict) in [
        ("--cache-dtype f32,bf16", "first part at layer 0's attention,"),
        ("--index-dtype bf16,fp8", "first part at layer 1's index choice,"),
        ("--device cpu,auto", "The runs agree"),
    ] {
        let (code, text) =
            outcome(&format!("trace {} --tokens {tokens} {flags}", fixture(TINY_V4)));
        assert!(code == 0 && text.contains(verdict), "{text}");
    }
}
