//! Cases for the operations on the KV cache, which starts as NaN in every format.

use std::{ops::Range, sync::Arc};

use rand::RngCore;

use super::{FullBackend, Outcome, Shapes, rig::Rig};
use crate::{
    BackendError, Batch, CacheMemory, Candidates, Carry, CompressorOps, MlaInputs, Paged, Pairing,
    Pooling, Rope, RowFormat, Slotted, Window,
};

const ENTRIES_PER_PAGE: usize = 32;

/// Many tokens of few sequences, or the reverse.
#[derive(Clone, Copy, Debug)]
pub enum Form {
    Prefill,
    Decode,
}

/// Sequences whose earlier tokens are in the cache, and the step that follows.
struct Scene {
    spans: Vec<Range<usize>>,
    pages: usize,
    tokens: usize,
}

impl Form {
    fn scene(self, rig: &Rig<'_, impl FullBackend>) -> Scene {
        let context: usize = rig.size(150, 16_384);
        let spans = match self {
            Self::Prefill => vec![0..3, context - rig.size(5, 512)..context],
            Self::Decode => Vec::from_iter([context, 1, context / 2].map(|end| end - 1..end)),
        };
        Scene {
            tokens: spans.iter().map(Range::len).sum(),
            pages: context.div_ceil(ENTRIES_PER_PAGE),
            spans,
        }
    }
}

impl Scene {
    /// Pools side by side in each page, and the bytes that they take in all.
    fn pools<const N: usize>(&self, heads: usize, rows: [RowFormat; N]) -> ([Paged; N], usize) {
        let bytes = |row: RowFormat| heads * ENTRIES_PER_PAGE * row.bytes();
        let page_bytes = rows.map(bytes).iter().sum();
        let mut end = 0;
        let pools = rows.map(|row| {
            end += bytes(row);
            Paged {
                offset: end - bytes(row),
                page_bytes,
                entries_per_page: ENTRIES_PER_PAGE,
                tokens_per_entry: 1,
                heads,
                row,
            }
        });
        (pools, page_bytes * self.pages * self.spans.len())
    }

    /// Fills `pools` to the end of the step, and `window` to its start. Then it begins the step.
    fn prepare<B: FullBackend>(
        &self,
        rig: &mut Rig<'_, B>,
        pools: &[Paged],
        window: Option<Window>,
    ) -> Result<(), BackendError> {
        for (&pool, nth) in pools.iter().zip(0..) {
            let all = Vec::from_iter(self.spans.iter().map(|span| 0..span.end));
            rig.begin_spans(&all, self.pages);
            let tokens = all.iter().map(Range::len).sum::<usize>();
            let width = pool.heads * pool.row.width;
            // Index keys are whole numbers, whose scores are exact in any order and often tie.
            let is_index = window.is_some() && nth == 1 || pools.len() == 1;
            let values =
                rig.noise(tokens * width).into_iter().map(|x| if is_index { x.round() } else { x });
            let rows = rig.rows_of(&Vec::from_iter(values), width)?;
            rig.store(&rows, pool);
        }
        if let Some(window) = window {
            let before = Vec::from_iter(
                self.spans
                    .iter()
                    .map(|span| span.start.saturating_sub(window.tokens)..span.start.max(1)),
            );
            rig.begin_spans(&before, self.pages);
            let rows = rig.noisy_rows(before.iter().map(Range::len).sum(), window.row.width)?;
            rig.store_window(&rows, window);
        }
        rig.begin_spans(&self.spans, self.pages);
        Ok(())
    }

    /// How many rows its tokens see in all, if each sees at most `limit`.
    fn seen(&self, limit: usize) -> usize {
        self.spans.iter().flat_map(Range::clone).map(|position| limit.min(position + 1)).sum()
    }

    /// Queries, angles and weights for the indexer, as whole numbers.
    fn index_inputs<B: FullBackend>(
        &self,
        rig: &mut Rig<'_, B>,
        heads: usize,
        keys: Paged,
    ) -> Result<[B::Rows; 3], BackendError> {
        let mut whole = |width| {
            let values = Vec::from_iter(rig.noise(self.tokens * width).into_iter().map(f32::round));
            rig.rows_of(&values, width)
        };
        Ok([whole(heads * keys.row.width)?, whole(4)?, whole(heads)?])
    }
}

pub(super) fn poisoned_cache(
    rig: &mut Rig<'_, impl FullBackend>,
    bytes: usize,
) -> Result<Arc<dyn CacheMemory>, BackendError> {
    rig.cache(bytes).inspect(|cache| cache.fill(0..bytes, 0xFF))
}

fn bytes_of(cache: &dyn CacheMemory, count: usize) -> Vec<f32> {
    let mut bytes = vec![0; count];
    cache.copy_out(&mut [(0, &mut bytes)]);
    bytes.into_iter().map(f32::from).collect()
}

/// They are bf16 numbers in either form, as a GPU rounds them.
pub(super) fn queries<B: FullBackend>(
    rig: &mut Rig<'_, B>,
    [len, width]: [usize; 2],
    is_rounded: bool,
) -> Result<B::Rows, BackendError> {
    let values = Vec::from_iter(rig.noise(len * width).iter().map(|x| (32.0 * x).round() / 64.0));
    if is_rounded { rig.rounded_rows_of(&values, width) } else { rig.rows_of(&values, width) }
}

fn rope(row: RowFormat) -> Rope {
    Rope {
        first_channel: (row.width / 2).saturating_sub(8) & !1,
        ..Rope::leading(row.width, Pairing::Interleaved)
    }
}

pub fn group_tokens(overlaps: bool) -> usize {
    if overlaps { 4 } else { 128 }
}

/// Three steps, so that the carry is both written and read.
pub(super) fn compress(rig: &mut Rig<'_, impl FullBackend>, overlaps: bool) -> Outcome {
    let [width, long] = rig.size([20, 400], [512, 4096]);
    let group_tokens = group_tokens(overlaps);
    let wide = width * (1 + usize::from(overlaps));
    let slot_bytes = Carry::bytes(width, overlaps);
    poisoned_cache(rig, 2 * slot_bytes)?;
    let carry = Carry { place: Slotted { offset: 0, slot_bytes }, group_tokens, overlaps };
    let bias = rig.noisy_vector(group_tokens * wide)?;
    let mut results = Vec::new();
    for spans in [[0..long + 1, 0..2], [long + 1..long + 2, 2..3], [long + 2..long + 9, 3..long]] {
        let tokens = spans[0].len() + spans[1].len();
        rig.begin_spans(&spans, 0);
        let [values, gates] = [rig.noisy_rows(tokens, wide)?, rig.noisy_rows(tokens, wide)?];
        let mut out = rig.rows(tokens, width)?;
        let work = [4 * tokens * (2 * wide + width), 0];
        let pooling = Pooling { values: &values, gates: &gates, bias: &bias, carry };
        let run = |b: &mut _, out: &mut _| {
            CompressorOps::compress(b, &pooling, out);
            CompressorOps::store_carry(b, &pooling);
        };
        if spans[1].end == long {
            results.extend(rig.measure(work, &mut out, run, |b, out| b.read(out))?);
        } else {
            run(rig, &mut out);
            results.extend(rig.read(&out)?);
        }
    }
    Ok(results)
}

pub(super) fn store(rig: &mut Rig<'_, impl FullBackend>, row: RowFormat) -> Outcome {
    let tokens = rig.size(24, 4096);
    let scene =
        Scene { spans: vec![3..tokens, 7..10], pages: tokens.div_ceil(ENTRIES_PER_PAGE), tokens };
    let ([pool], offset) = scene.pools(1, [row]);
    let window = Window { place: Slotted { offset, slot_bytes: 8 * row.bytes() }, tokens: 8, row };
    let bytes = offset + 2 * window.place.slot_bytes;
    let cache = poisoned_cache(rig, bytes)?;
    rig.begin_spans(&scene.spans, scene.pages);
    let values = Vec::from_iter(rig.noise(tokens * row.width).into_iter().map(|x| x.powi(7)));
    let rows = rig.rows_of(&values, row.width)?;
    rig.measure(
        [tokens / 2 * (4 * row.width + row.bytes()), 0],
        &mut (),
        |b, ()| {
            b.store(&rows, Paged { tokens_per_entry: 2, ..pool });
            b.store_window(&rows, window);
        },
        |b, ()| b.finish().map(|()| bytes_of(&*cache, bytes)),
    )
}

pub(super) fn checksum(rig: &mut Rig<'_, impl FullBackend>) -> Outcome {
    let [page, pages] = rig.size([9_001, 2], [1 << 20, 256]);
    let cache = poisoned_cache(rig, page * pages)?;
    let mut bytes = vec![0; page * pages];
    rig.random.fill_bytes(&mut bytes);
    cache.copy_in(&[(0, &bytes)]);
    let whole = (0..pages).map(|at| at * page..(at + 1) * page);
    let ranges = Vec::from_iter(whole.chain([0..0, 3..4, 16..4112, 5..300]));
    let read = |_: &mut _, found: &Vec<u32>| {
        Ok(found.iter().flat_map(|crc| crc.to_le_bytes().map(f32::from)).collect())
    };
    rig.measure(
        [page * pages, 0],
        &mut Vec::new(),
        |_, found| *found = cache.checksums(&ranges),
        read,
    )
}

pub(super) fn index_topk(
    rig: &mut Rig<'_, impl FullBackend>,
    row: RowFormat,
    form: Form,
) -> Outcome {
    let [heads, count] = rig.size([9, 40], [64, 512]);
    let scene = form.scene(rig);
    let ([keys], bytes) = scene.pools(1, [row]);
    poisoned_cache(rig, bytes)?;
    scene.prepare(rig, &[keys], None)?;
    let [queries, angles, weights] = scene.index_inputs(rig, heads, keys)?;
    let topk = rig.topk_indices(scene.tokens, count)?;
    let held: usize = scene.spans.iter().map(|span| span.end).sum();
    rig.measure(
        [held * row.bytes(), 2 * scene.seen(usize::MAX) * heads * row.width],
        &mut (queries, topk),
        |b, (queries, topk)| {
            b.index_topk(queries, (&angles, rope(row)), &weights, keys, Candidates::All, topk)
        },
        |b, (_, topk)| {
            Ok(b.read_topk_indices(topk)?.concat().into_iter().map(|id| id as f32).collect())
        },
    )
}

/// One indexer proposes blocks, and one with other queries chooses within them.
pub(super) fn candidates(rig: &mut Rig<'_, impl FullBackend>, row: RowFormat) -> Outcome {
    let [count, block_entries] = rig.size([12, 4], [64, 8]);
    let scene = Form::Decode.scene(rig);
    let ([keys], bytes) = scene.pools(1, [row]);
    poisoned_cache(rig, bytes)?;
    scene.prepare(rig, &[keys], None)?;
    let mut blocks = rig.topk_indices(scene.tokens, count / 2)?;
    let mut topk = rig.topk_indices(scene.tokens, count)?;
    let mut lists = Vec::new();
    for is_first in [true, false] {
        let [mut queries, angles, weights] = scene.index_inputs(rig, 2, keys)?;
        let candidates = match is_first {
            true => Candidates::Proposed(block_entries, &mut blocks),
            false => Candidates::Within(block_entries, &blocks),
        };
        rig.index_topk(&mut queries, (&angles, rope(row)), &weights, keys, candidates, &mut topk);
        lists.extend(rig.read_topk_indices(&topk)?);
    }
    lists.extend(rig.read_topk_indices(&blocks)?);
    Ok(lists.concat().into_iter().map(|id| id as f32).collect())
}

pub(super) fn mla(rig: &mut Rig<'_, impl FullBackend>, shapes: Shapes, form: Form) -> Outcome {
    let [heads, count, window_tokens] = rig.size([17, 60, 20], [64, 512, 128]);
    let scene = form.scene(rig);
    let row = shapes.keys;
    let value_width = shapes.value_width;
    let ([entries, keys], offset) = scene.pools(1, [row, shapes.index_keys.unwrap_or(row)]);
    let place = Slotted { offset, slot_bytes: window_tokens * row.bytes() };
    let window = Window { place, tokens: window_tokens, row };
    poisoned_cache(rig, offset + scene.spans.len() * place.slot_bytes)?;
    scene.prepare(rig, &[entries, keys], Some(window))?;

    let [mut index_queries, angles, weights] = scene.index_inputs(rig, 2, keys)?;
    let mut topk = rig.topk_indices(scene.tokens, count)?;
    let rotation = (&angles, rope(keys.row));
    rig.index_topk(&mut index_queries, rotation, &weights, keys, Candidates::All, &mut topk);
    let queries = queries(rig, [scene.tokens, heads * row.width], true)?;
    let new_rows = rig.noisy_rows(scene.tokens, row.width)?;
    let sinks = rig.noisy_vector(heads)?;
    let frequencies = rig.noisy_vector(8)?;
    let mut angles = rig.rows(scene.tokens, 16)?;
    rig.rope_angles(&frequencies, 1, &mut angles);
    let mla = MlaInputs {
        query_eps: Some(0.1),
        rotation: Some((&angles, rope(row))).filter(|_| value_width == row.width),
        heads,
        scale: 1.0 / (row.width as f32).sqrt(),
        window: Some((window, &new_rows)),
        block_tokens: 0,
        entries: Some(entries),
        topk: Some(&topk),
        sinks: Some(&sinks),
    };
    let seen = scene.seen(count) + scene.seen(window_tokens);
    let out = rig.rounded_rows(scene.tokens, heads * value_width)?;
    rig.row_width = Some(heads * value_width);
    let work = [seen * row.bytes(), 2 * seen * heads * (row.width + value_width)];
    rig.measure(
        work,
        &mut (queries, out),
        |b, (queries, out)| b.attend_mla(queries, &mla, out),
        |b, (_, out)| b.read(out),
    )
}

pub(super) fn gqa(rig: &mut Rig<'_, impl FullBackend>, row: RowFormat, form: Form) -> Outcome {
    let [cached, group] = rig.size([2, 3], [8, 4]);
    let scene = form.scene(rig);
    let ([keys, values], bytes) = scene.pools(cached, [row, row]);
    poisoned_cache(rig, bytes)?;
    scene.prepare(rig, &[keys, values], None)?;
    let queries = queries(rig, [scene.tokens, cached * group * row.width], false)?;
    let seen = scene.seen(usize::MAX) * cached;
    let mut out = rig.rounded_rows(scene.tokens, cached * group * row.width)?;
    rig.row_width = Some(cached * group * row.width);
    let work = [2 * seen * row.bytes(), 4 * seen * group * row.width];
    rig.measure(
        work,
        &mut out,
        |b, out| b.attend_gqa(&queries, keys, values, out),
        |b, out| b.read(out),
    )
}

/// The first token sees one part, and those that share its block see two. To be quick, all pages
/// of the first part are the same one.
pub(super) fn parts(rig: &mut Rig<'_, impl FullBackend>, shapes: Shapes) -> Outcome {
    let Shapes { keys: row, value_width, .. } = shapes;
    let (span, heads) = (1023..1026, 2);
    let scene = Scene { spans: vec![0..ENTRIES_PER_PAGE; 2], pages: 1, tokens: 0 };
    let ([keys, values], bytes) = scene.pools(1, [row, row]);
    poisoned_cache(rig, bytes)?;
    scene.prepare(rig, &[keys, values], None)?;
    let mut batch = Batch::default();
    batch.push(&[0; 3], span.start, 0, &[&[0; 1024 / ENTRIES_PER_PAGE][..], &[1]].concat());
    rig.begin(&batch);
    let is_gqa = shapes.index_keys.is_none() && value_width == row.width;
    let mut queries = queries(rig, [span.len(), heads * row.width], !is_gqa)?;
    let mut out = rig.rounded_rows(span.len(), heads * value_width)?;
    if is_gqa {
        rig.attend_gqa(&queries, keys, values, &mut out);
    } else {
        let scale = 4.0 / (row.width as f32).sqrt();
        rig.attend_mla(
            &mut queries,
            &MlaInputs { entries: Some(keys), ..MlaInputs::plain(heads, scale) },
            &mut out,
        );
    }
    rig.read(&out)
}
