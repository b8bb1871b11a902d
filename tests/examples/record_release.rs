//! Writes `tests/fixtures/release` from the folder of binaries that is its argument.

use std::{error::Error, fs, path::PathBuf};

use baton_tests::{
    SMOLLM2, TINY_GLM, TINY_V4,
    release::{self, Recording, Setup, WORKER_CACHE},
};

/// Each model, the length of its longer prompt, and every `--tp` that it allows up to 4.
const MODELS: [(&str, usize, &[usize]); 6] = [
    (TINY_V4, 257, &[1, 2]),
    ("dsv4-tiny-native", 257, &[1, 2]),
    ("dsv4-tiny-nvfp4", 257, &[1, 2]),
    (TINY_GLM, 129, &[1, 2, 4]),
    ("glm52-tiny-bf16", 129, &[1, 3]),
    (SMOLLM2, 17, &[1, 3]),
];

/// Further flags that the fingerprint depends on. They are recorded for V4 and TINY_GLM, on two ranks.
const VARIANTS: [&str; 3] =
    ["--cache-dtype f32", "--cache-dtype fp8 --index-dtype fp8", "--speculate mtp"];

/// Caches are large, so only these are kept: a folder's name, the model and the flags.
const DISK_CACHES: [(&str, &str, &str); 6] = [
    ("v4", TINY_V4, "--tp 1"),
    ("v4-tp2-mtp", TINY_V4, "--tp 2 --speculate mtp"),
    ("glm", TINY_GLM, "--tp 1"),
    ("glm-tp2-fp8", TINY_GLM, "--tp 2 --cache-dtype fp8 --index-dtype fp8"),
    ("glm52-tp3", "glm52-tiny-bf16", "--tp 3"),
    ("llama-tp3", SMOLLM2, "--tp 3"),
];

fn setups() -> Vec<Setup> {
    let mut setups = Vec::new();
    for (model, prompt_tokens, ranks) in MODELS {
        let mut all_flags = Vec::from_iter(ranks.iter().map(|ranks| format!("--tp {ranks}")));
        if [TINY_V4, TINY_GLM].contains(&model) {
            all_flags.extend(VARIANTS.map(|variant| format!("--tp 2 {variant}")));
        }
        for flags in all_flags {
            let kept = DISK_CACHES.iter().find(|kept| kept.1 == model && kept.2 == flags);
            let disk_cache = kept.map(|(name, ..)| format!("caches/{name}"));
            setups.push(Setup { model: model.into(), flags, prompt_tokens, disk_cache });
        }
    }
    setups
}

fn main() -> Result<(), Box<dyn Error>> {
    let programs = std::env::args_os().nth(1).ok_or("name the folder of the release's binaries")?;
    let programs = PathBuf::from(programs);
    let mut lines = String::new();
    for setup in setups() {
        let state = tempfile::tempdir()?;
        let cluster = setup.up(&programs, state.path());
        let fingerprint = release::fingerprint(&cluster);
        let replies = setup.requests().map(|request| cluster.complete(&request));
        // The worker writes its cache out as it stops.
        drop(cluster);
        if let Some(name) = &setup.disk_cache {
            release::copy_files(&state.path().join(WORKER_CACHE), &release::folder().join(name));
        }
        lines += &(serde_json::to_string(&Recording { setup, fingerprint, replies })? + "\n");
    }
    Ok(fs::write(release::folder().join("recordings.jsonl"), lines)?)
}
