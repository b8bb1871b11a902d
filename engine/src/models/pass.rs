//! One forward pass: its backend, the layer that it is in, and who is tracing it.

use std::ops::{Deref, DerefMut};

use baton_kernels::{Backend, BackendError, Batch, TailOps};

/// Is told the layer, the name and the values of each traced result.
pub type Observer<'a> =
    &'a mut dyn FnMut(Option<usize>, &'static str, Result<Vec<f32>, BackendError>);

/// Dereferences to the backend, so layers call operations on it.
pub struct Pass<'a, B> {
    backend: &'a mut B,
    wants_logits: bool,
    has_tail: bool,
    observer: Option<Observer<'a>>,
    layer: Option<usize>,
    in_last_layer: bool,
}

impl<'a, B: Backend> Pass<'a, B> {
    pub fn new(backend: &'a mut B, wants_logits: bool, observer: Option<Observer<'a>>) -> Self {
        Self { backend, wants_logits, has_tail: true, observer, layer: None, in_last_layer: false }
    }

    pub fn of(backend: &'a mut B, batch: &Batch) -> Self {
        Self { has_tail: batch.has_tail(), ..Self::new(backend, batch.wants_logits(), None) }
    }

    /// `layer_count` includes a drafter's layers, which need the trunk's last output.
    pub fn enter_layer(&mut self, layer: usize, layer_count: usize) {
        self.layer = Some(layer);
        self.in_last_layer = layer + 1 == layer_count;
    }

    pub fn leave_layers(&mut self) {
        self.layer = None;
    }

    pub fn wants_logits(&self) -> bool {
        self.wants_logits
    }

    /// Whether nobody needs this layer's output, so that the pass may end once the layer has
    /// written its KV cache. That holds in the last layer of a prefill chunk with no logits.
    pub fn ends_with_cache(&self) -> bool {
        self.in_last_layer && !self.wants_logits && self.observer.is_none()
    }

    /// Shows `rows` to the observer, if there is one.
    pub fn trace(&mut self, name: &'static str, rows: &B::Rows) {
        if let Some(observer) = &mut self.observer {
            observer(self.layer, name, self.backend.read(rows));
        }
    }

    pub fn trace_topk_indices(&mut self, name: &'static str, topk: &B::TopkIndices) {
        if let Some(observer) = &mut self.observer {
            let as_floats =
                |lists: Vec<Vec<u32>>| lists.concat().iter().map(|&id| id as f32).collect();
            observer(self.layer, name, self.backend.read_topk_indices(topk).map(as_floats));
        }
    }
}

impl<B: TailOps> Pass<'_, B> {
    /// As [`TailOps::keep_tail`], and says whether any rank has rows left.
    pub fn keep_tail(&mut self, live: &mut [&mut B::Rows]) -> bool {
        self.backend.keep_tail(live);
        self.has_tail
    }
}

impl<B> Deref for Pass<'_, B> {
    type Target = B;

    fn deref(&self) -> &B {
        self.backend
    }
}

impl<B> DerefMut for Pass<'_, B> {
    fn deref_mut(&mut self) -> &mut B {
        self.backend
    }
}
