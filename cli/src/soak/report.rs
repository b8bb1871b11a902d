//! What a soak has seen so far.

use std::{collections::BTreeMap, time::Duration};

use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use super::{
    recall::{self, Fact, Recall},
    reply::Reply,
};
use crate::remote::Error;

const EXAMPLES: usize = 10;
const FAULTS: [&str; 3] = ["errors", "leaked_markup", "differing_replays"];

pub struct Tally {
    counts: BTreeMap<&'static str, u64>,
    examples: BTreeMap<&'static str, Vec<Value>>,
    recall: Recall,
    ttft: Latencies,
    gaps: Latencies,
    /// A reservoir sample of the turns, to be replayed at the end.
    sample: Vec<(Value, Reply)>,
    sample_size: usize,
    random: StdRng,
}

/// Counts by the logarithm of the time, in steps of 1%.
#[derive(Default)]
struct Latencies(BTreeMap<i32, u64>);

impl Latencies {
    fn add(&mut self, time: Duration) {
        *self
            .0
            .entry(((1e3 * time.as_secs_f64()).max(1e-3).ln() * 100.0).round() as i32)
            .or_default() += 1;
    }

    fn summary(&self) -> Value {
        let quantile = |percent: u64| {
            let mut left = (self.0.values().sum::<u64>() * percent).div_ceil(100) as i64;
            let (&bucket, _) = self.0.iter().find(|&(_, &count)| {
                left -= count as i64;
                left <= 0
            })?;
            Some(((f64::from(bucket) / 100.0).exp() * 100.0).round() / 100.0)
        };
        json!({"p50": quantile(50), "p99": quantile(99), "max": quantile(100)})
    }
}

impl Tally {
    pub fn new(sample_size: usize, seed: u32) -> Self {
        Self {
            counts: BTreeMap::new(),
            examples: BTreeMap::new(),
            recall: Recall::default(),
            ttft: Latencies::default(),
            gaps: Latencies::default(),
            sample: Vec::new(),
            sample_size,
            random: StdRng::seed_from_u64(seed.into()),
        }
    }

    fn count(&mut self, name: &'static str, more: u64) -> u64 {
        let count = self.counts.entry(name).or_default();
        *count = count.saturating_add(more);
        *count
    }

    fn fault(&mut self, name: &'static str, example: Value) {
        if self.count(name, 1) <= EXAMPLES as u64 {
            self.examples.entry(name).or_default().push(example);
        }
    }

    /// Gives the turns and the faults so far. `fact` is what the reply should hold.
    pub fn note(
        &mut self,
        request: Value,
        fact: Option<Fact>,
        reply: Result<Reply, Error>,
    ) -> (u64, u64) {
        match reply {
            Ok(reply) => self.note_reply(request, fact, reply),
            Err(error) => self.fault("errors", error.to_string().into()),
        }
        (self.count("turns", 1), FAULTS.map(|name| self.count(name, 0)).iter().sum())
    }

    fn note_reply(&mut self, request: Value, fact: Option<Fact>, reply: Reply) {
        if let Some(markup) = reply.leaked_markup() {
            self.fault(
                "leaked_markup",
                json!({"id": reply.id, "markup": markup, "content": reply.output.content}),
            );
        }
        if let Some(Fact { code, depth }) = fact {
            let is_recalled = reply.output.content.contains(&code);
            self.count("facts_asked", 1);
            self.count("facts_recalled", is_recalled.into());
            self.recall.add(reply.usage["prompt_tokens"].as_u64().unwrap_or(0), depth, is_recalled);
        }
        self.count("tool_calls", reply.output.calls.len() as u64);
        for (name, place) in [
            ("prompt_tokens", "/prompt_tokens"),
            ("completion_tokens", "/completion_tokens"),
            ("cached_tokens", "/prompt_tokens_details/cached_tokens"),
        ] {
            self.count(name, reply.usage.pointer(place).and_then(Value::as_u64).unwrap_or(0));
        }
        for (nth, &wait) in reply.waits.iter().enumerate() {
            if nth == 0 { self.ttft.add(wait) } else { self.gaps.add(wait) }
        }
        let replies = self.count("replies", 1) as usize;
        if self.sample.len() < self.sample_size {
            self.sample.push((request, reply));
        } else if let Some(place) = self.sample.get_mut(self.random.random_range(0..replies)) {
            *place = (request, reply);
        }
    }

    pub fn take_sample(&mut self) -> Vec<(Value, Reply)> {
        std::mem::take(&mut self.sample)
    }

    pub fn note_replay(&mut self, first: &Reply, again: Result<Reply, Error>) {
        self.count("replays", 1);
        match again {
            Ok(again) if again.output == first.output => {}
            Ok(again) => self.fault(
                "differing_replays",
                json!({"id": first.id, "under_load": first.output, "alone": again.output}),
            ),
            Err(error) => self.fault("errors", error.to_string().into()),
        }
    }

    /// Adds the counts and the latencies to `run`, which describes the run.
    pub fn report(mut self, mut run: Value, min_recall: f64) -> Value {
        run["version"] = 1.into();
        let recalls_enough = self.recall.reaches(min_recall);
        run["passed"] =
            (FAULTS.iter().all(|name| self.count(name, 0) == 0) && recalls_enough).into();
        run["min_recall"] = min_recall.into();
        run["recalls_enough"] = recalls_enough.into();
        run["recall"] = self.recall.report();
        let others = [
            "turns",
            "replays",
            "facts_asked",
            "facts_recalled",
            "tool_calls",
            "prompt_tokens",
            "cached_tokens",
            "completion_tokens",
        ];
        for name in FAULTS.into_iter().chain(others) {
            run[name] = self.count(name, 0).into();
        }
        run["first_token_ms"] = self.ttft.summary();
        run["token_gap_ms"] = self.gaps.summary();
        run["examples"] = json!(self.examples);
        run
    }
}

pub fn prose(report: &Value) -> String {
    let of = |name: &str| &report[name];
    let latency = |name| {
        format!(
            "median {}, 99th percentile {}, longest {} ms",
            of(name)["p50"],
            of(name)["p99"],
            of(name)["max"]
        )
    };
    let mut lines = vec![
        format!(
            "turns              {} in {} sessions, with {} tool calls (--seed {})",
            of("turns"),
            of("sessions"),
            of("tool_calls"),
            of("seed")
        ),
        format!("errors             {}", of("errors")),
        format!("leaked markup      {}", of("leaked_markup")),
        format!("differing replays  {} of {}", of("differing_replays"), of("replays")),
        format!(
            "prompt tokens      {}, of which {} were cached",
            of("prompt_tokens"),
            of("cached_tokens")
        ),
        format!("first token        {}", latency("first_token_ms")),
        format!("token gap          {}", latency("token_gap_ms")),
        format!("facts recalled     {} of {}", of("facts_recalled"), of("facts_asked")),
    ];
    lines.extend(recall::table(of("recall")));
    if *of("recalls_enough") == false {
        lines.push(format!("recall has not reached --min-recall {} throughout", of("min_recall")));
    }
    let first = |name: &str| {
        Some(format!(
            "the first of the {}: {:.300}",
            name.replace('_', " "),
            of("examples")[name].get(0)?.to_string()
        ))
    };
    lines.extend(FAULTS.into_iter().filter_map(first));
    lines.push(if *of("passed") == true { "passed" } else { "FAILED" }.into());
    lines.join("\n")
}
