//! Each kernel against f64 arithmetic, and against itself on every instruction set and batch.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::{CacheDtype, Encoding, RowFormat};

fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(-2.0..2.0)).collect()
}

fn rows_of(values: &[f32], width: usize) -> Rows {
    let mut rows = Rows::new(values.len() / width, width).unwrap();
    rows.resize(values.len() / width).copy_from_slice(values);
    rows
}

/// Every instruction set here, with one thread and with three.
fn backends() -> impl Iterator<Item = Cpu> {
    Isa::available().flat_map(|isa| [1, 3].map(|threads| Cpu { isa, ..Cpu::new(threads).unwrap() }))
}

/// Checks that `run` is near `expected`, and gives the same bits on any backend and in any chunks.
fn check(expected: &[f64], chunks: &[usize], run: impl Fn(&mut Cpu, usize) -> Vec<f32>) {
    let reference = run(&mut Cpu::new(1).unwrap(), 1);
    assert_eq!(reference.len(), expected.len());
    for (at, (&got, expected)) in reference.iter().zip(expected).enumerate() {
        let near = (f64::from(got) - expected).abs() <= 2e-5 * expected.abs().max(1.0);
        assert!(near, "value {at} is {got}, not {expected}");
    }
    for mut cpu in backends() {
        for &chunk in chunks {
            assert!(run(&mut cpu, chunk) == reference, "{:?} in chunks of {chunk}", cpu.isa);
        }
    }
}

fn dot(a: impl IntoIterator<Item = f32>, b: &[f32]) -> f64 {
    a.into_iter().zip(b).map(|(a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn check_matmul(weights: &Weights<'_>) {
    let &Weights { outputs, inputs, .. } = weights;
    let input = noise(2, 29 * inputs);
    let product = |row, output| dot((0..inputs).map(|input| weights.value(output, input)), row);
    let expected: Vec<_> =
        input.chunks(inputs).flat_map(|row| (0..outputs).map(move |o| product(row, o))).collect();
    check(&expected, &[1, 2, 7, 12, 13, 29], |cpu, chunk| {
        let (matrix, mut out) = (cpu.matrix(weights).unwrap(), cpu.rows(chunk, outputs).unwrap());
        let multiply = |rows| {
            cpu.matmul(&rows_of(rows, inputs), &mut [(&matrix, &mut out)]);
            out.values().to_vec()
        };
        input.chunks(chunk * inputs).flat_map(multiply).collect()
    });

    for mut cpu in backends() {
        let (matrix, mut out) = (cpu.matrix(weights).unwrap(), cpu.rows(outputs, inputs).unwrap());
        cpu.batch.push(&Vec::from_iter(0..outputs as u32), 0, []);
        cpu.embed(&matrix, &mut out);
        let plain = (0..outputs * inputs).map(|at| weights.value(at / inputs, at % inputs));
        assert_eq!(out.values(), Vec::from_iter(plain));
    }
}

#[test]
fn matmul_and_embed_read_every_float_encoding() {
    let values = noise(1, 77 * 45);
    let bytes = |encode: fn(f32) -> Vec<u8>| values.iter().flat_map(|&v| encode(v)).collect();
    let encodings: [(_, Vec<u8>); 3] = [
        (Encoding::F32, bytes(|value| value.to_le_bytes().into())),
        (Encoding::F16, bytes(|value| half::f16::from_f32(value).to_le_bytes().into())),
        (Encoding::Bf16, bytes(|value| half::bf16::from_f32(value).to_le_bytes().into())),
    ];
    for (encoding, bytes) in &encodings {
        check_matmul(&Weights { outputs: 77, inputs: 45, encoding: *encoding, bytes });
    }
}

/// Rows as the cache will hold them.
fn rounded(values: &[f32], format: RowFormat) -> Vec<f32> {
    let (mut bytes, mut values) = (vec![0; format.bytes()], values.to_vec());
    for row in values.chunks_mut(format.width) {
        codec::encode(format, row, &mut bytes);
        for (line, to) in row.chunks_mut(64).enumerate() {
            codec::decode(format, &bytes, 64 * line, to);
        }
    }
    values
}

#[test]
fn attention_is_causal_and_never_reads_an_unused_slot() {
    const TOKENS: usize = 139;
    let (heads, group, width) = (2, 3, 72);
    let (cached, wide) = (heads * width, heads * group * width);
    let [queries, keys, values] = [wide, cached, cached + 1].map(|n| noise(n as u64, TOKENS * n));
    let pages = [7, 2, 8, 0, 3, 1, 5, 4, 6];

    for dtype in [CacheDtype::F32, CacheDtype::Bf16, CacheDtype::Fp8] {
        let row = RowFormat { dtype, width, bf16_tail: 0 };
        let (key_rows, value_rows) = (rounded(&keys, row), rounded(&values[..keys.len()], row));
        let mut expected = Vec::new();
        for (at, query) in queries.chunks(width).enumerate() {
            let (token, head) = (at / (heads * group), at / group % heads);
            let start = |token: usize| token * cached + head * width;
            let score =
                |t| dot(query.iter().copied(), &key_rows[start(t)..]) / (width as f64).sqrt();
            let weights: Vec<_> = (0..=token).map(|t| score(t).exp()).collect();
            expected.extend((0..width).map(|channel| {
                let mix =
                    (0..=token).map(|t| weights[t] * f64::from(value_rows[start(t) + channel]));
                mix.sum::<f64>() / weights.iter().sum::<f64>()
            }));
        }

        let half = 16 * heads * row.bytes();
        let paged = |offset| Paged {
            offset,
            page_bytes: 2 * half,
            entries_per_page: 16,
            tokens_per_entry: 1,
            heads,
            row,
        };
        check(&expected, &[1, 5, 64, TOKENS], |cpu, chunk| {
            cpu.adopt(HostMemory::private(18 * half).unwrap()).fill(0..18 * half, 0xFF);
            let mut out = cpu.rows(chunk, wide).unwrap();
            let step = |start: usize| {
                let end = TOKENS.min(start + chunk);
                cpu.batch.clear();
                cpu.batch.push(&vec![0; end - start], start, pages);
                cpu.store(&rows_of(&keys[start * cached..end * cached], cached), paged(0));
                cpu.store(&rows_of(&values[start * cached..end * cached], cached), paged(half));
                let queries = rows_of(&queries[start * wide..end * wide], wide);
                cpu.attend(&queries, paged(0), paged(half), &mut out);
                out.values().to_vec()
            };
            (0..TOKENS).step_by(chunk).flat_map(step).collect()
        });
    }
}

#[test]
fn norm_and_activation_agree_on_every_processor() {
    let (width, input, gain) = (75, noise(1, 4 * 75), noise(2, 75));
    let mut expected = Vec::new();
    for row in input.chunks(width) {
        let rms = (dot(row.iter().copied(), row) / 75.0 + 1e-5).sqrt();
        expected.extend(row.iter().zip(&gain).map(|(&x, &gain)| {
            let gate = f64::from(x * gain) / rms;
            gate / (1.0 + (-gate).exp()) * f64::from(x)
        }));
    }
    check(&expected, &[1], |cpu, _| {
        let (input, mut out) = (rows_of(&input, width), cpu.rows(4, width).unwrap());
        cpu.rms_norm(&input, &gain[..].into(), 1e-5, &mut out);
        cpu.swiglu(&mut out, &input);
        out.values().to_vec()
    });
}
