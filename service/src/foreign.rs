//! The flags of SGLang and vLLM, and what to use in their place.

/// Their names, separated by spaces, and the advice.
#[rustfmt::skip]
pub const FOREIGN_FLAGS: &[(&str, &str)] = &[
    ("model-path", "use --model"),
    ("max-model-len context-length", "use --max-context"),
    ("gpu-memory-utilization mem-fraction-static max-total-tokens kv-cache-memory-bytes num-gpu-blocks-override", "use --cache-tokens, which by default takes the GPU's free memory"),
    ("chunked-prefill-size max-num-batched-tokens max-prefill-tokens", "use --chunk-tokens"),
    ("max-num-seqs max-running-requests", "use --max-running"),
    ("max-queued-requests", "use --max-queued"),
    ("tensor-parallel-size tp-size", "use --tp"),
    ("pipeline-parallel-size pp-size pp", "use --prefill-layout, such as pp4"),
    ("data-parallel-size dp-size dp enable-dp-attention", "use --decode-layout, such as dp4"),
    ("base-gpu-id", "use --cards"),
    ("kv-cache-dtype", "use --cache-dtype and --index-dtype"),
    ("speculative-algorithm speculative-config speculative-num-steps speculative-num-draft-tokens speculative-eagle-topk num-speculative-tokens", "use --speculate, which finds its own depth"),
    ("enable-hierarchical-cache hicache-ratio hicache-size swap-space kv-offloading-size", "use --host-cache-mb"),
    ("hicache-storage-backend", "use --disk-cache-mb"),
    ("disaggregation-mode kv-transfer-config pd-disaggregation", "use --prefill and --decode with `baton up`, or run baton-prefill and baton-decode"),
    ("disaggregation-ib-device", "set UCX_NET_DEVICES"),
    ("policy", "use --placement"),
    ("scheduling-policy schedule-policy enable-priority-scheduling", "none is needed: `priority` always counts, and --keys shares the cluster"),
    ("admin-api-key", "use --admin-key"),
    ("ssl-certfile ssl-keyfile", "use --tls-cert and --tls-key"),
    ("allowed-origins", "use --cors-origins"),
    ("otlp-traces-endpoint enable-trace", "use --otlp-endpoint"),
    ("watchdog-timeout", "use --stall-seconds"),
    ("default-chat-template-kwargs", "use --thinking and --reasoning-effort"),
    ("download-dir", "set HF_HOME"),
    ("log-requests enable-log-requests disable-log-requests", "none is needed: every request has a line, and --capture-hours keeps its tokens"),
    ("seed random-seed enable-deterministic-inference", "none is needed: a request's `seed` always gives the same reply"),
    ("reasoning-parser tool-call-parser enable-auto-tool-choice tokenizer-mode trust-remote-code quantization dtype", "none is needed: it follows from the checkpoint"),
    ("enable-prefix-caching enable-chunked-prefill enable-metrics enable-cache-report enable-prompt-tokens-details async-scheduling", "none is needed: it is always on"),
    ("disable-radix-cache no-enable-prefix-caching", "there is none: a request with a new `cache_salt` uses no cached page"),
    ("attention-backend moe-runner-backend grammar-backend disaggregation-transfer-backend disaggregation-bootstrap-port enable-expert-parallel ep-size page-size block-size enforce-eager disable-cuda-graph cuda-graph-max-bs compilation-config disable-custom-all-reduce", "none is needed: Baton has one way to do it"),
    ("enable-lora lora-modules lora-paths", "there is none: Baton serves no adapters"),
];

/// What to tell someone who has given `flag`, if it is one of those.
pub fn advice(flag: &str) -> Option<String> {
    let name = flag.trim_start_matches('-').replace('_', "-");
    let (_, advice) =
        FOREIGN_FLAGS.iter().find(|(names, _)| names.split(' ').any(|own| own == name))?;
    Some(format!("{flag} is a setting of SGLang or vLLM; {advice}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_names_only_real_settings_and_hides_none() {
        let command = crate::Sourced::command(clap::Command::new(""));
        let is_own = |name: &str| command.get_arguments().any(|arg| arg.get_long() == Some(name));
        for (names, advice) in FOREIGN_FLAGS {
            assert!(!names.split(' ').any(is_own), "{names}");
            let mut named = advice.split([' ', ',']).filter_map(|word| word.strip_prefix("--"));
            assert!(named.all(is_own), "{advice}");
        }
    }
}
