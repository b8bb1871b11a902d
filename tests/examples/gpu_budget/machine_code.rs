//! Registers and instructions of the products, for sm_120a.

use std::{fs, ops::RangeInclusive, process::Command};

use crate::Counts;

pub fn count() -> Counts {
    let [medium, wide] = baton_kernels::compile_products(120).unwrap();
    let [medium_loops, wide_loops] = [&medium, &wide].map(|cubin| loops(&dump(cubin, "-sass")));
    vec![
        ("medium.registers", most_registers(&dump(&medium, "-res-usage"))),
        ("medium.instructions_per_mma", instructions_per_mma(medium_loops.iter().filter(is_mxfp8))),
        ("medium.most_instructions_per_mma", instructions_per_mma(&medium_loops)),
        ("wide.instructions_per_mma", instructions_per_mma(wide_loops.iter().filter(is_mxfp8))),
        ("wide.most_instructions_per_mma", instructions_per_mma(&wide_loops)),
    ]
}

fn dump(cubin: &[u8], what: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, cubin).unwrap();
    let output = Command::new("cuobjdump").arg(what).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn most_registers(usage: &str) -> f64 {
    let counts = usage.split_whitespace().filter_map(|word| word.strip_prefix("REG:"));
    counts.map(|count| count.parse::<u32>().unwrap()).max().unwrap().into()
}

type Loop = Vec<String>;

/// V4-Flash's dense weights are FP8 under powers of two: their loop has E4M3's mask, and no f32 scale.
fn is_mxfp8(body: &&Loop) -> bool {
    let has = |text| body.iter().any(|instruction| instruction.contains(text));
    has("0x87f087f0") && !has("0x81c081c0") && !has("FFMA")
}

/// The worst of the loops, to two places.
fn instructions_per_mma<'a>(loops: impl IntoIterator<Item = &'a Loop>) -> f64 {
    let ratio =
        |body: &Loop| body.len() as f64 / body.iter().filter(|own| is_mma(own)).count() as f64;
    (100.0 * loops.into_iter().map(ratio).reduce(f64::max).unwrap()).ceil() / 100.0
}

fn is_mma(instruction: &str) -> bool {
    instruction.contains("MMA.")
}

/// The innermost loops that have MMAs: one for each format. A loop ends in a branch backwards.
fn loops(kernel: &str) -> Vec<Loop> {
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    // A line is like `/*01a0*/  @P0 BRA 0x120 ;  /* its encoding */`.
    let parse = |line: &'_ str| {
        let (address, rest) = line.trim().strip_prefix("/*")?.split_once("*/")?;
        Some((hex(address)?, rest.split_once(';')?.0.trim().to_owned()))
    };
    let instructions = Vec::from_iter(kernel.lines().filter_map(parse));
    let within = |span: &RangeInclusive<u64>| {
        let body = instructions.iter().filter(|(at, _)| span.contains(at));
        Vec::from_iter(body.map(|(_, text)| text.clone()))
    };
    let spans = instructions.iter().filter_map(|(end, text)| {
        Some(hex(text.rsplit_once("0x").filter(|_| text.contains("BRA"))?.1)?..=*end)
    });
    let spans = Vec::from_iter(spans.filter(|span| within(span).iter().any(|own| is_mma(own))));
    let is_innermost = |span: &&RangeInclusive<u64>| {
        !spans.iter().any(|other| {
            other != *span && span.contains(other.start()) && span.contains(other.end())
        })
    };
    spans.iter().filter(is_innermost).map(within).collect()
}
