//! The products as the real compiler makes them, for counting their instructions.

use super::{
    compiler::Compiler,
    gpu::Result,
    module::{Module, Tile},
};

/// The cubins of the medium and of the wide tile. It needs NVRTC, and no GPU.
pub fn compile_products(architecture: u32) -> Result<[Vec<u8>; 2]> {
    let compiler = Compiler::new(architecture, Default::default())?;
    let compile = |tile| {
        compiler.compile(Module::Matmul { tile, block_scaled: false }).map(|(cubin, _)| cubin)
    };
    Ok([compile(Tile::Medium)?, compile(Tile::Wide)?])
}
