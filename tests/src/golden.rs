use serde::Deserialize;
use serde_json::Value;

use crate::{Client, Cluster, Output, V41, at_once, fixture};

/// What `transformers` computed in f32 for one prompt.
#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    #[serde(default)]
    pub messages: Value,
    pub prompt_ids: Vec<u32>,
    pub output_ids: Vec<u32>,
    pub output_text: String,
    pub finish_reason: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Deserialize)]
pub struct Step {
    pub top_ids: Vec<u32>,
    pub top_logprobs: Vec<f64>,
}

pub fn golden_cases(model: &str) -> Vec<Case> {
    let text = std::fs::read_to_string(format!("{}/golden.json", fixture(model))).unwrap();
    let cases = Vec::deserialize(&serde_json::from_str::<Value>(&text).unwrap()["cases"]).unwrap();
    assert!(cases.len() >= 8);
    cases
}

/// For a cluster with f32 caches. Each prompt of over one token must cross in a room.
pub fn check_goldens(cluster: &Cluster, model: &str) {
    let cases = golden_cases(model);
    let differences = at_once(&cases, |case| {
        case.check(&cluster.complete(&Output::request(&case.prompt_ids, case.steps.len(), None)))
    });
    println!("{model}: largest difference {:e}", differences.into_iter().fold(0., f64::max));
    let rooms = cases.iter().filter(|case| case.prompt_ids.len() > 1).count();
    assert_eq!(cluster.audit()["matched"], rooms);
}

/// Rounding flips some top-k choices, so this follows the golden tokens and bounds the median.
pub fn check_near_goldens(client: &Client, model: &str) {
    // A reply of V4.1 strays so often that following it would compute most tokens many times.
    let measure = if model == V41 { Case::force } else { Case::follow };
    let mut steps = at_once(golden_cases(model), |case| measure(&case, client)).concat();
    steps.sort_by(|a, b| a.0.total_cmp(&b.0));
    let median = steps[steps.len() / 2].0;
    let same = steps.iter().filter(|step| step.1).count();
    println!("{model}: median {median:.3}, the same token in {same} of {} steps", steps.len());
    // V4.1's layers share their choices, so each flip does more.
    let (most, least_tenths) = if model == V41 { (0.35, 8) } else { (0.15, 9) };
    assert!(median <= most && same * 10 >= steps.len() * least_tenths, "{model}: {median}, {same}");
}

impl Step {
    fn distance(&self, top: &[(u32, f64)]) -> f64 {
        let found = |id| top.iter().find(|(token, _)| token == id).map(|top| top.1);
        let pairs = self.top_ids.iter().zip(&self.top_logprobs);
        let moved =
            pairs.map(|(id, wanted)| found(id).map_or(f64::MAX, |own| (own - wanted).abs()));
        moved.fold(0., f64::max)
    }
}

impl Case {
    /// As [`Self::follow`], in one teacher-forced pass.
    fn force(&self, client: &Client) -> Vec<(f64, bool)> {
        let tops = client.score_reply(&self.prompt_ids, &self.output_ids, 20);
        let best = |top: &[(u32, f64)]| top.iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0;
        let steps = self.steps.iter().zip(tops);
        steps.map(|(step, top)| (step.distance(&top), best(&top) == step.top_ids[0])).collect()
    }

    /// How far each step's logprobs move when it follows the golden tokens, and whether it chooses
    /// the same token. A reply is used up to the first step that does not.
    fn follow(&self, client: &Client) -> Vec<(f64, bool)> {
        let mut steps = Vec::new();
        while steps.len() < self.steps.len() {
            let at = steps.len();
            let prompt = [&self.prompt_ids[..], &self.output_ids[..steps.len()]].concat();
            let mut request = Output::request(&prompt, self.steps.len() - at, None);
            request["logprobs"] = 20.into();
            let output = client.complete(&request);
            for ((step, top), &token) in
                self.steps[at..].iter().zip(&output.logprobs).zip(&output.tokens)
            {
                steps.push((step.distance(top), token == step.top_ids[0]));
                if token != step.top_ids[0] {
                    break;
                }
            }
        }
        steps
    }

    /// Requires the same tokens, and logprobs within 1e-3. Gives the largest difference.
    pub fn check(&self, output: &Output) -> f64 {
        assert_eq!(output.tokens, self.output_ids, "{}", self.name);
        assert_eq!(output.logprobs.len(), self.steps.len());
        let mut largest = 0f64;
        for (step, found) in self.steps.iter().zip(&output.logprobs) {
            for (rank, (id, wanted)) in step.top_ids.iter().zip(&step.top_logprobs).enumerate() {
                // In a near tie for the last place, another token may hold it.
                let (_, logprob) =
                    found.iter().find(|(token, _)| token == id).unwrap_or(&found[rank]);
                assert!(
                    (logprob - wanted).abs() <= 1e-3,
                    "{}: {logprob} is not {wanted}",
                    self.name
                );
                largest = largest.max((logprob - wanted).abs());
            }
        }
        largest
    }
}
