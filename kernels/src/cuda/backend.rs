//! The operations of a [`Backend`], as launches.

use std::sync::Arc;

use super::{
    Cuda,
    arguments::{self, Address, NOWHERE, Slotted},
    bucket::padded_rows,
    card::Result,
    kernel::Grid,
    matrix::{Matrix, Stack},
    memory::CardMemory,
    module::Module,
    step::{Picks, Rows},
    stream::Buffer,
};
use crate::{
    Allocator, Backend, BackendError, Batch, CacheMemory, Carry, Device, Draw, Experts, Latent,
    Mixer, NotFinite, Paged, Pairing, Profiling, Rope, Routing, Sampled, Timing, Weights, Window,
};

impl Allocator for Cuda {
    type Matrix = Matrix;
    type Stack = Stack;
    type Exact = Buffer;
    type Vector = Buffer;
    type Rows = Rows;
    type Picks = Picks;

    fn matrix(&mut self, weights: &Weights<'_>) -> Result<Matrix> {
        Matrix::new(weights, &mut self.queue, self.packing_threads)
    }

    fn stack(&mut self, matrices: Vec<Matrix>) -> Result<Stack> {
        Stack::new(matrices, &self.queue.stream)
    }

    fn exact(&mut self, weights: &Weights<'_>) -> Result<Buffer> {
        if self.queue.stream.is_surveying() {
            return self.queue.stream.allocate(4 * weights.outputs() * weights.inputs());
        }
        let row = |output| (0..weights.inputs()).map(move |input| weights.value(output, input));
        self.vector(&Vec::from_iter((0..weights.outputs()).flat_map(row)))
    }

    fn vector(&mut self, values: &[f32]) -> Result<Buffer> {
        self.queue.stream.upload(values)
    }

    fn rows(&mut self, capacity: usize, width: usize) -> Result<Rows> {
        Ok(Rows {
            memory: self.queue.stream.allocate(4 * padded_rows(capacity) * width)?,
            width,
            len: 0,
        })
    }

    fn picks(&mut self, capacity: usize, width: usize) -> Result<Picks> {
        Ok(Picks {
            memory: self.queue.stream.allocate(4 * padded_rows(capacity) * (width + 1))?,
            width,
        })
    }

    fn table(&mut self, ids: &[u32], width: usize) -> Result<Picks> {
        let lists =
            ids.chunks(width).flat_map(|ids| [width as u32].into_iter().chain(ids.iter().copied()));
        Ok(Picks { memory: self.queue.stream.upload(&Vec::from_iter(lists))?, width })
    }
}

impl Cuda {
    /// Copies `width` channels of each head. Each place has the width of its rows.
    fn copy_heads(
        &mut self,
        from: (Address, usize),
        stride: usize,
        to: (Address, usize),
        [rows, heads, width]: [usize; 3],
    ) {
        self.pointwise(
            "copy_heads",
            [rows, heads * width],
            &[&from.0, &from.1, &stride, &to.0, &to.1, &width, &heads],
        );
    }

    fn normalize(
        &mut self,
        from: Address,
        gain: Address,
        eps: f32,
        to: Address,
        [rows, width]: [usize; 2],
    ) {
        let grid = Grid::new([rows, 1, 1], width / 4);
        self.queue.launch(Module::Pointwise, "rms_norm", grid, &[&from, &gain, &eps, &to, &width]);
    }
}

impl Backend for Cuda {
    fn device(&self) -> Device {
        let (card, compiler) = (&self.queue.stream.card, &self.compiler.version);
        let operands = if self.block_scaled { "block-scaled" } else { "bf16" };
        let target = format!("sm_{} {operands} nvrtc-{compiler}", card.architecture);
        Device {
            kind: "cuda",
            arithmetic: format!("cuda {target}"),
            kernels: format!("{target} on {}", card.name),
        }
    }

    fn allocate_cache(&mut self, bytes: usize) -> Result<Arc<dyn CacheMemory>> {
        self.cache = None;
        let memory = CardMemory::new(bytes, &self.queue.stream.card, &self.compiler)?;
        Ok(self.cache.insert(Arc::new(memory)).clone())
    }

    fn begin(&mut self, batch: &Batch) {
        // The last batch is about to be overwritten.
        let finished = if self.queue.is_idle() { Ok(()) } else { self.finish() };
        let begun = finished.and_then(|()| self.step.load(batch));
        self.queue.note(begun);
        self.queue.expect_wait();
        if self.queue.timer.profiling == Profiling::Kernels {
            self.profiled_batch.copy_from(batch);
        }
    }

    fn embed(&mut self, table: &Matrix, out: &mut Rows) {
        let (module, grid) =
            (Module::Embed(table.format), Grid::channels(self.step.rows, out.width.div_ceil(16)));
        self.queue.launch(
            module,
            "embed",
            grid,
            &[&self.step.place, &table.place, &out.resize(self.step.rows)],
        );
    }

    fn matmul(&mut self, input: &Rows, products: &mut [(&Matrix, &mut Rows)]) {
        self.multiply(input, products);
    }

    fn matmul_groups(&mut self, input: &Rows, groups: &Stack, out: &mut Rows) {
        self.multiply_groups(input, groups, out);
    }

    fn split(&mut self, input: &Rows, heads: usize, parts: [&mut Rows; 2]) {
        for (skipped, out) in [0, parts[0].width / heads].into_iter().zip(parts) {
            let (from, to) =
                ((input.start() + 4 * skipped, input.width), (out.resize(input.len), out.width));
            self.copy_heads(from, input.width / heads, to, [input.len, heads, out.width / heads]);
        }
    }

    fn join(&mut self, parts: [&Rows; 2], heads: usize, out: &mut Rows) {
        for (skipped, part) in [0, parts[0].width / heads].into_iter().zip(parts) {
            let (width, to) = (part.width / heads, (out.resize(part.len) + 4 * skipped, out.width));
            self.copy_heads((part.start(), part.width), width, to, [part.len, heads, width]);
        }
    }

    fn repeat(&mut self, input: &Rows, out: &mut Rows) {
        let (from, to) = ((input.start(), input.width), (out.resize(input.len), out.width));
        self.copy_heads(from, 0, to, [input.len, out.width / input.width, input.width]);
    }

    fn add(&mut self, rows: &mut Rows, other: &Rows) {
        self.pointwise("add", [rows.len, rows.width], &[rows, other, &other.width, &rows.width]);
    }

    fn sum_ranks(&mut self, rows: &mut Rows) {
        let ranks = self.queue.exchange.ranks();
        if ranks == 1 {
            return;
        }
        let (shape, bytes) = ([rows.len, rows.width], 2 * rows.len * rows.width);
        let [own, all] = self.queue.scratch([bytes, ranks * bytes]);
        self.pointwise("narrow", shape, &[rows, &own, &rows.width]);
        self.queue.gather(own, all, bytes);
        self.pointwise("sum_ranks", shape, &[&all, &ranks, rows, &rows.width]);
    }

    fn add_bias(&mut self, rows: &mut Rows, bias: &Buffer) {
        self.pointwise("add", [rows.len, rows.width], &[rows, bias, &0, &rows.width]);
    }

    fn rms_norm(&mut self, input: &Rows, gain: &Buffer, eps: f32, out: &mut Rows) {
        let width = gain.bytes / 4;
        let stretches = [input.len * (input.width / width), width];
        self.normalize(input.start(), gain.start, eps, out.resize(input.len), stretches);
    }

    fn normalize_heads(&mut self, rows: &mut Rows, head_width: usize, eps: f32) {
        let heads = [rows.len * (rows.width / head_width), head_width];
        self.normalize(rows.start(), Address::default(), eps, rows.start(), heads);
    }

    fn centre(&mut self, rows: &mut Rows) {
        let grid = Grid::new([rows.len, 1, 1], rows.width / 4);
        self.queue.launch(Module::Pointwise, "centre", grid, &[rows, &rows.width]);
    }

    fn swiglu(&mut self, gate: &mut Rows, up: &Rows, limit: f32) {
        self.pointwise("swiglu", [up.len, up.width], &[gate, up, &limit, &up.width]);
    }

    fn angles(&mut self, frequencies: &Buffer, group_tokens: usize, out: &mut Rows) {
        let (step, rows, pairs) = (self.step.place, self.step.rows, out.width / 2);
        self.pointwise(
            "angles",
            [rows, pairs],
            &[&step, frequencies, &group_tokens, &out.resize(rows), &pairs],
        );
    }

    fn rope(&mut self, rows: &mut Rows, angles: &Rows, rope: Rope) {
        let Rope { head_width, first_channel, pairing, backwards } = rope;
        let (pairs, adjacent) = (angles.width / 2, pairing == Pairing::Adjacent);
        let direction: f32 = if backwards { -1.0 } else { 1.0 };
        self.pointwise(
            "rope",
            [rows.len, rows.width / head_width * pairs],
            &[
                rows,
                &rows.width,
                angles,
                &pairs,
                &head_width,
                &first_channel,
                &adjacent,
                &direction,
            ],
        );
    }

    fn read_streams(
        &mut self,
        from: &Rows,
        mixer: &Mixer<Self>,
        weights: &mut Rows,
        out: &mut Rows,
    ) {
        self.weigh_streams(from, mixer, weights, out);
    }

    fn write_streams(&mut self, to: &mut Rows, weights: &Rows, update: &Rows) {
        self.mix_streams(to, weights, update);
    }

    fn compress(
        &mut self,
        values: &Rows,
        gates: &Rows,
        bias: &Buffer,
        carry: Carry,
        out: &mut Rows,
    ) {
        let (sums, width, to) =
            (Slotted::new(self.cache_start(), carry.place), out.width, out.resize(values.len));
        self.queue.launch(
            Module::Cache,
            "compress",
            Grid::new([values.len, width.div_ceil(256), 1], width),
            &[
                &self.step.place,
                values,
                gates,
                bias,
                &sums,
                &carry.group_tokens,
                &carry.overlaps,
                &to,
                &width,
            ],
        );
    }

    fn store(&mut self, rows: &Rows, to: Paged) {
        assert_eq!(rows.width, to.heads * to.row.width);
        let grid = Grid::new([rows.len, to.heads, 1], 32);
        self.queue.launch(Module::Cache, "store", grid, &[&self.step.place, rows, &self.paged(to)]);
    }

    fn store_window(&mut self, rows: &Rows, to: Window) {
        let (format, place) =
            (arguments::RowFormat::from(to.row), Slotted::new(self.cache_start(), to.place));
        let grid = Grid::new([rows.len, 1, 1], 32);
        self.queue.launch(
            Module::Cache,
            "store_window",
            grid,
            &[&self.step.place, rows, &format, &place, &to.tokens],
        );
    }

    fn preceding(&mut self, rows: &Rows, last: Window, out: &mut Rows) {
        let (last, to) = (Slotted::new(self.cache_start(), last.place), out.resize(self.step.rows));
        let (grid, step) = (Grid::channels(out.len, out.width), self.step.place);
        self.queue.launch(Module::Cache, "preceding", grid, &[&step, rows, &last, &to, &out.width]);
    }

    fn select(&mut self, queries: &Rows, weights: &Rows, keys: Paged, out: &mut Picks) {
        self.pick_entries(queries, weights, keys, out);
    }

    fn attend_latent(&mut self, attention: &Latent<'_, Self>, out: &mut Rows) {
        self.attend_to_latents(attention, out);
    }

    fn route(&mut self, logits: &mut Rows, routing: &Routing<Self>, out: &mut Picks) {
        self.choose_experts(logits, routing, out);
    }

    fn add_experts(
        &mut self,
        input: &Rows,
        routes: (&Picks, &Rows),
        experts: &Experts<Self>,
        limit: f32,
        out: &mut Rows,
    ) {
        self.visit_experts(input, routes, experts, limit, out);
    }

    fn attend(&mut self, queries: &Rows, keys: Paged, values: Paged, out: &mut Rows) {
        self.attend_to_all(queries, keys, values, out);
    }

    fn select_outputs(&mut self, input: &Rows, out: &mut Rows) {
        let ((numbers, count), width) = (self.step.outputs, input.width);
        self.pointwise(
            "gather_rows",
            [count, width],
            &[input, &numbers, &out.resize(count), &width],
        );
    }

    fn write(&mut self, values: &[f32], rows: &mut Rows) -> Result<()> {
        self.finish()?;
        let given = values.len() / rows.width;
        let to = rows.resize(if given == self.step.tokens { self.step.rows } else { given });
        self.queue.stream.copy_in(&[(to, bytemuck::cast_slice(values))])
    }

    fn finish(&mut self) -> Result<()> {
        self.issue().and_then(|()| self.queue.wait())
    }

    fn capture(&mut self) -> Result<()> {
        let not_decode = || BackendError::Cuda("only a decode step can be a graph".into());
        self.queue.capture(self.step.bucket.ok_or_else(not_decode)?)?;
        self.queue.wait()
    }

    fn profile(&mut self, profiling: Profiling) -> Vec<Timing> {
        self.queue.timer.reset(profiling)
    }

    fn read(&mut self, rows: &Rows) -> Result<Vec<f32>> {
        self.finish()?;
        let len = if rows.len == self.step.rows { self.step.tokens } else { rows.len };
        self.queue.stream.download(rows.start(), len * rows.width)
    }

    fn read_picks(&mut self, picks: &Picks) -> Result<Vec<Vec<u32>>> {
        self.finish()?;
        let lists = self
            .queue
            .stream
            .download::<u32>(picks.memory.start, self.step.tokens * (picks.width + 1))?;
        let ids = |list: &[u32]| {
            list[1..]
                .iter()
                .copied()
                .take(if list[0] == NOWHERE { 0 } else { list[0] as usize })
                .collect()
        };
        Ok(lists.chunks(picks.width + 1).map(ids).collect())
    }

    fn sample(
        &mut self,
        logits: &Rows,
        draws: &[Draw],
    ) -> Result<Vec<std::result::Result<Sampled, NotFinite>>> {
        if draws.is_empty() {
            return self.finish().map(|()| Vec::new());
        }
        self.issue()?;
        let drawn = self.draw(logits, draws);
        self.queue.exchange.share(drawn)
    }
}
