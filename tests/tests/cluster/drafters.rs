//! What the models' drafters guess. No reply can show that, since a wrong guess changes no token.

use baton_tests::*;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::speculation::{WITH_MTP, constant_drafter, requests, tally};

/// What DeepSeek's own code drafted.
#[derive(Deserialize)]
pub struct DraftCase {
    #[serde(skip)]
    model: &'static str,
    name: String,
    pub prompt_ids: Vec<u32>,
    anchor: u32,
    pub draft_ids: Vec<u32>,
    pub confidences: Vec<f64>,
}

pub fn draft_cases(model: &'static str) -> Vec<DraftCase> {
    let text = std::fs::read_to_string(fixture(model) + "/draft_golden.json").unwrap();
    let cases = Vec::deserialize(&text.parse::<Value>().unwrap()["cases"]).unwrap();
    assert!(cases.len() >= 15);
    cases.into_iter().map(|case| DraftCase { model, ..case }).collect()
}

/// A page ends after 128 tokens, and a step that ends one has no draft.
fn drafted_cases(model: &'static str) -> impl Iterator<Item = DraftCase> {
    draft_cases(model).into_iter().filter(|case| !case.tokens().len().is_multiple_of(128))
}

fn are_same(confidences: &[f64], others: &[f64]) -> bool {
    confidences.iter().map(|&own| own as f32).eq(others.iter().map(|&own| own as f32))
}

impl DraftCase {
    fn tokens(&self) -> Vec<u32> {
        [&self.prompt_ids[..], &[self.anchor]].concat()
    }

    pub fn trace(&self, flags: &str) -> (Vec<u32>, Vec<f64>) {
        trace(&fixture(self.model), &self.tokens(), flags)
    }

    pub fn distance(&self, confidences: &[f64]) -> f64 {
        assert_eq!(confidences.len(), self.confidences.len());
        self.confidences
            .iter()
            .zip(confidences)
            .map(|(a, b)| (a - b).abs())
            .max_by(f64::total_cmp)
            .unwrap()
    }
}

/// The draft after `tokens` and its confidences, from `baton trace`.
fn trace(model: &str, tokens: &[u32], flags: &str) -> (Vec<u32>, Vec<f64>) {
    let tokens = Vec::from_iter(tokens.iter().map(u32::to_string)).join(",");
    let command = format!("trace {model} --tokens {tokens} --speculate dspark --json {flags}");
    let report: Value = baton(&command).parse().unwrap();
    (
        Vec::deserialize(&report["draft"]).unwrap(),
        Vec::deserialize(&report["draft_confidences"]).unwrap(),
    )
}

/// The confidences of each draft that was made after so many tokens. Each depends on all the
/// drafter's state, and on the draft token before it.
fn logged(cluster: &Cluster, after: usize) -> Vec<Vec<f64>> {
    let log = cluster.supervisor.log();
    let lines =
        log.lines().filter_map(|line| line.split_once(&format!(" after={after} confidences=")));
    lines.map(|(_, list)| serde_json::from_str(list).unwrap()).collect()
}

#[test]
fn dspark_drafts_as_deepseek_s_code_does() {
    for case in [DSPARK, V41].into_iter().flat_map(draft_cases) {
        let (draft, confidences) = case.trace("--cache-dtype f32");
        assert_eq!(draft, case.draft_ids, "{}", case.name);
        assert!(case.distance(&confidences) < 1e-3, "{}: {confidences:?}", case.name);
    }
}

/// The confidences of the golden cases in a cluster. They must be near the goldens', and the same
/// after a cache hit.
pub fn drafts(model: &'static str, flags: &str) -> Vec<Vec<f64>> {
    let flags = format!("--speculate dspark --cache-dtype f32 --log-level debug {flags}");
    let cluster = Cluster::up(&fixture(model), &flags);
    let twice = |case: DraftCase| {
        let tokens = case.tokens();
        let before = logged(&cluster, tokens.len()).len();
        let request = Output::request(&tokens, 2, None);
        assert_eq!(cluster.complete(&request), cluster.complete(&request));
        let mut own = logged(&cluster, tokens.len()).split_off(before);
        let last = own.pop().unwrap();
        assert!(
            own.iter().all(|first| *first == last) && case.distance(&last) < 1e-3,
            "{flags}: {}",
            case.name
        );
        last
    };
    let drafts = drafted_cases(model).map(twice).collect();
    assert!(cluster.metric("baton_cache_hit_tokens_total", "device") > 0.);
    drafts
}

#[test]
fn its_drafts_are_the_same_through_a_room_in_any_chunks_and_near_them_on_two_ranks() {
    for (case, through_a_room) in drafted_cases(DSPARK).zip(drafts(DSPARK, "--chunk-tokens 37")) {
        let alone = case.trace("--cache-dtype f32").1;
        assert!(are_same(&through_a_room, &alone), "{}", case.name);
    }
    drafts(DSPARK, "--tp 2");
}

#[test]
fn a_draft_after_accepted_and_rejected_ones_is_that_of_a_fresh_prompt() {
    let model = constant_drafter(DSPARK);
    let cluster = Cluster::up(model.path(), "--speculate dspark --log-level debug --prefill 0");
    let request = requests(2, 80).remove(1);
    let mut tokens = Vec::<u32>::deserialize(&request["prompt"]).unwrap();
    tokens.extend(cluster.complete(&request).tokens);
    let [drafted, accepted] = tally(&cluster);
    assert!(0. < accepted && accepted < drafted, "{accepted} of {drafted}");

    let drafts =
        (0..tokens.len()).filter_map(|after| Some((after, logged(&cluster, after).pop()?)));
    let last = Vec::from_iter(drafts.rev().take(4));
    assert!(last.len() >= 2);
    for (after, confidences) in last {
        let fresh = trace(model.path(), &tokens[..after], "").1;
        assert!(are_same(&fresh, &confidences), "after {after}");
    }
}

/// A bias leaves only the two rivals, so the count of accepted drafts tells which one was drafted.
#[test]
fn the_mtp_block_drafts_as_the_reference_does_after_any_chunks_rooms_and_cache_hits() {
    for (model, flags) in
        WITH_MTP.into_iter().flat_map(|m| [(m, "--chunk-tokens 7"), (m, "--tp 2")])
    {
        let golden = std::fs::read_to_string(fixture(model) + "/mtp.json").unwrap();
        let golden: Value = golden.parse().unwrap();
        let cluster =
            Cluster::up(&fixture(model), &format!("--speculate mtp --cache-dtype f32 {flags}"));
        let mut wanted = [0.; 2];
        for case in golden["cases"].as_array().unwrap() {
            let mut request = Output::request(&[], 2, None);
            request["prompt"] = json!(
                golden["ids"].as_array().unwrap()[..case["tokens"].as_u64().unwrap() as usize]
            );
            request["logit_bias"] =
                json!({golden["rivals"][0].to_string(): 90, golden["rivals"][1].to_string(): 90});
            let is_right = case["guess"] == cluster.complete(&request).tokens[0];
            wanted = [wanted[0] + 1., wanted[1] + f64::from(is_right)];
            assert_eq!(tally(&cluster), wanted, "{model} {flags} {case}");
        }
        assert_eq!(wanted[0], 40.);
    }
}

#[test]
fn a_drafter_that_the_checkpoint_lacks_is_refused_with_those_that_it_has() {
    for (model, way, complaint_part) in [
        (SMOLLM2.into(), "mtp", "no MTP block; its --speculate can be ngram"),
        (fixture(DSPARK), "mtp", "no MTP block; its --speculate can be dspark or ngram"),
        (fixture(TINY_V4), "dspark", "no DSpark drafter; its --speculate can be mtp or ngram"),
    ] {
        let state = tempfile::tempdir().unwrap();
        let flags = ["--speculate", way, "--port=0", "--model", &model, "--state-dir"];
        let line = complaint(program("baton-decode").args(flags).arg(state.path()));
        assert!(line.contains(complaint_part), "{line}");
    }
}

#[test]
fn auto_takes_the_best_drafter_and_the_default_keeps_the_fingerprint() {
    let chosen = |model, flags| {
        let cluster = Cluster::up(&fixture(model), &format!("--prefill 0 {flags}"));
        let mut worker = cluster.get("/server_info")["workers"][0].take();
        (worker["settings"]["speculate"]["value"].take(), worker["fingerprint"].take())
    };
    for (model, best) in [(DSPARK, "dspark"), (TINY_V4, "mtp"), ("glm52-tiny-bf16", "ngram")] {
        assert_eq!(chosen(model, "--speculate auto").0, best);
    }
    let fingerprint = chosen(DSPARK, "--speculate off").1;
    assert!(fingerprint.is_object());
    assert_eq!(chosen(DSPARK, ""), (json!("ngram"), fingerprint));
}

#[test]
fn inspect_counts_the_published_size_of_dspark() {
    let command = format!("inspect {} --load-format dummy --json", shapes("dsv4-flash-0731"));
    let drafters = baton(&command).parse::<Value>().unwrap()["drafters"].take();
    assert_eq!([&drafters[0]["name"], &drafters[1]["name"]], ["dspark", "ngram"]);
    assert_eq!(drafters[0]["bytes_per_request"], 393_216);
    // Each block's `wkv` and `kv_norm` are loaded twice.
    let weights = drafters[0]["weight_bytes"].as_f64().unwrap();
    assert!((1.0..1.001).contains(&(weights / 10_862_838_300.)), "{weights}");
}
