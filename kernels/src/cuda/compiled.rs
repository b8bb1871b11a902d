//! Every module through the real NVRTC, at the sizes of DeepSeek-V4-Flash and GLM-5.

use std::{collections::BTreeSet, process::Command};

use super::{arguments::Format::*, compiler::Compiler, module::*};
use crate::CacheDtype;

const BF16_MMA: &str = "HMMA.16816.F32.BF16";
const ASYNC_COPY: &str = "LDGSTS.E.BYPASS.128";

/// Each with the opcodes that all its kernels must have, and its dynamic shared memory.
fn modules() -> Vec<(Module, Vec<&'static str>, usize)> {
    use Module::{Ceilings, Checksum, Commit, MixStreams, Randomize, RowPasses, Sample};
    let mut all = Vec::from([Ceilings, Checksum, Commit, Randomize].map(|own| (own, vec![], 0)));
    let most_streams = USUAL_HC_MULT;
    all.push((MixStreams { most_streams }, vec![], 4 * HC_TOKENS * most_streams * HC_SLICE));
    all.push((RowPasses { most_streams }, vec![], 8 * (256 + 8 + 8)));
    all.push((Module::AttentionF32 { key_width: 576, value_width: 512 }, vec![], 0));
    all.push((Module::Index { key_width: 128, dtype: CacheDtype::F32 }, vec![], 0));
    all.push((Sample, vec![], 4 * LOGIT_CHUNK));
    all.extend([F32, Bf16, Fp8, MxFp8, MxFp4, NvFp4].map(|own| (Module::Embed(own), vec![], 0)));
    for dtype in [CacheDtype::Bf16, CacheDtype::Fp8] {
        let index = Module::Index { key_width: 128, dtype };
        all.push((index, vec!["HMMA.16816.F32 "], 4 * index_shared_bytes(64, 128)));
        for (key_width, value_width) in [(512, 512), (576, 512), (128, 128)] {
            let shape =
                AttentionShape { key_width, value_width, dtype, has_values: key_width == 128 };
            let mut opcodes = vec![BF16_MMA, "LDSM.16.M88.4", "LDSM.16.MT88.4"];
            opcodes.extend((dtype == CacheDtype::Bf16).then_some(ASYNC_COPY));
            all.push((Module::Attention(shape), opcodes, shape.shared_bytes()));
        }
    }
    for tile in [Tile::Narrow, Tile::Medium, Tile::Wide] {
        let module = |block_scaled| Module::Matmul { tile, block_scaled };
        let scaled = vec!["QMMA.SF.16832.F32.E4M3.E4M3.E8", "QMMA.SF.16832.F32.E2M1.E4M3.E8"];
        all.push((module(false), vec![BF16_MMA, ASYNC_COPY], tile.shared_bytes(F32)));
        all.push((module(true), scaled, tile.shared_bytes(F32)));
    }
    all
}

/// The numbers that come just before `words` in the compiler's log.
fn figures(log: &str, words: &str) -> Vec<usize> {
    let before = |(at, _)| log[..at].split_whitespace().next_back().unwrap().parse().unwrap();
    log.match_indices(words).map(before).collect()
}

fn check(architecture: u32) {
    let folder = tempfile::tempdir().unwrap();
    let mut files = BTreeSet::new();
    let compiler = Compiler::new(architecture, folder.path().into()).unwrap();
    let path = folder.path().join("cubin");
    for (module, opcodes, dynamic) in modules() {
        if matches!(module, Module::Matmul { block_scaled: true, .. }) && architecture != 120 {
            continue;
        }
        let (cubin, log) = compiler.compile(module).unwrap();
        let spills = figures(&log, "bytes spill");
        let registers = figures(&log, "registers");
        let shared = dynamic + figures(&log, "bytes smem").into_iter().max().unwrap_or(0);
        println!("sm_{architecture} {module:?}: registers {registers:?}, {shared} bytes shared");
        assert!(!spills.is_empty() && spills.iter().all(|&bytes| bytes == 0), "{module:?}: {log}");
        assert!(!log.contains("warning") && shared <= MOST_SHARED_BYTES, "{module:?}: {log}");

        std::fs::write(&path, cubin).unwrap();
        files.insert(module.file());
        if opcodes.is_empty() {
            continue;
        }
        let sass = Command::new("cuobjdump").arg("-sass").arg(&path).output().unwrap();
        let sass = String::from_utf8(sass.stdout).unwrap();
        let multiplies = |kernel: &&str| !kernel.starts_with("pick_entries");
        let kernels = Vec::from_iter(sass.split("Function : ").skip(1).filter(multiplies));
        for opcode in opcodes {
            assert!(
                !kernels.is_empty() && kernels.iter().all(|k| k.contains(opcode)),
                "{module:?} lacks {opcode}"
            );
        }
    }
    assert!(
        files
            .into_iter()
            .eq(FILES.map(|file| file.0).into_iter().filter(|name| name.ends_with(".cu")))
    );
}

#[test]
#[ignore = "needs NVRTC and cuobjdump: run it with `make test-cuda`"]
fn for_sm_120a_nothing_spills_all_fits_and_the_tensor_cores_multiply() {
    check(120);
}

#[test]
#[ignore = "needs NVRTC and cuobjdump: run it with `make test-cuda`"]
fn and_so_it_is_for_sm_90_without_the_block_scaled_kernels() {
    check(90);
}

#[test]
#[ignore = "needs NVRTC and cuobjdump: run it with `make test-cuda`"]
fn and_for_sm_89_which_has_no_plain_bf16_product() {
    check(89);
}

#[test]
#[ignore = "needs NVRTC and cuobjdump: run it with `make test-cuda`"]
fn and_for_sm_80_which_has_no_fp8_conversion_either() {
    check(80);
}
