//! What a model family must provide.

use std::{ops::Range, path::Path};

use baton_kernels::{Backend, Cpu, Cuda, Shapes};

use super::{Outline, Pass};
use crate::{
    Layout, LoadError, Options, Speculation,
    cache::CacheSpec,
    checkpoint::JsonFile,
    drafter::{DraftBlock, Drafter},
    host_tables::TablesSpec,
    loader::Loader,
    survey::Survey,
};

/// A family's parsed config.
pub trait Family: Load<Cpu> + Load<Cuda> + Send + Sync + 'static {
    /// Must refuse every config that the model would panic on, or compute wrongly.
    fn parse(file: &JsonFile, drafter: Drafter) -> Result<Self, LoadError>
    where
        Self: Sized;

    fn outline(&self) -> &Outline;

    fn tensor_names(&self) -> TensorNames;

    /// The drafter that the config promises, and a tensor by which to tell that it is there.
    fn drafter(&self) -> Option<(Speculation, String)> {
        None
    }

    /// If it was parsed with a drafter of whole blocks.
    fn draft_block(&self) -> Option<DraftBlock> {
        None
    }

    /// A further field of the fingerprint, if this model's bits are not those of the first release.
    fn correction(&self) -> Option<(&'static str, String)> {
        None
    }

    /// Its tables that stay on the host. `folder` is the checkpoint's.
    fn host_tables(&self, _folder: &Path) -> Result<Option<TablesSpec>, LoadError> {
        Ok(None)
    }

    /// Whether the model can be split over this many tensor-parallel ranks.
    fn can_split(&self, ranks: usize) -> bool;

    /// The fewest terms that any sum which is cut into parts has.
    fn narrowest_sum(&self) -> usize;

    /// The channels that go from one layer to the next, for each token.
    fn residual_width(&self) -> usize {
        self.outline().hidden_size
    }

    fn moe_layers(&self) -> usize {
        0
    }

    /// What the `layers` need of the pools of the KV cache and of each request's state. The last
    /// layer stands for the drafter too.
    fn cache(&self, options: &Options, layers: Range<usize>) -> CacheSpec;

    /// The sizes of the attention kernels that the self-test must check.
    fn shapes(&self, options: &Options) -> Shapes;

    /// Loads the trunk as [`Load::load`] does, on a device that only counts.
    fn survey(
        &self,
        loader: &mut Loader<'_, Survey>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<(), LoadError>;
}

/// Loads a family's trunk on backend `B`.
///
/// The bounds of an implementation name the operations that the family needs. For a backend that
/// lacks them, a family implements this with an error.
pub trait Load<B: Backend> {
    /// A step has at most `tokens` tokens.
    fn load(
        &self,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Box<dyn Trunk<B>>, LoadError>;
}

/// All that lies between the embedding and the LM head.
///
/// It owns the loop over its layers and their buffers, so layers may share anything.
pub trait Trunk<B: Backend>: Send {
    /// Gives the device the step's rows of each [host table](Family::host_tables) that it reads.
    fn feed(&mut self, _backend: &mut B, _rows_of: &dyn Fn(usize) -> Vec<u8>) {}

    /// Turns the embeddings in `hidden` into the input of the final norm. A stage of a pipeline has
    /// only its [layers](crate::rank::Rank::layers), and receives and sends all that crosses them.
    fn forward(&mut self, pass: &mut Pass<'_, B>, hidden: &mut B::Rows);

    /// The same for the MTP block. It is never called for a family with no
    /// [`mtp_norm`](TensorNames::mtp_norm).
    fn forward_mtp(&mut self, _pass: &mut Pass<'_, B>, _hidden: &mut B::Rows) {}

    /// Turns the embeddings of a [block](Family::draft_block) into the input of the LM head.
    fn forward_block(&mut self, _pass: &mut Pass<'_, B>, _hidden: &mut B::Rows) {}

    /// Chooses that block's tokens, on the rank that has its `logits`.
    fn choose_block(&mut self, _pass: &mut Pass<'_, B>, _logits: &B::Rows) {}
}

/// What a checkpoint calls the tensors around the trunk, without `.weight`.
pub struct TensorNames {
    pub embedding: &'static str,
    pub final_norm: &'static str,
    pub lm_head: &'static str,
    /// The final norm of the MTP block, if the family has one.
    pub mtp_norm: Option<String>,
}

impl TensorNames {
    /// The names that most models in `transformers` have.
    pub const TRANSFORMERS: Self = Self {
        embedding: "model.embed_tokens",
        final_norm: "model.norm",
        lm_head: "lm_head",
        mtp_norm: None,
    };
}

/// A backend that every [`Family`] can be asked to load on.
pub trait ModelBackend: Backend {
    fn load_trunk(
        family: &dyn Family,
        loader: &mut Loader<'_, Self>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Box<dyn Trunk<Self>>, LoadError>;
}

impl<B: Backend> ModelBackend for B
where
    dyn Family: Load<B>,
{
    fn load_trunk(
        family: &dyn Family,
        loader: &mut Loader<'_, B>,
        layout: &Layout,
        tokens: usize,
    ) -> Result<Box<dyn Trunk<B>>, LoadError> {
        Load::<B>::load(family, loader, layout, tokens)
    }
}
