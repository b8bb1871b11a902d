//! Engram's tables.

use baton_tests::*;

#[test]
fn every_byte_is_in_the_fingerprint_and_an_unchanged_file_is_read_once() {
    let state = tempfile::tempdir().unwrap();
    let start = |model: &Checkpoint| {
        let mut command = program("baton-decode");
        command.args(["--port=0", "--prefill=0", "--model", model.path(), "--state-dir"]);
        let mut worker = Process::start(command.arg(state.path()));
        eventually("it was ready", || worker.log().contains("is ready"));
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", worker.pid())).unwrap();
        assert!(maps.lines().any(|line| line.contains("r--s") && line.contains(model.path())));
        worker.stop(rustix::process::Signal::TERM);
        worker.log().matches("for the fingerprint").count()
    };
    let model = Checkpoint::copy_of(V41);
    assert_eq!([start(&model), start(&model)], [4, 0]);
    let model = model.edit("layers.4.engram.embed.weight", |_, bytes| bytes[54_321] ^= 1);
    assert!(start(&model) > 0);

    let [changed, original] = [model.path(), &fixture(V41)].map(|model| {
        Cluster::up(model, "--prefill 0").get("/server_info")["workers"][0]["fingerprint"].take()
    });
    assert_ne!(changed["weights"], original["weights"]);
}

#[test]
fn doctor_says_how_much_memory_they_want() {
    let report = baton(&format!("doctor --model {} --port 0 --prefill 0", fixture(V41)));
    assert!(report.contains("tables want 0.0 GB of RAM"), "{report}");
    let report = baton(&format!("inspect {} --load-format dummy", shapes("dsv41-flash")));
    assert!(report.contains("202,758,032,400 bytes are mapped"), "{report}");
}
