//! What `baton bench model` prints for a reader.

use baton_engine::KernelCost;
use baton_kernels::Ceilings;
use serde_json::Value;

use super::model::Case;

pub fn heading(report: &Value, ceilings: &Ceilings) -> String {
    let text = |key: &str| report[key].as_str().unwrap_or_default();
    let weights = if report["dummy_weights"] == true { " with dummy weights" } else { "" };
    let ranks = if report["one_rank"] == true { "the first rank of " } else { "" };
    let mut measured = vec![format!("a copy {:.1} GB/s", ceilings.bytes_per_second / 1e9)];
    measured
        .extend(ceilings.flop_per_second.map(|rate| format!("MMAs {:.3} TFLOP/s", rate / 1e12)));
    for (name, seconds) in [
        ("an empty kernel", ceilings.launch_seconds),
        ("with dependent launch", ceilings.dependent_launch_seconds),
    ] {
        measured.extend(seconds.map(|seconds| format!("{name} {:.2} µs", seconds * 1e6)));
    }
    format!(
        "{}{weights}: {} layers, {ranks}{}, chunks of {}\n{}: {}\nceilings: {}",
        crate::printable(text("model")),
        report["layers"],
        text("layout"),
        report["chunk_tokens"],
        text("device"),
        text("kernels"),
        measured.join(", ")
    )
}

pub fn of_case(
    Case { is_decode, tokens, context, measured }: &Case,
    ceilings: &Ceilings,
) -> String {
    let title = match is_decode {
        true => format!("decode, {tokens} rows at {context} tokens"),
        false => format!("prefill, {tokens} tokens"),
    };
    let seconds = measured.seconds;
    let kernels = &measured.kernels;
    let idle = measured.busy_seconds.map(|busy| format!(", idle {:.3} ms", (seconds - busy) * 1e3));
    let sharing = if measured.shares_pages { " (streams share pages)" } else { "" };
    let mut lines = vec![
        format!(
            "{title}: {:.3} ms{}, {:.1} tokens/s, {:.0}% of the ceiling{sharing}",
            seconds * 1e3,
            idle.unwrap_or_default(),
            *tokens as f64 / seconds,
            100.0 * kernels.iter().map(|cost| least_seconds(cost, ceilings)).sum::<f64>() / seconds,
        ),
        format!(
            "  {:<18}{:<27}{:>9}{:>11}{:>11}{:>9}{:>10}{:>9}",
            "kernel", "shape", "launches", "ms", "µs each", "GB/s", "GFLOP/s", "ceiling"
        ),
    ];
    lines.extend(kernels.iter().map(|cost| line(cost, ceilings)));
    lines.join("\n")
}

/// The time that its bytes or its FLOP would take at the ceilings, whichever is longer.
fn least_seconds(cost: &KernelCost, ceilings: &Ceilings) -> f64 {
    let computing = ceilings.flop_per_second.map_or(0.0, |rate| cost.flop / rate);
    computing.max(cost.bytes / ceilings.bytes_per_second)
}

fn line(cost: &KernelCost, ceilings: &Ceilings) -> String {
    let KernelCost { name, shape, launches, seconds, bytes, flop, .. } = cost;
    let total_ms = seconds * 1e3;
    let each_us = seconds * 1e6 / *launches as f64;
    // What shares a launch makes a long shape, which gets a line of its own.
    let (shape, below) = match shape.len() < 27 {
        true => (&**shape, String::new()),
        false => ("", format!("\n      {shape}")),
    };
    let timed = format!("  {name:<18}{shape:<27}{launches:>9}{total_ms:>11.3}{each_us:>11.1}");
    if *bytes == 0.0 {
        return timed + &below;
    }
    let share = 100.0 * least_seconds(cost, ceilings) / seconds;
    format!(
        "{timed}{:>9.1}{:>10.1}{share:>8.0}%{below}",
        bytes / seconds / 1e9,
        flop / seconds / 1e9
    )
}
