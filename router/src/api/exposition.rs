//! Joins the metrics of several processes. Prometheus wants each family once, in one piece.

use std::collections::BTreeMap;

#[derive(Default)]
struct MetricFamily<'a> {
    /// The `HELP` and `TYPE` lines, keyed by that word so that `HELP` comes first.
    comments: BTreeMap<&'a str, &'a str>,
    samples: Vec<&'a str>,
}

pub fn merge<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let mut families = BTreeMap::<&str, MetricFamily>::new();
    let mut name = "";
    for line in texts.flat_map(str::lines).filter(|line| !line.is_empty()) {
        let mut words = line.split(' ');
        if let (Some("#"), Some(kind), Some(family)) = (words.next(), words.next(), words.next()) {
            name = family;
            families.entry(name).or_default().comments.insert(kind, line);
        } else {
            families.entry(name).or_default().samples.push(line);
        }
    }
    let lines = families.into_values().flat_map(|f| f.comments.into_values().chain(f.samples));
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// The sum of the counter's series whose labels contain `label`.
pub fn sum(text: &str, name: &str, label: &str) -> u64 {
    let series = text
        .lines()
        .filter_map(|line| line.strip_prefix(name)?.strip_prefix('{')?.rsplit_once(' '));
    series
        .filter(|(labels, _)| labels.contains(label))
        .filter_map(|(_, value)| value.parse::<u64>().ok())
        .sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_family_that_two_processes_have_is_declared_once() {
        let texts =
            ["# TYPE b gauge\nb{w=\"1\"} 1\n\n# TYPE a counter\na 2\n", "# TYPE b gauge\nb 3\n"];
        let merged = "# TYPE a counter\na 2\n# TYPE b gauge\nb{w=\"1\"} 1\nb 3\n";
        assert_eq!(super::merge(texts.into_iter()), merged);
    }
}
