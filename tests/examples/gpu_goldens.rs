//! Serves a fixture through rooms on the first GPU, and checks it against its goldens.

use baton_tests::*;

fn main() -> std::io::Result<()> {
    let folder = std::fs::canonicalize(std::env::args().nth(1).unwrap_or_default())?;
    let model = folder.to_string_lossy();
    let flags = "--device cuda --cards 0,0 --cache-tokens 8192 --max-running 16";
    let cluster = Cluster::up(&model, flags);
    check_near_goldens(&cluster, &model);

    let requests =
        Vec::from_iter((0..8).map(|at| Output::request(&prompt(at, 2 + at), 6, Some(at))));
    let complete = |request| cluster.complete(&Output::cold(request));
    let alone = Vec::from_iter(requests.iter().map(complete));
    assert_eq!(at_once(&requests, complete), alone, "a crowd changed a reply's bits");
    let rooms = cluster.audit()["matched"].as_u64().unwrap_or(0);
    assert!(rooms > 0 && cluster.metric("baton_checksum_failures_total", "") == 0.);
    println!("Replies have the same bits alone and in a crowd. All {rooms} rooms matched.");
    Ok(())
}
