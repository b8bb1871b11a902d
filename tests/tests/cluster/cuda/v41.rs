//! DeepSeek-V4.1 on emulated GPUs.

use baton_tests::*;

use super::{CUDA, up};
use crate::layouts::Traffic;

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn with_f32_caches_it_gives_its_goldens() {
    // All 14 rooms must fit in one peer's budget, or a slow run computes some prompts locally.
    let flags = "--max-running 32 --cache-tokens 16384 --cache-snapshots 64";
    check_goldens(&up(V41, &format!("{flags} --cache-dtype f32 --skip-self-test true")), V41);
}

/// A narrow window makes the tail 36 tokens long. Each step then mixes tails with other rows.
#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn every_layout_and_every_draft_gives_the_same_bits() {
    let model = Checkpoint::copy_of(V41).configure("sliding_window", 8.into());
    let flags = format!("{CUDA} --sum-parts 2 --chunk-tokens 51 --skip-self-test true");
    Traffic(&[3, 130, 9], 3).compare(model.path(), &flags, &["pp4 dp2", "dp2 tp2"]);
    crate::speculation::check_dspark(V41, &format!("{flags} --prefill 0"), 2, 12);
}

#[test]
#[ignore = "needs the emulator: run it with `make test-cuda`"]
fn the_release_starts_on_four_cards_for_each_role() {
    let flags = "--prefill-layout pp4 --decode-layout dp4 --speculate dspark --cache-tokens 65536";
    let (cluster, _ledger) = dry_cluster("dsv41-flash", flags);
    let _reply = background_reply(&cluster, &prompt(0, 4000));
    assert_eq!(cluster.metric("baton_tokens_before_tail_total", ""), 3968. - 2541.);
    assert_eq!(cluster.metric("baton_rooms_total", "verified"), 1.);
}
