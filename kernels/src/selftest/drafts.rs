//! Cases for the operations of speculation.

use super::{
    FullBackend, Outcome, Shapes,
    attention::{poisoned_cache, queries},
    rig::Rig,
};
use crate::{
    Batch, CacheDtype, Carry, DraftSlot, Drafted, Draw, Encoding, MlaInputs, Pooling, RowFormat,
    SlotInputs, Slotted, Window,
};

const BLOCK_TOKENS: usize = 5;

/// Each sequence has so many known tokens and then a draft of five, of which so many are right.
/// The result is the state that the step leaves.
pub(super) fn commit(rig: &mut Rig<'_, impl FullBackend>) -> Outcome {
    const SEQUENCES: [[usize; 2]; 4] = [[1, 5], [3, 0], [14, 2], [1, 4]];
    let width = 20;
    let row = RowFormat { dtype: CacheDtype::F32, width, bf16_tail: 0 };
    let window_bytes = 3 * row.bytes();
    let slot_bytes = window_bytes + Carry::bytes(width, true);
    let window = Window { place: Slotted { offset: 0, slot_bytes }, tokens: 3, row };
    let place = Slotted { offset: window_bytes, slot_bytes };
    let carry = Carry { place, group_tokens: 4, overlaps: true };
    let mut state = vec![0.0; SEQUENCES.len() * slot_bytes / size_of::<f32>()];
    let cache = rig.cache(size_of_val(&*state))?;
    cache.fill(0..size_of_val(&*state), 0);

    let mut batch = Batch::default();
    let mut draws = Vec::new();
    for (slot, [known, right]) in (0..).zip(SEQUENCES) {
        batch.push(&vec![1; known + BLOCK_TOKENS], 0, slot, &[]);
        batch.verify_last(BLOCK_TOKENS);
        draws.extend((0..=BLOCK_TOKENS).map(|nth| Draw::forced(u32::from(nth != right), 0)));
    }
    rig.expect_drafts(draws.len())?;
    rig.begin(&batch);
    let rows = rig.noisy_rows(batch.tokens(), width)?;
    let values = rig.noisy_rows(batch.tokens(), 2 * width)?;
    let gates = rig.noisy_rows(batch.tokens(), 2 * width)?;
    let bias = rig.noisy_vector(4 * 2 * width)?;
    let logits = rig.noisy_rows(draws.len(), 2)?;
    let mut pooled = rig.rows(batch.tokens(), width)?;
    rig.store_window(&rows, window);
    let pooling = Pooling { values: &values, gates: &gates, bias: &bias, carry };
    rig.compress(&pooling, &mut pooled);
    rig.store_carry(&pooling);
    rig.sample(&logits, &draws)?;
    cache.copy_out(&mut [(0, bytemuck::cast_slice_mut(&mut state))]);
    let pooled = rig.read(&pooled)?;
    rig.expect_drafts(0)?;
    // A softmax that has had no token has the lowest float as its largest gate.
    Ok(state.into_iter().map(|value: f32| value.clamp(-9.0, 9.0)).chain(pooled).collect())
}

/// One sequence has less than a window before its block, and one has more.
pub(super) fn block_attention(rig: &mut Rig<'_, impl FullBackend>, shapes: Shapes) -> Outcome {
    let [heads, tokens] = rig.size([3, 4], [64, 128]);
    let row = shapes.keys;
    let window =
        Window { place: Slotted { offset: 0, slot_bytes: tokens * row.bytes() }, tokens, row };
    poisoned_cache(rig, 2 * window.place.slot_bytes)?;
    let before = [0..2, 7..7 + tokens];
    rig.begin_spans(&before, 0);
    let context = rig.noisy_rows(2 + tokens, row.width)?;
    rig.store_window(&context, window);

    rig.begin_spans(&before.map(|span| span.end..span.end + BLOCK_TOKENS), 0);
    let mut queries = queries(rig, [2 * BLOCK_TOKENS, heads * row.width], true)?;
    let new_rows = rig.noisy_rows(2 * BLOCK_TOKENS, row.width)?;
    let mla = MlaInputs {
        window: Some((window, &new_rows)),
        block_tokens: BLOCK_TOKENS,
        ..MlaInputs::plain(heads, 1.0 / (row.width as f32).sqrt())
    };
    let mut out = rig.rounded_rows(2 * BLOCK_TOKENS, heads * shapes.value_width)?;
    rig.row_width = Some(heads * shapes.value_width);
    rig.attend_mla(&mut queries, &mla, &mut out);
    rig.read(&out)
}

/// Each slot's confidence depends on the token that the slot before it has chosen.
pub(super) fn block_draft(rig: &mut Rig<'_, impl FullBackend>) -> Outcome {
    let [vocabulary, width, rank] = rig.size([4_201, 30, 20], [129_280, 4096, 256]);
    let tokens = 2 * BLOCK_TOKENS;
    rig.begin_spans(&[3..3 + BLOCK_TOKENS, 9..9 + BLOCK_TOKENS], 0);
    let mut hidden = rig.rows(tokens, 2 * width)?;
    let streams = [rig.noisy_rows(tokens, 4 * width)?, rig.noisy_rows(tokens, 4 * width)?];
    for (nth, streams) in streams.iter().enumerate() {
        rig.mean_streams(streams, 4, nth, &mut hidden);
    }
    let table = rig.noisy_matrix(Encoding::Bf16, [vocabulary, rank])?;
    let logits = rig.noisy_rows(tokens, vocabulary)?;
    let bias = rig.noisy_rows(2, vocabulary)?;
    let confidence = &rig.noisy_vector(2 * width + rank)?;
    let mut embedding = rig.rows(2, rank)?;
    for index in 0..BLOCK_TOKENS {
        let slot = DraftSlot { index, block_tokens: BLOCK_TOKENS };
        rig.embed_slot(&table, slot, &mut embedding);
        let inputs = SlotInputs {
            logits: &logits,
            hidden: &hidden,
            embedding: &embedding,
            bias: &bias,
            confidence,
        };
        rig.draft_slot(&inputs, slot);
    }
    rig.finish()?;
    let numbers = |Drafted { token, confidence }| {
        token.to_le_bytes().map(f32::from).into_iter().chain([confidence])
    };
    Ok(rig.drafted(tokens).into_iter().flat_map(numbers).collect())
}
