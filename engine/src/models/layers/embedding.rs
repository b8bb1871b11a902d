//! The two ends of a model: the token embedding and the LM head.

use baton_kernels::{Allocator, Backend};

use super::norm::RmsNorm;
use crate::{
    LoadError,
    loader::Loader,
    models::{Outline, Pass, family::TensorNames},
};

pub struct Embedding<A: Allocator> {
    /// `[vocab_size, hidden_size]`, replicated.
    weight: A::Matrix,
}

/// The final norm and the projection to logits, which only rank 0 computes.
pub struct LmHead<A: Allocator> {
    norm: RmsNorm<A>,
    /// The final norm of the MTP block, if that is run.
    mtp_norm: Option<RmsNorm<A>>,
    /// `[vocab_size, hidden_size]`. `None` on the other ranks, and if it is tied to the embedding.
    weight: Option<A::Matrix>,
    is_rank_zero: bool,
    /// `[logit_rows, hidden_size]`: the rows of the tokens whose logits are wanted.
    selected: A::Rows,
    /// `[logit_rows, vocab_size]`.
    logits: A::Rows,
}

impl<A: Allocator> Embedding<A> {
    pub fn load(
        loader: &mut Loader<'_, A>,
        name: &str,
        outline: &Outline,
    ) -> Result<Self, LoadError> {
        Ok(Self { weight: loader.matrix(name, [outline.vocab_size, outline.hidden_size])? })
    }
}

impl<B: Backend> Embedding<B> {
    pub fn forward(&self, pass: &mut Pass<'_, B>, out: &mut B::Rows) {
        pass.embed(&self.weight, out);
    }
}

impl<A: Allocator> LmHead<A> {
    pub fn load(
        loader: &mut Loader<'_, A>,
        names: &TensorNames,
        outline: &Outline,
        logit_rows: usize,
    ) -> Result<Self, LoadError> {
        let Outline { vocab_size, hidden_size, rms_norm_eps, .. } = *outline;
        let is_rank_zero = loader.rank.index == 0;
        let mut load_norm = |name: &str| RmsNorm::load(loader, name, hidden_size, rms_norm_eps);
        let norm = load_norm(names.final_norm)?;
        let mtp_norm = names.mtp_norm.as_deref().filter(|_| outline.has_mtp());
        let mtp_norm = mtp_norm.map(load_norm).transpose()?;
        let has_weight = is_rank_zero && !outline.tie_word_embeddings;
        let weight = has_weight.then(|| loader.matrix(names.lm_head, [vocab_size, hidden_size]));
        Ok(Self {
            norm,
            mtp_norm,
            weight: weight.transpose()?,
            is_rank_zero,
            selected: loader.device.rows(logit_rows, hidden_size)?,
            logits: loader.device.rows(if is_rank_zero { logit_rows } else { 1 }, vocab_size)?,
        })
    }

    pub fn has_mtp(&self) -> bool {
        self.mtp_norm.is_some()
    }

    /// Whether this rank computes logits.
    pub fn is_here(&self) -> bool {
        self.is_rank_zero
    }

    pub fn logits(&self) -> &A::Rows {
        &self.logits
    }
}

/// Whose output the head is given.
#[derive(Clone, Copy)]
pub enum After {
    Trunk,
    Mtp,
}

impl<B: Backend> LmHead<B> {
    /// Computes the logits that the batch wants, and overwrites `hidden` on the way.
    pub fn forward(
        &mut self,
        pass: &mut Pass<'_, B>,
        after: After,
        tied: &Embedding<B>,
        hidden: &mut B::Rows,
    ) {
        if !self.is_rank_zero || !pass.wants_logits() {
            return;
        }
        let norm = match (after, &self.mtp_norm) {
            (After::Mtp, Some(mtp_norm)) => mtp_norm,
            _ => &self.norm,
        };
        pass.select_outputs(hidden, &mut self.selected);
        norm.forward(pass, &self.selected, hidden);
        self.project(pass, tied, hidden);
    }

    /// Computes the logits of all rows of `normed`.
    pub fn project(&mut self, pass: &mut Pass<'_, B>, tied: &Embedding<B>, normed: &B::Rows) {
        let weight = self.weight.as_ref().unwrap_or(&tied.weight);
        pass.matmul(normed, &mut [(weight, &mut self.logits)]);
        pass.trace("logits", &self.logits);
    }
}
