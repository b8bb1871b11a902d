//! The two ends of a model: the token embedding and the LM head.

use baton_kernels::{Allocator, Backend};

use super::norm::RmsNorm;
use crate::{
    LoadError,
    drafter::Drafter,
    loader::Loader,
    models::{Outline, Pass, family::TensorNames},
};

pub struct Embedding<A: Allocator> {
    /// `[vocab_size, hidden_size]`, replicated. A stage that never reads it has none.
    weight: Option<A::Matrix>,
}

/// The final norm and the projection to logits, which not every rank computes.
pub struct LmHead<A: Allocator> {
    norm: RmsNorm<A>,
    /// The final norm of the MTP block, if that is run.
    mtp_norm: Option<RmsNorm<A>>,
    /// `[vocab_size, hidden_size]`. `None` on the other ranks, and if it is tied to the embedding.
    weight: Option<A::Matrix>,
    /// This tensor-parallel rank's rows of the weight, on a device that shares the product.
    share: Option<A::Matrix>,
    computes_logits: bool,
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
        let is_read_last = outline.tie_word_embeddings
            || !matches!(outline.drafter, Drafter::None | Drafter::DsparkContext);
        let is_read = loader.rank.is_first_stage() || loader.rank.is_last_stage() && is_read_last;
        let weight =
            is_read.then(|| loader.matrix(name, [outline.vocab_size, outline.hidden_size]));
        Ok(Self { weight: weight.transpose()? })
    }
}

impl<B: Backend> Embedding<B> {
    pub fn forward(&self, pass: &mut Pass<'_, B>, out: &mut B::Rows) {
        if let Some(weight) = &self.weight {
            pass.embed(weight, out);
        }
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
        let computes_logits = loader.rank.computes_logits;
        let is_last_stage = loader.rank.is_last_stage();
        let mut load_norm = |name: &str| RmsNorm::load(loader, name, hidden_size, rms_norm_eps);
        let norm = load_norm(names.final_norm)?;
        let mtp_norm = names.mtp_norm.as_deref().filter(|_| outline.has_mtp() && is_last_stage);
        let mtp_norm = mtp_norm.map(load_norm).transpose()?;
        let has_weight = computes_logits && !outline.tie_word_embeddings;
        let weight = has_weight.then(|| loader.matrix(names.lm_head, [vocab_size, hidden_size]));
        let weight = weight.transpose()?;
        let name = if outline.tie_word_embeddings { names.embedding } else { names.lm_head };
        let share =
            loader.rank.dense.outputs(vocab_size).filter(|_| A::SHARES_OUTPUTS).map(|own| {
                loader.outside_digest(|loader| {
                    loader.column_parallel(name, [vocab_size, hidden_size], own, 0)
                })
            });
        Ok(Self {
            norm,
            mtp_norm,
            weight,
            share: share.transpose()?,
            computes_logits,
            selected: loader.device.rows(logit_rows, hidden_size)?,
            logits: loader.device.rows(if computes_logits { logit_rows } else { 1 }, vocab_size)?,
        })
    }

    pub fn has_mtp(&self) -> bool {
        self.mtp_norm.is_some()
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
        if !self.computes_logits && self.share.is_none() || !pass.wants_logits() {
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
        let whole = self.weight.as_ref().or(tied.weight.as_ref()).filter(|_| self.computes_logits);
        match (&self.share, whole) {
            (Some(share), _) => pass.matmul_shared(normed, whole, share, &mut self.logits),
            (None, Some(whole)) => pass.matmul(normed, &mut [(whole, &mut self.logits)]),
            (None, None) => {}
        }
        if self.computes_logits {
            pass.trace("logits", &self.logits);
        }
    }
}
