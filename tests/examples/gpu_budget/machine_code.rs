//! Registers and instructions of the products, for sm_120a.

use std::{fs, process::Command};

use crate::Counts;

pub fn count() -> Counts {
    let [medium, wide] = baton_kernels::compile_products(120).unwrap();
    vec![
        ("medium.registers", most_registers(&dump(&medium, "-res-usage"))),
        ("medium.instructions_per_mma", instructions_per_mma(&dump(&medium, "-sass"))),
        ("wide.instructions_per_mma", instructions_per_mma(&dump(&wide, "-sass"))),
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

/// The worst of a module's kernels, to two places.
fn instructions_per_mma(sass: &str) -> f64 {
    let ratios = sass.split("Function : ").skip(1).map(main_loop_ratio);
    (100.0 * ratios.reduce(f64::max).unwrap()).ceil() / 100.0
}

/// A loop ends in a branch backwards. The main one is the shortest of those with the most MMAs.
fn main_loop_ratio(kernel: &str) -> f64 {
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    // A line is like `/*01a0*/  @P0 BRA 0x120 ;  /* its encoding */`.
    let parse = |line: &'_ str| {
        let (address, rest) = line.trim().strip_prefix("/*")?.split_once("*/")?;
        Some((hex(address)?, rest.split_once(';')?.0.trim().to_owned()))
    };
    let instructions = Vec::from_iter(kernel.lines().filter_map(parse));
    let loops = instructions.iter().filter_map(|(end, text)| {
        let start = hex(text.rsplit_once("0x").filter(|_| text.contains("BRA"))?.1)?;
        let body = instructions.iter().filter(|(at, _)| (start..=*end).contains(at));
        Some((body.clone().filter(|(_, text)| text.contains("MMA.")).count(), body.count()))
    });
    let (mmas, length) = loops.max_by_key(|&(mmas, length)| (mmas, usize::MAX - length)).unwrap();
    assert!(mmas > 0, "no loop has an MMA in {kernel}");
    length as f64 / mmas as f64
}
