//! Real and damaged checkpoints, and the commands that look inside them.

use std::fs;

use baton_tests::*;
use serde_json::{Value, json};

type Tensors = Vec<(String, &'static str, Vec<u64>)>;

/// The headers of a DeepSeek-V4-Flash release, one layer to a shard.
pub fn flash(nvfp4: bool) -> Checkpoint {
    let config: Value =
        serde_json::from_str(include_str!("../../fixtures/shapes/dsv4-flash/config.json")).unwrap();
    let head = |at: &str| -> Tensors {
        let parts = [("norm.weight", "BF16", vec![4096]), ("hc_head_fn", "F32", vec![4, 16384])];
        let parts = parts
            .into_iter()
            .chain([("hc_head_base", "F32", vec![4]), ("hc_head_scale", "F32", vec![1])]);
        parts.map(|(name, dtype, shape)| (format!("{at}{name}"), dtype, shape)).collect()
    };
    let ends =
        ["embed.weight", "head.weight"].map(|name| (name.into(), "BF16", vec![129280, 4096]));
    let mut shards = vec![[head(""), ends.into()].concat(), head("mtp.0.")];
    for layer in 0..44 {
        shards.push(flash_layer(layer, config["compress_ratios"][layer].as_u64().unwrap(), nvfp4));
    }
    Checkpoint::hollow(&config, &shards)
}

fn flash_layer(layer: usize, ratio: u64, nvfp4: bool) -> Tensors {
    let drafts = layer == 43;
    let mut tensors = Tensors::new();
    let at = if drafts { "mtp.0".into() } else { format!("layers.{layer}") };
    let mut add = |name: &str, dtype, shape: &[u64]| {
        tensors.push((format!("{at}.{name}"), dtype, shape.into()))
    };
    let unit = [("w1", 2048, 4096), ("w3", 2048, 4096), ("w2", 4096, 2048)];
    let mut fp8 =
        vec![("attn.wq_a", 1024, 4096), ("attn.wq_b", 32768, 1024), ("attn.wkv", 512, 4096)];
    fp8.extend([("attn.wo_a", 8192, 4096), ("attn.wo_b", 4096, 8192)]);
    let mut norms =
        vec![("attn_norm", 4096), ("ffn_norm", 4096), ("attn.q_norm", 1024), ("attn.kv_norm", 512)];
    let mut compressors = Vec::from_iter((ratio > 0).then_some(("attn", 512)));
    if ratio == 4 {
        fp8.push(("attn.indexer.wq_b", 8192, 1024));
        add("attn.indexer.weights_proj.weight", "BF16", &[64, 4096]);
        compressors.push(("attn.indexer", 128));
    }
    if drafts {
        fp8.extend([("e_proj", 4096, 4096), ("h_proj", 4096, 4096)]);
        norms.extend([("enorm", 4096), ("hnorm", 4096)]);
    }

    let shared =
        unit.map(|(name, rows, columns)| (format!("ffn.shared_experts.{name}"), rows, columns));
    for (name, rows, columns) in
        fp8.into_iter().map(|(name, r, c)| (name.into(), r, c)).chain(shared)
    {
        add(&format!("{name}.weight"), "F8_E4M3", &[rows, columns]);
        add(&format!("{name}.scale"), "F8_E8M0", &[rows / 128, columns / 128]);
    }
    for (name, width) in norms {
        add(&format!("{name}.weight"), "BF16", &[width]);
    }
    for (owner, width) in compressors {
        let wide = if ratio == 4 { 2 * width } else { width };
        add(&format!("{owner}.compressor.wkv.weight"), "BF16", &[wide, 4096]);
        add(&format!("{owner}.compressor.wgate.weight"), "BF16", &[wide, 4096]);
        add(&format!("{owner}.compressor.ape"), "F32", &[ratio, wide]);
        add(&format!("{owner}.compressor.norm.weight"), "BF16", &[width]);
    }
    for block in ["attn", "ffn"] {
        add(&format!("hc_{block}_fn"), "F32", &[24, 16384]);
        add(&format!("hc_{block}_base"), "F32", &[24]);
        add(&format!("hc_{block}_scale"), "F32", &[3]);
    }
    add("attn.attn_sink", "F32", &[64]);
    add("ffn.gate.weight", "BF16", &[256, 4096]);
    match layer {
        ..3 => add("ffn.gate.tid2eid", "I64", &[129280, 6]),
        _ => add("ffn.gate.bias", "F32", &[256]),
    }
    for (expert, (name, rows, columns)) in
        (0..256).flat_map(|expert| unit.map(|part| (expert, part)))
    {
        let mut add = |suffix, dtype, shape: &[u64]| {
            add(&format!("ffn.experts.{expert}.{name}.{suffix}"), dtype, shape)
        };
        if nvfp4 && !drafts {
            add("weight", "U8", &[rows, columns / 2]);
            add("weight_scale", "F8_E4M3", &[rows, columns / 16]);
            add("weight_scale_2", "F32", &[]);
            add("input_scale", "F32", &[]);
        } else {
            add("weight", "I8", &[rows, columns / 2]);
            add("scale", "F8_E8M0", &[rows, columns / 32]);
        }
    }
    tensors
}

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
    for (model, embedding) in
        [(TINY_V4, "embed.weight"), ("glm5-tiny-bf16", "model.embed_tokens.weight")]
    {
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
