//! `baton bench model`. Its times are only required to be there.

use baton_tests::*;
use serde_json::Value;

const SIZES: &str = "--rows 1,8 --context 64 --prefill 40 --chunk-tokens 32 --rounds 1 --layers 3";

pub fn report(model: &str, flags: &str) -> Value {
    let config = Checkpoint::config_of(model);
    let command = format!("bench model {} --load-format dummy {SIZES} {flags}", config.path());
    serde_json::from_str(&baton(&format!("{command} --json"))).unwrap()
}

pub fn check_report(report: &Value) {
    assert_eq!((&report["layers"], &report["dummy_weights"]), (&3.into(), &true.into()));
    assert!(report["ceilings"]["bytes_per_second"].as_f64().unwrap() > 0.);
    let cases = [&report["decode"][0], &report["decode"][1], &report["prefill"][0]];
    assert_eq!([&cases[0]["rows"], &cases[1]["rows"], &cases[2]["tokens"]], [1, 8, 40]);
    for case in cases {
        assert!(case["seconds"].as_f64().unwrap() > 0. && total(case, "seconds") > 0., "{case}");
    }
    assert!(total(cases[1], "flop") > 7.9 * total(cases[0], "flop"));
}

fn total(case: &Value, field: &str) -> f64 {
    case["kernels"].as_array().unwrap().iter().map(|own| own[field].as_f64().unwrap()).sum()
}

#[test]
fn one_rank_does_the_work_of_the_first_of_its_layout() {
    let reports = ["--tp 1", "--tp 2", "--tp 2 --one-rank"]
        .map(|layout| report(TINY_V4, &format!("--device cpu {layout}")));
    reports.iter().for_each(check_report);
    let [whole, first, alone] = reports.map(|report| total(&report["decode"][0], "bytes"));
    assert!(alone == first && first < whole, "{whole} {first} {alone}");
}

#[test]
fn real_weights_give_a_table_and_a_context_beyond_the_model_a_clear_line() {
    let model = fixture(TINY_GLM);
    let table = baton(&format!("bench model {model} --device cpu {SIZES}"));
    for words in ["ceilings: a copy", "decode, 8 rows at 64 tokens", "prefill, 40 tokens", "GB/s"] {
        assert!(table.contains(words), "{table}");
    }
    let line = complaint(program("baton").args(["bench", "model", &model, "--context=9999999"]));
    assert!(line.contains("9999999"), "{line}");
}
