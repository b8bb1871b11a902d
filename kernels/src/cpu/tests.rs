//! Each kernel against f64 arithmetic, and against itself on every instruction set and batch.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::{
    Allocator, Backend, CacheDtype, Encoding, IndexerOps, MlaInputs, MlaOps, Ops, Paged, Pairing,
    Rope, RowFormat, ScaleEncoding, Scales, Slotted, Weights, Window, WindowOps,
};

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
    let outputs = weights.outputs();
    let inputs = weights.inputs();
    let input = noise(2, 29 * inputs);
    let product = |row, output| dot((0..inputs).map(|input| weights.value(output, input)), row);
    let expected: Vec<_> =
        input.chunks(inputs).flat_map(|row| (0..outputs).map(move |o| product(row, o))).collect();
    check(&expected, &[1, 2, 7, 12, 13, 29], |cpu, chunk| {
        let matrix = cpu.matrix(weights).unwrap();
        let mut out = cpu.rows(chunk, outputs).unwrap();
        let multiply = |rows| {
            cpu.matmul(&rows_of(rows, inputs), &mut [(&matrix, &mut out)]);
            out.values().to_vec()
        };
        input.chunks(chunk * inputs).flat_map(multiply).collect()
    });

    for mut cpu in backends() {
        let matrix = cpu.matrix(weights).unwrap();
        let mut out = cpu.rows(outputs, inputs).unwrap();
        cpu.batch.push(&Vec::from_iter(0..outputs as u32), 0, 0, &[]);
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
        check_matmul(&Weights::new([77, 45], *encoding, bytes, None));
    }
}

#[test]
fn matmul_and_embed_read_every_packed_encoding_in_part_or_transposed() {
    let mut random = ChaCha8Rng::seed_from_u64(3);
    let codes: Vec<u8> = (0..200 * 160)
        .map(|_| random.random::<u8>() & !(random.random::<u8>() & 1 | 0x20))
        .collect();
    let mut bytes =
        |range: Range<u8>| Vec::from_iter((0..2000).map(|_| random.random_range(range.clone())));
    let powers = bytes(116..122);
    let e4m3s = bytes(0..0x40);
    let floats = noise(4, 4).iter().map(|x| x / 64.).collect::<Vec<_>>();
    for (encoding, scale_encoding, bytes, block_rows, block_columns, overall) in [
        (Encoding::Fp8, ScaleEncoding::E8M0, &powers[..], 128, 128, 1.0),
        (Encoding::Fp8, ScaleEncoding::F32, bytemuck::cast_slice(&floats), 128, 128, 1.0),
        (Encoding::MxFp4, ScaleEncoding::E8M0, &powers, 1, 32, 1.0),
        (Encoding::NvFp4, ScaleEncoding::E4M3, &e4m3s, 1, 16, 0.3),
    ] {
        let scales = Scales { encoding: scale_encoding, bytes, block_rows, block_columns, overall };
        let weights = Weights::new([200, 160], encoding, &codes, Some(scales));
        check_matmul(&weights.rows(100..177));
        check_matmul(&weights.rows(104..150).transposed());
    }
}

#[test]
fn every_fp8_code_is_its_value_and_a_nan_reaches_only_its_own_output() {
    let codes = Vec::from_iter(0..=255);
    let encoding = ScaleEncoding::E8M0;
    let scales =
        Scales { encoding, bytes: &[127; 2], block_rows: 128, block_columns: 128, overall: 1.0 };
    let weights = Weights::new([256, 1], Encoding::Fp8, &codes, Some(scales));
    for mut cpu in backends() {
        let matrix = cpu.matrix(&weights).unwrap();
        let mut out = cpu.rows(1, 256).unwrap();
        cpu.matmul(&rows_of(&[1.0], 1), &mut [(&matrix, &mut out)]);
        for (code, value) in out.values().iter().enumerate() {
            assert!(*value == weights.value(code, 0) || value.is_nan() && code & 0x7F == 0x7F);
        }
        assert!(out.values()[0x7F].is_nan() && out.values()[0xFF].is_nan());
    }
}

/// One layer of one head, with 16 entries to a page.
fn entries(row: RowFormat, tokens_per_entry: usize) -> Paged {
    Paged {
        offset: 0,
        page_bytes: 16 * row.bytes(),
        entries_per_page: 16,
        tokens_per_entry,
        heads: 1,
        row,
    }
}

#[test]
fn the_indexer_picks_the_best_entries_and_of_equals_the_earliest() {
    const TOKENS: usize = 700;
    let heads = 3;
    let width = 8;
    let count = 9;
    // Small whole numbers make exact ties common.
    let whole = |seed, n| Vec::from_iter(noise(seed, TOKENS * n).iter().map(|x| x.round()));
    let queries = whole(1, heads * width);
    let keys = whole(2, width);
    let weights = whole(3, heads);
    let paged = entries(RowFormat { dtype: CacheDtype::Bf16, width, bf16_tail: 0 }, 2);
    let mut expected = Vec::new();
    for token in 0..TOKENS {
        let score = |&entry: &u32| {
            let key = &keys[(2 * entry as usize + 1) * width..];
            let query = &queries[token * heads * width..];
            let dots =
                query.chunks(width).take(heads).map(|q| dot(q.iter().copied(), key).max(0.) as f32);
            -dot(dots, &weights[token * heads..]) as i64
        };
        let mut best = Vec::from_iter(0..(token as u32).div_ceil(2));
        best.sort_by_key(score);
        best.truncate(count);
        best.sort();
        expected.push(best);
    }

    for (mut cpu, chunk) in backends().zip([1, 7, 130, TOKENS].into_iter().cycle()) {
        let memory = cpu.share(HostMemory::private(22 * paged.page_bytes).unwrap());
        memory.fill(0..22 * paged.page_bytes, 0xFF);
        let mut topk = cpu.topk_indices(chunk, count).unwrap();
        let mut step = |start: usize, stores: bool| {
            let end = TOKENS.min(start + chunk);
            let part = |values: &[f32], n| rows_of(&values[start * n..end * n], n);
            cpu.batch.clear();
            cpu.batch.push(&vec![0; end - start], start, 0, &Vec::from_iter((0..22).rev()));
            stores.then(|| cpu.store(&part(&keys, width), paged));
            cpu.index_topk(
                &mut part(&queries, heads * width),
                (
                    &rows_of(&[1.0, 0.0].repeat(end - start), 2),
                    Rope::leading(width, Pairing::Interleaved),
                ),
                &part(&weights, heads),
                paged,
                crate::Candidates::All,
                &mut topk,
            );
            cpu.read_topk_indices(&topk).unwrap()
        };
        assert_eq!(
            Vec::from_iter((0..TOKENS).step_by(chunk).flat_map(|at| step(at, true))),
            expected
        );

        memory.fill(20 * paged.page_bytes..20 * paged.page_bytes + 2, 0xFF);
        assert_eq!(step(TOKENS - 1, false), [[0; 0]], "a NaN key must not merely lose");
    }
}

#[test]
fn latent_attention_sees_its_window_its_entries_and_its_sink() {
    const TOKENS: usize = 150;
    let heads = 17;
    let width = 70;
    let window_tokens = 66;
    let scale = 0.125;
    let queries = noise(1, TOKENS * heads * width);
    let rows = noise(2, TOKENS * width);
    let sinks = noise(3, heads);
    let row = RowFormat { dtype: CacheDtype::Fp8, width, bf16_tail: 6 };
    let cached = rounded(&rows, row);
    let paged = entries(row, 4);
    let mut expected = Vec::new();
    for (at, query) in queries.chunks(width).enumerate() {
        let end = at / heads + 1;
        let seen = (end.saturating_sub(window_tokens)..end).chain((3..end).step_by(4));
        let weighted =
            |t: usize| (t, (dot(query.iter().copied(), &cached[t * width..]) * scale).exp());
        let weights: Vec<_> = seen.map(weighted).collect();
        let total =
            weights.iter().map(|(_, w)| w).sum::<f64>() + f64::from(sinks[at % heads]).exp();
        expected.extend((0..width).map(|channel| {
            weights.iter().map(|(t, w)| w * f64::from(cached[t * width + channel])).sum::<f64>()
                / total
        }));
    }

    let place = Slotted { offset: 3 * paged.page_bytes, slot_bytes: window_tokens * row.bytes() };
    let window = Window { place, tokens: window_tokens, row };
    let bytes = place.offset + 2 * place.slot_bytes;
    check(&expected, &[1, 67, TOKENS], |cpu, chunk| {
        cpu.share(HostMemory::private(bytes).unwrap()).fill(0..bytes, 0xFF);
        let mut out = cpu.rows(chunk, heads * width).unwrap();
        let sinks = cpu.vector(&sinks).unwrap();
        let step = |start: usize| {
            let end = TOKENS.min(start + chunk);
            let part = |values: &[f32], n| rows_of(&values[start * n..end * n], n);
            let queries = &mut part(&queries, heads * width);
            let fresh = &part(&rows, width);
            cpu.batch.clear();
            cpu.batch.push(&vec![0; end - start], start, 1, &[2, 0, 1]);
            cpu.store(fresh, paged);
            let entries = Some(paged);
            let sinks = Some(&sinks);
            let scale = scale as f32;
            let latent = MlaInputs {
                window: Some((window, fresh)),
                entries,
                sinks,
                ..MlaInputs::plain(heads, scale)
            };
            cpu.attend_mla(queries, &latent, &mut out);
            cpu.store_window(fresh, window);
            out.values().to_vec()
        };
        (0..TOKENS).step_by(chunk).flat_map(step).collect()
    });
}

/// Rows as the cache will hold them.
fn rounded(values: &[f32], format: RowFormat) -> Vec<f32> {
    let mut bytes = vec![0; format.bytes()];
    let mut values = values.to_vec();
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
    let heads = 2;
    let group = 3;
    let width = 72;
    let cached = heads * width;
    let wide = heads * group * width;
    let [queries, keys, values] = [wide, cached, cached + 1].map(|n| noise(n as u64, TOKENS * n));
    let pages = [7, 2, 8, 0, 3, 1, 5, 4, 6];

    for dtype in [CacheDtype::F32, CacheDtype::Bf16, CacheDtype::Fp8] {
        let row = RowFormat { dtype, width, bf16_tail: 0 };
        let key_rows = rounded(&keys, row);
        let value_rows = rounded(&values[..keys.len()], row);
        let mut expected = Vec::new();
        for (at, query) in queries.chunks(width).enumerate() {
            let token = at / (heads * group);
            let head = at / group % heads;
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
            cpu.share(HostMemory::private(18 * half).unwrap()).fill(0..18 * half, 0xFF);
            let mut out = cpu.rows(chunk, wide).unwrap();
            let step = |start: usize| {
                let end = TOKENS.min(start + chunk);
                cpu.batch.clear();
                cpu.batch.push(&vec![0; end - start], start, 0, &Vec::from_iter(pages));
                cpu.store(&rows_of(&keys[start * cached..end * cached], cached), paged(0));
                cpu.store(&rows_of(&values[start * cached..end * cached], cached), paged(half));
                let queries = rows_of(&queries[start * wide..end * wide], wide);
                cpu.attend_gqa(&queries, paged(0), paged(half), &mut out);
                out.values().to_vec()
            };
            (0..TOKENS).step_by(chunk).flat_map(step).collect()
        });
    }
}

#[test]
fn norm_and_activation_agree_on_every_processor() {
    let width = 75;
    let input = noise(1, 4 * 75);
    let gain = noise(2, 75);
    let mut expected = Vec::new();
    for row in input.chunks(width) {
        let rms = (dot(row.iter().copied(), row) / 75.0 + 1e-5).sqrt();
        expected.extend(row.iter().zip(&gain).map(|(&x, &gain)| {
            let gate = f64::from(x * gain) / rms;
            gate / (1.0 + (-gate).exp()) * f64::from(x)
        }));
    }
    check(&expected, &[1], |cpu, _| {
        let mut input = rows_of(&input, width);
        let mut out = cpu.rows(4, width).unwrap();
        let gain = cpu.vector(&gain).unwrap();
        cpu.rms_norm(&input, &gain, 1e-5, &mut out);
        cpu.swiglu(&mut out, &mut input, f32::INFINITY);
        out.values().to_vec()
    });
}
