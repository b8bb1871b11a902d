use serde::Deserialize;
use serde_json::Value;

use crate::{Output, fixture};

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

impl Case {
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
