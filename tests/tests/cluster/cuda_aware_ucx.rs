//! Workers under builds of UCX that have CUDA modules, and so call the driver themselves.

use std::{env, fs, path::PathBuf};

use baton_tests::*;

/// The library path for each build in `CUDA_AWARE_UCX`, which is a folder of their prefixes.
fn library_paths() -> Vec<String> {
    let folder = PathBuf::from(env::var_os("CUDA_AWARE_UCX").unwrap());
    let libraries = fs::read_dir(folder).unwrap().map(|build| build.unwrap().path().join("lib"));
    let aware = libraries.filter(|libraries| libraries.join("ucx/libuct_cuda.so.0").exists());
    let emulator = env::var("LD_LIBRARY_PATH").unwrap();
    let paths = Vec::from_iter(aware.map(|own| format!("{emulator}:{}", own.display())));
    assert!(paths.len() >= 2, "{paths:?}");
    paths
}

fn reply_through_a_room(flags: &str, variables: &[(&str, &str)]) -> Output {
    let flags = format!("--device cuda --max-running 2 {flags}");
    let cluster = Cluster::up_with(&fixture(TINY_V4), &flags, variables);
    let reply = cluster.complete(&Output::request(&prompt(0, 20), 3, None));
    assert_eq!(cluster.audit()["matched"], 1, "{variables:?}");
    if variables.iter().any(|(name, _)| *name == "LD_LIBRARY_PATH") {
        let maps = format!("/proc/{}/maps", cluster.pid_of("decode-0"));
        assert!(fs::read_to_string(maps).unwrap().contains("libuct_cuda"), "{variables:?}");
    }
    reply
}

#[test]
#[ignore = "needs the emulator and UCX from conda-forge: run it with `make test-cuda-ucx`"]
fn staging_memory_that_ucx_has_pinned_already_is_used_as_it_is() {
    let wanted = reply_through_a_room("--cache-tokens 1024", &[]);
    for path in library_paths() {
        for flags in ["", "--cache-tokens 1024"] {
            let variables = [("LD_LIBRARY_PATH", &*path), ("EMULATED_CARD_MB", "128")];
            assert_eq!(reply_through_a_room(flags, &variables), wanted);
        }
    }
}

#[test]
#[ignore = "needs the emulator and UCX from conda-forge: run it with `make test-cuda-ucx`"]
fn ucx_can_copy_a_gpus_memory_on_the_data_planes_thread() {
    let wanted = reply_through_a_room("--cache-tokens 1024", &[]);
    for path in library_paths() {
        let variables = [("LD_LIBRARY_PATH", &*path), ("UCX_TLS", "tcp,cuda_copy")];
        assert_eq!(reply_through_a_room("--cache-tokens 1024 --gpudirect on", &variables), wanted);
    }
}
