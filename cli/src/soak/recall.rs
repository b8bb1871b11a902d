//! How many planted facts came back, by the prompt's length and the fact's depth in it.

use std::collections::BTreeMap;

use serde_json::{Value, json};

const SHORTEST_TOKENS: u64 = 1024;
const DEPTHS: [&str; 4] = ["0-25%", "25-50%", "50-75%", "75-100%"];

/// What a reply should hold.
pub struct Fact {
    pub code: String,
    /// The share of the conversation's text that comes before it.
    pub depth: f64,
}

/// Facts asked and recalled, by the prompt's rounded length and by the quarter of it that has the
/// fact.
#[derive(Default)]
pub struct Recall(BTreeMap<(u64, usize), Cell>);

#[derive(Default)]
struct Cell {
    asked: u64,
    recalled: u64,
}

impl Recall {
    pub fn add(&mut self, prompt_tokens: u64, depth: f64, is_recalled: bool) {
        let row =
            prompt_tokens.max(SHORTEST_TOKENS).checked_next_power_of_two().unwrap_or(u64::MAX);
        let column = ((depth * DEPTHS.len() as f64) as usize).min(DEPTHS.len() - 1);
        let cell = self.0.entry((row, column)).or_default();
        cell.asked += 1;
        cell.recalled += u64::from(is_recalled);
    }

    /// Whether every cell has that share. A run that asked for nothing has shown none.
    pub fn reaches(&self, share: f64) -> bool {
        let reaches = |cell: &Cell| cell.recalled as f64 / cell.asked as f64 >= share;
        share == 0.0 || !self.0.is_empty() && self.0.values().all(reaches)
    }

    pub fn report(&self) -> Value {
        let cells = self.0.iter().map(|(&(tokens, column), Cell { asked, recalled })| {
            json!({"most_tokens": tokens, "depth": DEPTHS[column], "asked": asked, "recalled": recalled})
        });
        cells.collect()
    }
}

/// The lines of a table of [`Recall::report`].
pub fn table(report: &Value) -> Vec<String> {
    let cells = report.as_array().map_or(&[][..], Vec::as_slice);
    let line = |first: String, rest: [String; 4]| {
        format!("  {first:<17}{}", String::from_iter(rest.map(|own| format!("{own:>12}"))))
    };
    let row = |cells: &[Value]| {
        let shown = DEPTHS.map(|depth| {
            let cell = cells.iter().find(|cell| cell["depth"] == depth);
            cell.map_or("-".into(), |cell| format!("{} of {}", cell["recalled"], cell["asked"]))
        });
        line(format!("up to {}", cells[0]["most_tokens"]), shown)
    };
    let heading =
        (!cells.is_empty()).then(|| line("tokens \\ depth".into(), DEPTHS.map(String::from)));
    let rows = cells.chunk_by(|a, b| a["most_tokens"] == b["most_tokens"]).map(row);
    heading.into_iter().chain(rows).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_weak_length_and_depth_fails_a_run_that_is_good_on_average() {
        let mut recall = Recall::default();
        assert!(recall.reaches(0.0) && !recall.reaches(0.1));
        for at in 0..100 {
            recall.add(500, f64::from(at) / 99.0, true);
        }
        recall.add(70_000, 0.3, true);
        recall.add(131_072, 0.4, false);
        assert!(recall.reaches(0.5) && !recall.reaches(0.6));
        let table = table(&recall.report());
        let words = |line: &String| Vec::from_iter(line.split_whitespace()).join(" ");
        assert_eq!(words(&table[2]), "up to 131072 - 1 of 2 - -");
    }
}
