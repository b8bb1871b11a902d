//! A checkpoint with the headers of the real DeepSeek-V4-Flash, and no weights.

use serde_json::Value;

use crate::Checkpoint;

type Tensors = Vec<(String, &'static str, Vec<u64>)>;

/// The headers of a DeepSeek-V4-Flash release, one layer to a shard.
pub fn flash(nvfp4: bool) -> Checkpoint {
    let config: Value =
        serde_json::from_str(include_str!("../fixtures/shapes/dsv4-flash/config.json")).unwrap();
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
