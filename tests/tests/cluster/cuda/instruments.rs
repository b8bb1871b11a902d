//! The commands that test and time a GPU.

use std::{collections::BTreeSet, fs};

use baton_tests::*;

use crate::bench::{check_report, report};

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn the_self_test_passes_and_names_every_kernel_that_there_is() {
    let output = program("baton")
        .args(["selftest", "--short", "--device=cuda", "--cards=0,1"])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    let named = BTreeSet::from_iter(report.split([' ', ',']));
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels/cuda")).unwrap();
    let sources: String =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let kernels = Vec::from_iter(
        sources.lines().filter_map(|line| line.strip_prefix("KERNEL(")?.split(',').next()),
    );
    // The ceilings compute nothing that could be wrong.
    let is_tested = |kernel: &&str| named.contains(kernel) || kernel.starts_with("ceiling_");
    assert!(kernels.contains(&"multiply") && kernels.iter().all(is_tested), "{kernels:?}");
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_models_bits_are_equal_across_tiles_batches_and_graphs() {
    let output = baton(&format!("selftest --device cuda --short --model {}", fixture(AGENT)));
    let is_equal = |line: &&str| line.ends_with("logprobs equal, pages equal");
    assert!(output.lines().filter(is_equal).count() >= 4 && output.contains("graph"), "{output}");
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn the_bench_times_each_kernel_of_two_ranks_or_of_one_alone() {
    for layout in ["--tp 2", "--tp 2 --one-rank"] {
        let report = report(TINY_V4, &format!("--device cuda {layout}"));
        check_report(&report);
        assert!(report["ceilings"]["flop_per_second"].as_f64().unwrap() > 0.);
        let step = &report["decode"][0];
        assert!(step["busy_seconds"].as_f64().unwrap() > 0.);
        assert!(step["kernels"].as_array().unwrap().iter().any(|own| own["name"] == "exchange"));
    }
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn dummy_weights_that_a_gpu_makes_are_those_that_the_cpu_makes() {
    for model in ["dsv4-tiny-native", "dsv4-tiny-nvfp4", TINY_GLM] {
        let config = Checkpoint::config_of(model);
        let flags = "--load-format dummy --tokens 5,6,7 --device cpu,cuda --tolerance 0.05";
        let trace = baton(&format!("trace {} {flags}", config.path()));
        assert!(trace.contains("The runs agree"), "{trace}");
    }
}
