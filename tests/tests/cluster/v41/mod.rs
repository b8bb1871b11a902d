//! DeepSeek-V4.1, whose prompts run the upper layers only on their last 636 tokens here.

mod chat;
mod tables;

use baton_tests::*;
use serde_json::{Value, json};

use crate::{caching::Scene, drafters, layouts::Traffic, speculation};

const SKIPPED: &str = "baton_tokens_before_tail_total";

#[test]
fn the_tail_gives_the_bits_of_the_full_pass_wherever_a_cache_hit_ends() {
    let cluster = Cluster::up(&fixture(V41), "--chunk-tokens 333");
    let tokens = prompt(0, 1000);
    let reply = cluster.complete(&Output::request(&tokens, 4, Some(1)));
    assert_eq!(cluster.metric(SKIPPED, ""), 896. - 636.);

    assert_eq!(cluster.score_reply(&tokens, &reply.tokens, 5), reply.logprobs);
    assert_eq!(cluster.metric(SKIPPED, ""), 896. - 636.);

    // The first of these forks takes a snapshot on its way, and the second resumes from that.
    let fork = |seed| Output::request(&[&tokens[..800], &prompt(seed, 850)].concat(), 4, Some(1));
    cluster.complete(&fork(1));
    assert_eq!(cluster.metric(SKIPPED, ""), 896. - 636. + 2. * (768. - 636.));
    assert_eq!(
        cluster.complete_counted(&fork(2)),
        (cluster.complete(&Output::cold(&fork(2))), 768)
    );
}

/// Stage 3 of 4 has only layers above the last KV source, and the second of 3 begins at no source.
#[test]
fn every_layout_gives_the_same_bits_with_tails_beside_whole_prompts() {
    let flags = "--sum-parts 2 --chunk-tokens 201";
    let layouts = ["tp2 dp2", "pp2 tp2", "dp2 pp2", "pp4 pp3", "pp11 tp1"];
    Traffic(&[2, 129, 790, 3], 6).compare(&fixture(V41), flags, &layouts);
}

#[test]
fn so_do_odd_chunks_packed_rows_and_each_tier() {
    let request = Output::request(&prompt(0, 775), 6, Some(1));
    let [whole, chunked] = ["--prefill 0 --chunk-tokens 1024", "--chunk-tokens 7"].map(|flags| {
        let flags = format!("{flags} --cache-dtype fp8 --index-dtype fp8 --poison-pages true");
        Cluster::up(&fixture(V41), &flags).complete(&request)
    });
    assert_eq!(whole, chunked);
    Scene::new(&fixture(V41), 257, "--host-cache-mb 64").check_host_tier();
    Scene::new(&fixture(V41), 257, "--disk-cache-mb 64 --decode-layout pp4").check_disk_tier();
}

#[test]
fn so_do_drafts_with_too_few_pages() {
    let flags = "--cache-tokens 512 --cache-snapshots 2 --max-running 6";
    speculation::check_dspark(V41, flags, 5, 60);
    speculation::compare(
        &fixture(V41),
        "--decode-layout dp2",
        &["ngram"],
        &speculation::requests(3, 40),
    );
    drafters::drafts(V41, "--prefill-layout pp4 --chunk-tokens 97");
}

#[test]
fn so_does_a_reply_whose_worker_is_killed() {
    let cluster = Cluster::up(&fixture(V41), "--decode 2");
    let mut reply = EndlessReply::start(&cluster, &prompt(0, 770));
    reply.read(5);
    signal(cluster.pid_of(&cluster.busy_decode_worker()), rustix::process::Signal::KILL);
    reply.read_until("it moved", || cluster.metric("baton_failovers_total", "") > 0.0);
    reply.read(5);
    reply.check_against(&cluster);
}

#[test]
fn the_release_has_its_published_sizes_and_fits_on_four_cards() {
    let inspect = |folder: &str, flags| -> Value {
        baton(&format!("inspect {folder} --cards 4 --json {flags}")).parse().unwrap()
    };
    let report = inspect(&shapes("dsv41-flash"), "--load-format dummy");
    assert_eq!(report["bytes_per_token"], 3200);
    assert_eq!(report["per_request"][0]["bytes"], 5_242_880.);
    assert_eq!(report["host_table_bytes"], (384_006_168u64 + 384_016_682) * 264);
    assert_eq!(report["formats"]["MXFP4"].as_u64().unwrap().div_ceil(100_000_000), 2888);
    assert_eq!(report["recommended"], json!({"prefill": "pp4", "decode": "dp4"}));

    let [real, dummy] = ["", "--load-format dummy"].map(|flags| inspect(&fixture(V41), flags));
    for format in ["FP8", "MXFP4"] {
        assert_eq!(real["formats"][format], dummy["formats"][format]);
    }
}

#[test]
fn a_config_whose_layers_do_not_fit_together_is_refused() {
    for (key, value, words) in [
        ("kv_source_layer_ids", json!([2, 4]), "as that of its KV source"),
        ("kv_source_layer_ids", json!([]), "1 to 4 KV sources"),
        ("index_source_layer_ids", json!([2, 6]), "an index source too"),
        ("index_source_layer_ids", json!([0, 2, 4, 6]), "each have a compress ratio"),
        ("candidate_source_layer_id", json!(4), "no KV source after it"),
        ("candidate_topk_blocks", json!(3), "must hold index_topk"),
        ("engram_num_embeddings", json!([1362, 1553]), "sums of the primes"),
        ("engram_max_ngram_size", json!(9), "2 to 8"),
    ] {
        let model = Checkpoint::config_of(V41).configure(key, value);
        let line =
            complaint(program("baton").args(["inspect", model.path(), "--load-format=dummy"]));
        assert!(line.contains(words), "{line}");
    }
}
