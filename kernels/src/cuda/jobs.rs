//! The host's side of `cuda/matmul.cu`: cuts products into blocks, and launches them together.

use super::{
    arguments::{Format, Job},
    kernel::Grid,
    module::{MOST_JOBS, Module, Tile},
    pending::Accesses,
    queue::{Queue, Scratch},
};
use crate::Work;

/// With fewer warps than this on each multiprocessor, each slice of a sum gets its own block.
const FULL_WARPS: usize = 4;
const MOST_SLICES: usize = 8;
const LEAST_SLICE_STEPS: usize = 4;

pub struct Product {
    /// The kernel's job, less the fields that `launch_products` fills in.
    pub job: Job,
    pub tile: Tile,
    /// Of its matrices, the format that takes the most shared memory.
    pub format: Format,
    /// How many steps of 64 inputs its longest sum has.
    pub steps: usize,
    pub outputs: usize,
    pub groups: usize,
    /// How many of its row blocks are expected to have rows.
    pub busy_row_blocks: usize,
    pub accesses: Accesses,
    pub work: Work,
}

impl Product {
    fn output_blocks(&self) -> usize {
        self.outputs.div_ceil(self.tile.outputs() >> self.job.is_gated)
    }

    fn blocks(&self) -> usize {
        self.output_blocks() * self.job.row_blocks as usize * self.groups
    }

    fn busy_blocks(&self) -> usize {
        self.output_blocks() * self.busy_row_blocks * self.groups
    }

    fn slices(&self) -> usize {
        self.steps.div_ceil(LEAST_SLICE_STEPS).min(MOST_SLICES)
    }
}

impl Queue {
    pub fn product(&mut self, product: Product) {
        if !self.pending.can_take_product(&product) {
            self.flush();
        }
        self.pending.products.push(product);
    }

    pub(super) fn launch_products(&mut self, products: &[Product]) {
        let tile = products[0].tile;
        let sum = |of: fn(&Product) -> usize| products.iter().map(of).sum::<usize>();
        // The space is the same for all launches, so that a survey sizes it for any step.
        let full_warps = FULL_WARPS * self.multiprocessors;
        let space = full_warps * MOST_SLICES * Tile::Medium.sum_bytes() / Tile::Medium.warps();
        let [mut slice_sums] = self.scratch_in(Scratch::Slices, [space]);
        let splits = tile != Tile::Wide
            && sum(Product::busy_blocks) * tile.warps() < full_warps
            && sum(Product::blocks) * MOST_SLICES * tile.sum_bytes() <= space;

        let mut jobs = [Job::default(); MOST_JOBS];
        let mut arrivals = self.counters(if splits { sum(Product::blocks) } else { 0 });
        let (mut blocks, mut busy_blocks) = (0, 0);
        for (product, job) in products.iter().zip(&mut jobs) {
            let slices = if splits { product.slices() } else { 1 };
            *job = Job {
                slice_sums,
                arrivals,
                slices: slices as u32,
                output_blocks: product.output_blocks() as u32,
                first_block: blocks as u32,
                ..product.job
            };
            slice_sums = slice_sums + product.blocks() * slices * tile.sum_bytes();
            arrivals = arrivals + 4 * product.blocks();
            blocks += product.blocks() * slices;
            busy_blocks += product.busy_blocks() * slices;
        }
        let shared_bytes = products.iter().map(|own| tile.shared_bytes(own.format)).max();
        let grid = Grid {
            blocks: [blocks, 1, 1],
            threads: 32 * tile.warps(),
            shared_bytes: shared_bytes.unwrap_or(0),
        };
        let works = products.iter().map(|own| &own.work);
        self.describe_next(|| Work { blocks: busy_blocks, ..Work::together(works) });
        let module = Module::Matmul { tile, block_scaled: self.block_scaled };
        self.launch(module, "multiply", grid, &[&jobs, &products.len()]);
    }
}
