//! Where a step's time goes, and the work that each kernel had to do in it.

use crate::{Batch, Paged};

/// What a backend times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Profiling {
    #[default]
    Off,
    /// How long a GPU is busy with each step. It leaves the step as it is.
    Steps,
    /// Each kernel, which adds a little to the step.
    Kernels,
}

/// One run of one kernel.
#[derive(Clone, Debug)]
pub struct Timing {
    pub kernel: &'static str,
    pub seconds: f64,
    pub work: Work,
}

/// The least that a kernel must read and compute. It is zero for those that only pass over rows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Work {
    /// Tells this launch from the same kernel's launches with other sizes.
    pub shape: String,
    pub bytes: f64,
    pub flop: f64,
    /// The blocks of a GPU's product that have work to do.
    pub blocks: usize,
}

/// What a device was measured to do at best.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Ceilings {
    /// Read and written by a copy that is larger than the caches.
    pub bytes_per_second: f64,
    /// Of a loop of bf16 MMAs and nothing else.
    pub flop_per_second: Option<f64>,
    /// For each of a graph's empty kernels, without and with programmatic dependent launch.
    pub launch_seconds: Option<f64>,
    pub dependent_launch_seconds: Option<f64>,
}

/// A weight matrix, as `[outputs, inputs]` and the bytes that it takes on its device.
pub(crate) type MatrixSize = ([usize; 2], usize);

impl Work {
    pub(crate) fn products(matrices: impl IntoIterator<Item = MatrixSize>, rows: usize) -> Self {
        let mut weights = 0;
        let mut inputs = None;
        let mut bytes = 0;
        for (shape, own_bytes) in matrices {
            weights += shape[0] * shape[1];
            inputs.get_or_insert(shape[1]);
            bytes += own_bytes;
        }
        let inputs = inputs.unwrap_or(1);
        Self {
            shape: format!("{} x {inputs}, {} bits", weights / inputs, 8 * bytes / weights.max(1)),
            bytes: bytes as f64,
            flop: 2.0 * weights as f64 * rows as f64,
            blocks: 0,
        }
    }

    pub(crate) fn together<'a>(works: impl IntoIterator<Item = &'a Self>) -> Self {
        let add = |sum: Self, more: Self| Self {
            shape: format!("{} + {}", sum.shape, more.shape),
            bytes: sum.bytes + more.bytes,
            flop: sum.flop + more.flop,
            blocks: sum.blocks + more.blocks,
        };
        works.into_iter().cloned().reduce(add).unwrap_or_default()
    }

    /// The work of this rank's `local` experts out of `all`, each of which has `matrices`. Only the
    /// device knows which are chosen, so this is the mean if all are equally likely.
    pub(crate) fn experts(
        matrices: impl IntoIterator<Item = MatrixSize>,
        [local, all]: [usize; 2],
        [rows, experts_per_token]: [usize; 2],
    ) -> Self {
        let one = Self::products(matrices, 1);
        let chance = experts_per_token as f64 / all as f64;
        let visited = local as f64 * (1.0 - (1.0 - chance).powi(rows as i32));
        let visits = local as f64 * chance * rows as f64;
        let shape = format!("experts of {}", one.shape);
        Self { shape, bytes: one.bytes * visited, flop: one.flop * visits, blocks: 0 }
    }

    /// Each token reads at most `max_entries` of `pool`, and spends `flop` on each.
    pub(crate) fn cache(batch: &Batch, pool: Paged, max_entries: usize, flop: usize) -> Self {
        let mut pairs = 0;
        let mut distinct = 0;
        for span in &batch.spans {
            let visible = |row: usize| (batch.rows[row].position + 1) / pool.tokens_per_entry;
            let read: usize = span.rows.clone().map(|row| visible(row).min(max_entries)).sum();
            pairs += read;
            distinct += read.min(span.rows.clone().next_back().map_or(0, visible));
        }
        Self {
            shape: format!("an entry for {} tokens", pool.tokens_per_entry),
            bytes: (distinct * pool.heads * pool.row.bytes()) as f64,
            flop: pairs as f64 * flop as f64,
            blocks: 0,
        }
    }

    /// Attention over a window and entries, where either may be absent.
    pub(crate) fn mla<A: crate::Allocator>(
        batch: &Batch,
        mla: &crate::MlaInputs<'_, A>,
        topk: Option<usize>,
        flop: usize,
    ) -> Self {
        let max_entries = topk.unwrap_or(usize::MAX);
        let mut work = match mla.entries {
            Some(entries) => Self::cache(batch, entries, max_entries, flop),
            None => Self { shape: "a window alone".into(), ..Self::default() },
        };
        if let Some((window, _)) = mla.window {
            let seen = |row: usize| window.tokens.min(batch.rows[row].position + 1);
            for span in batch.spans.iter().filter(|span| !span.rows.is_empty()) {
                let distinct = seen(span.rows.start) + span.rows.len() - 1;
                work.bytes += (distinct * window.row.bytes()) as f64;
                work.flop += (span.rows.clone().map(seen).sum::<usize>() * flop) as f64;
            }
        }
        work
    }

    /// Attention over all keys and values, for queries of `query_width` channels in all.
    pub(crate) fn gqa(batch: &Batch, keys: Paged, query_width: usize) -> Self {
        let work = Self::cache(batch, keys, usize::MAX, 4 * query_width);
        Self { bytes: 2.0 * work.bytes, ..work }
    }
}

/// What a GPU can do at best.
#[derive(Clone, Copy, Debug)]
pub struct Peak {
    pub bytes_per_second: f64,
    /// Of bf16 MMAs on the tensor cores.
    pub flop_per_second: f64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CacheDtype, RowFormat};

    #[test]
    fn a_sequences_tokens_share_what_they_read_of_the_cache() {
        let row = RowFormat { dtype: CacheDtype::Bf16, width: 8, bf16_tail: 0 };
        let pool = Paged {
            offset: 0,
            page_bytes: 0,
            entries_per_page: 1,
            tokens_per_entry: 4,
            heads: 1,
            row,
        };
        let mut batch = Batch::default();
        batch.push(&[0; 8], 32, 0, &[]);
        batch.push(&[0], 399, 1, &[]);
        let Work { bytes, flop, .. } = Work::cache(&batch, pool, 9, 1);
        assert_eq!([bytes, flop], [16.0 * (10.0 + 9.0), 3.0 * 8.0 + 5.0 * 9.0 + 9.0]);
    }

    #[test]
    fn many_tokens_visit_every_expert_and_one_token_its_top_k() {
        let of = |rows| Work::experts([([4, 8], 16)], [64, 256], [rows, 8]);
        assert_eq!([of(1).bytes, of(1).flop], [2.0 * 16.0, 2.0 * 64.0]);
        assert_eq!(of(4096).bytes, 64.0 * 16.0);
    }
}
