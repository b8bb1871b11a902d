//! The shared layers in shapes that no released checkpoint has.

use std::{fs, path::Path};

use safetensors::SafeTensors;
use tempfile::TempDir;

use super::{family::Family, glm};
use crate::{Blueprint, Observation, Options, Target, checkpoint::JsonFile, drafter::Drafter};

const GLM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/models/glm5-tiny-bf16");
const PROMPT: [u32; 6] = [30, 7, 31, 12, 9, 40];

fn blueprint(folder: &Path) -> Blueprint {
    let target = Target::Cpu { ranks: 1, threads: 1 };
    Blueprint::read(folder, Options::for_one_sequence(64, target)).unwrap()
}

fn logits(blueprint: &Blueprint) -> Observation {
    let logits = blueprint.trace(&PROMPT).unwrap().observations.pop().unwrap();
    assert!(logits.operation == "logits" && logits.nans == 0 && logits.rms() > 0.0);
    logits
}

/// A copy of the GLM fixture, in which `edit` has been given each file's name and bytes.
fn edited_glm(edit: impl Fn(&str, &mut Vec<u8>)) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(GLM).unwrap().map(Result::unwrap) {
        let mut bytes = fs::read(file.path()).unwrap();
        edit(file.file_name().to_str().unwrap(), &mut bytes);
        fs::write(copy.path().join(file.file_name()), bytes).unwrap();
    }
    copy
}

#[test]
fn mla_without_an_indexer_has_one_pool_and_equals_a_topk_that_keeps_every_token() {
    let file = JsonFile::read(Path::new(GLM).join("config.json")).unwrap();
    let mut config = glm::Config::parse(&file, Drafter::None).unwrap();
    let indexer = config.attention.indexer.take().unwrap();
    assert!(indexer.topk >= PROMPT.len());
    config.indexed_layers.clear();
    let mut dense = blueprint(GLM.as_ref());
    dense.architecture.family = Box::new(config);
    dense.size_cache(64).unwrap();

    assert_eq!(dense.layout.names(), ["kv"]);
    assert_eq!(dense.architecture.shapes(&dense.options).index_keys, None);
    assert_eq!(logits(&dense).distance(&logits(&blueprint(GLM.as_ref()))), 0.0);
}

#[test]
fn an_moe_without_a_shared_expert_equals_one_whose_shared_expert_gives_zeros() {
    let without = edited_glm(|file, bytes| {
        if file == "config.json" {
            let mut config: serde_json::Value = serde_json::from_slice(bytes).unwrap();
            config["n_shared_experts"] = 0.into();
            *bytes = config.to_string().into();
        }
    });
    let zeroed = edited_glm(|file, bytes| {
        if file.ends_with(".safetensors") {
            let (header_bytes, header) = SafeTensors::read_metadata(bytes).unwrap();
            for (name, tensor) in header.tensors() {
                if name.contains("shared_experts.down_proj") {
                    let (start, end) = tensor.data_offsets;
                    bytes[size_of::<u64>() + header_bytes..][start..end].fill(0);
                }
            }
        }
    });
    let without = logits(&blueprint(without.path()));
    assert_eq!(without.distance(&logits(&blueprint(zeroed.path()))), 0.0);
    assert!(without.distance(&logits(&blueprint(GLM.as_ref()))) > 0.01);
}
