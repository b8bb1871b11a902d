//! On the CPU, the bits, the fingerprints and the disk caches of the first release still hold.

use baton_tests::{
    programs,
    release::{self, Recording, Setup, WORKER_CACHE},
};

/// The release gave GLM's latent norms the wrong epsilon.
fn is_corrected(setup: &Setup) -> bool {
    setup.model.starts_with("glm")
}

#[test]
fn every_model_and_tp_has_the_released_fingerprint_and_bits_unless_they_were_corrected() {
    let recordings = release::recordings();
    assert_eq!(recordings.len(), 19);
    for Recording { setup, mut fingerprint, replies } in recordings {
        let state = tempfile::tempdir().unwrap();
        let cluster = setup.up(&programs(), state.path());
        if is_corrected(&setup) {
            fingerprint["latent-norm-eps"] = "1e-5".into();
        } else {
            let found = setup.requests().map(|request| cluster.complete(&request));
            assert_eq!(found, replies, "{setup:?}");
        }
        assert_eq!(release::fingerprint(&cluster), fingerprint, "{setup:?}");
    }
}

#[test]
fn a_disk_cache_that_the_release_wrote_is_still_warm_unless_its_bits_were_wrong() {
    let mut caches = 0;
    for Recording { setup, replies: [wanted, _], .. } in release::recordings() {
        let Some(name) = &setup.disk_cache else { continue };
        let state = tempfile::tempdir().unwrap();
        release::copy_files(&release::folder().join(name), &state.path().join(WORKER_CACHE));
        let cluster = setup.up(&programs(), state.path());

        let [request, _] = setup.requests();
        let (reply, cached) = cluster.complete_counted(&request);
        assert_eq!(cluster.metric("baton_cache_hit_tokens_total", "disk"), cached as f64);
        assert_eq!(cached, if is_corrected(&setup) { 0 } else { setup.prompt_tokens - 1 });
        assert!(reply == wanted || is_corrected(&setup), "{setup:?}");
        caches += 1;
    }
    assert_eq!(caches, 6);
}
