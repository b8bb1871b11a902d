//! The products as the real compiler makes them, for counting their instructions.

use super::{
    arguments::Format,
    card::Result,
    compiler::Compiler,
    module::{Module, Tile},
};

pub struct CompiledProduct {
    /// `medium` or `wide`.
    pub tile: String,
    /// The format of the weights.
    pub format: String,
    pub cubin: Vec<u8>,
}

/// Those of FP8 and FP4 weights with bf16 activations. It needs NVRTC, and no card.
pub fn compile_products(architecture: u32) -> Result<Vec<CompiledProduct>> {
    let compiler = Compiler::new(architecture, Default::default())?;
    let mut products = Vec::new();
    for tile in [Tile::Medium, Tile::Wide] {
        for format in [Format::Fp8, Format::MxFp4, Format::NvFp4] {
            let (cubin, _) =
                compiler.compile(Module::Matmul { format, block_scaled: false, tile })?;
            let [tile, format] =
                [format!("{tile:?}"), format!("{format:?}")].map(|n| n.to_lowercase());
            products.push(CompiledProduct { tile, format, cubin });
        }
    }
    Ok(products)
}
