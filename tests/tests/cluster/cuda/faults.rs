//! GPUs, drivers and links that are broken. Each must end in one clear line.

use std::fs;

use baton_tests::*;

use super::{CUDA, refusal};

const TWO_RANKS: &str = "--prefill 0 --tp 2 --stall-seconds 2";

fn doctor(flags: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let mut command = program("baton");
    command.args(["doctor", "--port=0", "--model", &fixture(TINY_V4)]).args(flags.split(' '));
    let output = command.envs(variables.iter().copied()).output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

fn names_the_remedies(text: &str) -> bool {
    ["ACS", "IOMMU", "NCCL_P2P_DISABLE=1"].iter().all(|word| text.contains(word))
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_wrong_kernel_stops_the_worker_by_name() {
    for kernel in ["mix_streams", "attend"] {
        let line = refusal(&format!("{CUDA} --prefill 0"), &[("EMULATED_BROKEN_KERNEL", kernel)]);
        assert!(line.contains("the self-test failed at") && line.contains(kernel), "{line}");
    }
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn what_the_gpus_cannot_do_is_one_clear_line() {
    for (flags, variable, words) in [
        ("--tp 2", ("EMULATED_CARDS", "3"), "need 4 CUDA cards, and there are 3"),
        ("--tp 1", ("EMULATED_CARDS", "0"), "no CUDA card"),
        ("--tp 1", ("EMULATED_DRIVER", "12040"), "12.8 is needed"),
        ("--tp 1", ("EMULATED_ARCH", "75"), "need sm_80"),
        ("--block-scaled-mma", ("EMULATED_ARCH", "90"), "needs sm_120"),
        ("--tp 1", ("EMULATED_CARD_MB", "4"), "before any cache"),
    ] {
        let line = refusal(&format!("--device cuda {flags}"), &[variable]);
        assert!(line.contains(words), "{line}");
    }
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_compiler_that_is_newer_than_the_driver_is_named() {
    let line = refusal(CUDA, &[("EMULATED_NVRTC", "13"), ("EMULATED_DRIVER", "12080")]);
    assert!(line.contains("NVRTC is of CUDA 13, and the driver only of CUDA 12"), "{line}");
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_driver_that_does_not_start_is_never_taken_for_no_gpu() {
    for (code, name) in [(999, "UNKNOWN"), (802, "NOT_READY"), (803, "DRIVER_MISMATCH")] {
        let failure = format!("cuInit {code}");
        let variables = [("EMULATED_FAILURE", &*failure)];
        let line = refusal("--device auto", &variables);
        assert!(line.contains(name) && line.contains("nvidia-modprobe"), "{line}");
        let (passed, report) = doctor("--device auto", &variables);
        assert!(!passed && report.contains("FAIL driver"), "{report}");
    }
}

#[test]
fn a_driver_that_does_not_load_is_never_taken_for_none() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        fs::write(folder.path().join(name), "not a library").unwrap();
    }
    let line = refusal("--device auto", &[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())]);
    assert!(line.contains("the CUDA driver is installed and does not load"), "{line}");
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_driver_without_a_gpu_leaves_the_cpu_and_a_warning() {
    let cluster = Cluster::up_with(&fixture(TINY_V4), "--device auto", &[("EMULATED_CARDS", "0")]);
    assert!(cluster.workers().iter().all(|worker| worker["device"] == "cpu"));
    assert!(cluster.supervisor.log().contains("lists no card, so the CPU is used"));
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_dead_link_stops_a_worker_and_fails_the_doctor() {
    let flags = format!("{CUDA} {TWO_RANKS}");
    for stage in ["init", "gather"] {
        let variables = [("EMULATED_DEAD_LINK", stage)];
        let line = refusal(&flags, &variables);
        assert!(names_the_remedies(&line), "{line}");
        let (passed, report) = doctor(&flags, &variables);
        assert!(!passed && names_the_remedies(&report), "{report}");
    }
    let (passed, report) = doctor(&format!("{CUDA} --tp 2"), &[]);
    assert!(passed, "{report}");
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn a_gather_that_cannot_be_aborted_ends_its_process() {
    let state = tempfile::tempdir().unwrap();
    let mut command = program("baton-decode");
    command.args(["--port=0", "--model", &fixture(TINY_V4), "--state-dir"]).arg(state.path());
    command.args(CUDA.split(' ')).args(TWO_RANKS.split(' '));
    let line = complaint(command.env("EMULATED_DEAD_LINK", "abort"));
    assert!(line.contains("NCCL cannot be aborted") && names_the_remedies(&line), "{line}");
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn one_ranks_failure_while_serving_ends_all_ranks_and_the_worker_comes_back() {
    for gpu in [0, 1] {
        let failure = format!("cuGraphLaunch 719 {gpu} 5");
        let flags = format!("{CUDA} --prefill 0 --tp 2 --stall-seconds 3600");
        let cluster =
            Cluster::up_with(&fixture(TINY_V4), &flags, &[("EMULATED_FAILURE", &failure)]);
        let first = cluster.pid_of("decode-0");
        let short = Output::request(&prompt(0, 3), 2, None);
        let wanted = cluster.complete(&short);
        cluster.try_post("/v1/completions", &Output::request(&prompt(1, 3), 6, None));
        let reason = format!("card {gpu} failed");
        eventually("the failure was named", || cluster.supervisor.log().contains(&reason));
        eventually("another took its place", || {
            cluster.is_healthy() && cluster.workers()[0]["pid"].as_u64() != Some(first.into())
        });
        cluster.settle();
        assert_eq!(cluster.complete(&short), wanted);
    }
}
