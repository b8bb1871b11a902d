//! On the CPU, the bits, the fingerprints and the disk caches of the first release still hold.

use baton_tests::{
    programs,
    release::{self, Recording, WORKER_CACHE},
};

#[test]
fn every_model_and_tp_has_the_released_fingerprint_and_bits() {
    let recordings = release::recordings();
    assert_eq!(recordings.len(), 19);
    for Recording { setup, fingerprint, replies } in recordings {
        let state = tempfile::tempdir().unwrap();
        let cluster = setup.up(&programs(), state.path());
        assert_eq!(release::fingerprint(&cluster), fingerprint, "{setup:?}");
        assert_eq!(
            setup.requests().map(|request| cluster.complete(&request)),
            replies,
            "{setup:?}"
        );
    }
}

#[test]
fn a_disk_cache_that_the_release_wrote_is_still_warm() {
    let mut caches = 0;
    for Recording { setup, replies: [wanted, _], .. } in release::recordings() {
        let Some(name) = &setup.disk_cache else { continue };
        let state = tempfile::tempdir().unwrap();
        release::copy_files(&release::folder().join(name), &state.path().join(WORKER_CACHE));
        let cluster = setup.up(&programs(), state.path());

        let [request, _] = setup.requests();
        let cached = setup.prompt_tokens - 1;
        assert_eq!(cluster.complete_counted(&request), (wanted, cached), "{setup:?}");
        assert_eq!(cluster.metric("baton_cache_hit_tokens_total", "disk"), cached as f64);
        caches += 1;
    }
    assert_eq!(caches, 6);
}
