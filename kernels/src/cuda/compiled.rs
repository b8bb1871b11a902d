//! Every module through the real NVRTC, at the sizes of DeepSeek-V4-Flash and GLM-5.

use std::{collections::BTreeSet, process::Command};

use super::{arguments::Format::*, compiler::Compiler, module::*};

const BF16_MMA: &str = "HMMA.16816.F32.BF16";

/// Each with the opcodes that all its kernels must have, and its dynamic shared memory.
fn modules() -> Vec<(Module, Vec<&'static str>, usize)> {
    use Module::{Cache, Ceilings, Checksum, HyperConnections, Pointwise, Randomize, Sample};
    let plain = [Cache, Ceilings, Checksum, Pointwise, Randomize, Sample, HyperConnections];
    let mut all = Vec::from(plain.map(|module| (module, vec![], 0)));
    all.push((Module::Experts, vec![], 8 * (256 + 8 + 8)));
    all.push((Module::Index { key_width: 128 }, vec![BF16_MMA], index_shared_bytes(64, 128)));
    for (key_width, value_width) in [(512, 512), (576, 512), (128, 128)] {
        let opcodes = vec![BF16_MMA, "LDGSTS.E.BYPASS.128", "LDSM.16.M88.4", "LDSM.16.MT88.4"];
        all.push((
            Module::Attention { key_width, value_width },
            opcodes,
            attention_shared_bytes(key_width),
        ));
    }
    for (format, scaled) in [
        (F32, None),
        (Bf16, None),
        (Fp8, Some("QMMA.SF.16832.F32.E4M3.E4M3.E8")),
        (MxFp4, Some("QMMA.SF.16832.F32.E2M1.E4M3.E8")),
        (NvFp4, Some("OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X")),
    ] {
        all.push((Module::Embed(format), vec![], 0));
        for tile in [Tile::Narrow, Tile::Medium, Tile::Wide] {
            let module = |block_scaled| Module::Matmul { format, block_scaled, tile };
            all.push((module(false), vec![BF16_MMA], 0));
            all.extend(scaled.map(|opcode| (module(true), vec![opcode], 0)));
        }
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
        let multiplies = |kernel: &&str| {
            !kernel.starts_with("merge_parts") && !kernel.starts_with("pick_entries")
        };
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
