// Products of activations and packed weights, several to a launch. The host defines WARPS, COLUMNS,
// BLOCK_SCALED, MOST_JOBS and MOST_SHARED_BYTES.
//
// A block has COLUMNS columns of 8 tokens, and each of its WARPS has two tiles of 16 outputs:
//
//                  | column 0 | column 1 | ...     every warp reads all the columns
//   warp 0: tile 0 |  4 sums in each lane
//           tile 1 |                               or tile 0 of `up`, if the job is gated
//   warp 1: ...
//
// The inputs go by in steps of 64. Weights and activations are copied to shared memory some steps
// ahead, in the order in which the lanes take them. Past the edge of a matrix or of the rows a
// block reads the last ones again, so that the loop has no case for edges.
//
// A sum is cut into at most eight slices, by the number of inputs alone, and they are added in
// order. One block walks them all, or each has a block and the last to arrive adds them. So every
// shape of block and of grid gives the same bits.
#include "fragments.cuh"
#include "operands.cuh"

constexpr u32 TOKENS = 8 * COLUMNS;
constexpr u32 SUMS = 2 * COLUMNS * 4;

// One matrix, a block-diagonal one, or a layer's experts.
struct Job {
  // If gated, the result is SwiGLU of the two products, which have one encoding.
  Matrix matrix;
  Matrix up;
  // If not null, these stand in for the two above: one for each group, or for each expert.
  const Matrix* matrices;
  const Matrix* ups;
  // Where each group's inputs begin, in steps.
  const u32* first_steps;
  // For experts. Each visit has a row of output, and a row of input unless there are `sources`.
  const Run* runs;
  const u32* sources;
  // By `Operand`.
  Operands inputs[3];
  Rows out;
  // If each slice has a block: its sums, and a counter for each block's worth of outputs.
  float* slice_sums;
  u32* arrivals;
  float limit;
  u32 is_gated;
  u32 rows;
  // Its blocks count through these from `first_block`, the first fastest.
  u32 slices;
  u32 output_blocks;
  u32 row_blocks;
  u32 first_block;
};

struct Jobs {
  Job all[MOST_JOBS];
};

// This block's share of a job.
struct Share {
  const Job& job;
  // The number of its outputs and rows among the job's.
  u32 number;
  u32 group;
  Run run;

  DEVICE explicit Share(const Job& job)
      : job(job),
        number((blockIdx.x - job.first_block) / job.slices),
        group(number / job.output_blocks / job.row_blocks) {
    const u32 row_block = number / job.output_blocks % job.row_blocks;
    run = job.runs ? job.runs[row_block]
                   : Run{group, row_block * TOKENS, smaller(job.rows - row_block * TOKENS, TOKENS)};
  }

  DEVICE Matrix matrix(u32 tile) const {
    if (tile == 1 && job.is_gated) return job.ups ? job.ups[run.expert] : job.up;
    return job.matrices ? job.matrices[run.expert] : job.matrix;
  }

  // The number in its matrix of one of this warp's tiles.
  DEVICE u32 tile_number(u32 tile) const {
    const u32 own = number % job.output_blocks * WARPS + warp();
    return job.is_gated ? own : 2 * own + tile;
  }

  DEVICE u32 slice() const { return (blockIdx.x - job.first_block) % job.slices; }
};

struct Slicing {
  u32 steps;
  // The steps of each slice but the last.
  u32 length;

  DEVICE explicit Slicing(const Matrix& matrix)
      : steps(ceil_div(matrix.inputs, STEP_INPUTS) << (matrix.operand == TWOFOLD)),
        length(larger(ceil_div(steps, 8), 4U)) {}
};

// A lane's sums over the slices so far. The medium block has no registers left for them.
struct Totals {
#if WARPS == 2
  DEVICE float& operator[](u32 at) {
    __shared__ float all[SUMS][32 * WARPS];
    return all[at][threadIdx.x];
  }
#else
  float all[SUMS];

  DEVICE float& operator[](u32 at) { return all[at]; }
#endif
};

// What a block needs of one step.
template <u32 CODES>
struct Stage {
  Quad codes[WARPS][2][quads_of(CODES) * 32];
  Quad columns[COLUMNS][2][32];
  u32 scales[WARPS][2][16];
};

// Where this lane copies each step from.
template <class Fragment>
struct Sources {
  static constexpr u32 CODES = Fragment::ENCODING;
  static constexpr u32 STEP_BYTES = Fragment::IS_SCALED ? SCALED_STEP_BYTES : BF16_STEP_BYTES;
  static constexpr u32 OWN_COLUMNS = COLUMNS / WARPS;

  const Quad* codes[2];
  // A half of the warp copies each tile's scales.
  const u8* scales;
  const u8* columns[OWN_COLUMNS];
  // 1 if each step of the weights serves two of the activations.
  u32 repeats;

  DEVICE explicit Sources(const Share& share) {
    const Job& job = share.job;
    const Matrix first = share.matrix(0);
    repeats = first.operand == TWOFOLD;
    EACH_OF(tile, 2) {
      const Matrix own = share.matrix(tile);
      const u64 number = smaller(share.tile_number(tile), ceil_div(own.outputs, 16) - 1);
      const u64 step = number * ceil_div(own.inputs, STEP_INPUTS);
      codes[tile] = own.codes + step * quads_of(CODES) * 32 + lane();
      if (tile == 0 || lane() >= 16)
        scales = own.scales + step * scale_bytes_of(CODES) + lane() % 16 * 4;
    }
    const Operands& input = job.inputs[first.operand];
    const u32 skipped = job.first_steps ? job.first_steps[share.group] << repeats : 0;
    EACH_OF(nth, OWN_COLUMNS) {
      const u32 token = 8 * (warp() * OWN_COLUMNS + nth) + lane() / 4;
      const u32 row = share.run.first_visit + smaller(token, share.run.visits - 1);
      columns[nth] = input.start + (job.sources ? job.sources[row] : row) * input.row_bytes +
                     skipped * STEP_BYTES + 16 * (lane() % 4);
    }
  }

  DEVICE void copy(u32 step, Stage<CODES>& to) const {
    const u32 own = step >> repeats;
    EACH_OF(tile, 2) {
      const Quad* from = codes[tile] + u64(own) * (quads_of(CODES) * 32);
      EACH_OF(quad, quads_of(CODES)) {
        copy_async(&to.codes[warp()][tile][32 * quad + lane()], from + 32 * quad);
      }
    }
    if (4 * (lane() % 16) + 1 <= scale_bytes_of(CODES)) {
      copy_word_async(to.scales[warp()][0] + lane(), scales + u64(own) * scale_bytes_of(CODES));
    }
    EACH_OF(nth, OWN_COLUMNS) {
      const u8* from = columns[nth] + u64(step) * STEP_BYTES;
      auto& column = to.columns[warp() * OWN_COLUMNS + nth];
      copy_async(&column[0][lane()], from);
      // The MMA takes a token's scales from the first of its four lanes.
      if (!Fragment::IS_SCALED || lane() % 4 == 0) copy_async(&column[1][lane()], from + 64);
    }
  }
};

template <class Fragment>
DEVICE void multiply_step(const Stage<Fragment::ENCODING>& stage, u32 rows,
                          float (&sums)[2][COLUMNS][4]) {
  // With both tiles at once, the columns are read half as often, if the registers allow it.
  constexpr u32 AT_ONCE = Fragment::ENCODING == F32 ? 1 : 2;
  EACH_OF(first, 2 / AT_ONCE) {
#pragma unroll 1
    for (u32 round = 0; round < Fragment::ROUNDS; ++round) {
      Fragment tiles[AT_ONCE];
      EACH_OF(nth, AT_ONCE) {
        const u32 tile = first + nth;
        tiles[nth].take({stage.codes[warp()][tile], stage.scales[warp()][tile], lane()}, round);
      }
      EACH_OF(column, COLUMNS) {
        if (COLUMNS > 4 && column > 0 && column % 2 == 0 && 8 * column >= rows) break;
        const auto& both = stage.columns[column];
        const Quad operand[2] = {both[0][lane()], both[1][lane()]};
        EACH_OF(nth, AT_ONCE) tiles[nth].multiply(operand, sums[first + nth][column]);
      }
    }
  }
}

// Adds the slices of `length` steps from step `first` to step `end`.
template <class Fragment>
DEVICE void add_slices(const Share& share, u32 first, u32 end, u32 length, Totals& totals) {
  using Own = Stage<Fragment::ENCODING>;
  constexpr u32 STAGES = 4 * sizeof(Own) <= MOST_SHARED_BYTES ? 4 : MOST_SHARED_BYTES / sizeof(Own);
  static_assert(STAGES >= 2);
  Own* stages = reinterpret_cast<Own*>(dynamic_shared());
  const Sources<Fragment> sources(share);
  const auto fetch = [&](u32 step) {
    if (step < end) sources.copy(step, stages[step % STAGES]);
    group_copies();
  };
  for (u32 ahead = 0; ahead < STAGES - 1; ++ahead) fetch(first + ahead);
  for (u32 step = first; step < end;) {
    float sums[2][COLUMNS][4] = {};
    const u32 stop = smaller(end, step + length);
#pragma unroll 1
    for (; step < stop; ++step) {
      await_copies<STAGES - 2>();
      __syncthreads();
      fetch(step + STAGES - 1);
      multiply_step<Fragment>(stages[step % STAGES], share.run.visits, sums);
    }
    EACH_OF(at, SUMS) {
      const float sum = sums[at / 4 / COLUMNS][at / 4 % COLUMNS][at % 4];
      totals[at] = fmaf(sum, Fragment::SHORTFALL, totals[at]);
    }
  }
}

template <class Visit>
DEVICE void with_fragment_of(const Matrix& matrix, Visit visit) {
#if BLOCK_SCALED
  if (matrix.operand == SCALED) {
    if (matrix.encoding == FP8) return visit(BlockScaled<FP8>{});
    if (matrix.encoding == MXFP8) return visit(BlockScaled<MXFP8>{});
    return visit(BlockScaled<MXFP4>{});
  }
#endif
  if (matrix.encoding == BF16) return visit(Widened<BF16>{});
  if (matrix.encoding == FP8) return visit(Widened<FP8>{});
  if (matrix.encoding == MXFP8) return visit(Widened<MXFP8>{});
  if (matrix.encoding == MXFP4) return visit(Widened<MXFP4>{});
  if (matrix.encoding == NVFP4) return visit(Widened<NVFP4>{});
    // The widest blocks have no room for F32.
#if WARPS < 8
  visit(Widened<F32>{});
#endif
}

// Leaves this block's slice in memory. Gives whether it was the last, and then all slices' sum.
DEVICE bool join_slices(const Share& share, u32 slices, Totals& totals) {
  constexpr u32 THREADS = 32 * WARPS;
  const Job& job = share.job;
  float* all = job.slice_sums + u64(share.number) * job.slices * SUMS * THREADS + threadIdx.x;
  EACH_OF(at, SUMS) all[(share.slice() * SUMS + at) * THREADS] = totals[at];
  if (!is_last_to_arrive(job.arrivals + share.number, slices)) return false;
  EACH_OF(at, SUMS) totals[at] = 0.0F;
#pragma unroll 1
  for (u32 slice = 0; slice < slices; ++slice) {
    EACH_OF(at, SUMS) totals[at] += all[(slice * SUMS + at) * THREADS];
  }
  return true;
}

DEVICE void write_out(const Share& share, Totals& totals) {
  const Job& job = share.job;
  const u32 outputs = share.matrix(0).outputs;
  const float overall[2] = {share.matrix(0).overall, share.matrix(1).overall};
  EACH_OF(at, SUMS / 2) {
    const u32 token = at / 4 * 8 + 2 * (lane() % 4) + at % 2;
    if (token >= share.run.visits) continue;
    const Span row = Span(job.out, share.run.first_visit + token).from(share.group * outputs);
    const auto write = [&](u32 tile, float value) {
      const u32 output = 16 * share.tile_number(tile) + lane() / 4 + at % 4 / 2 * 8;
      if (output < outputs) row.set(output, value);
    };
    const Pair both = {totals[at] * overall[0], totals[SUMS / 2 + at] * overall[1]};
    write(0, job.is_gated ? swiglu(both.low, both.high, job.limit) : both.low);
    if (!job.is_gated) write(1, both.high);
  }
}

// The share is worked out again, which frees its registers for the loop.
DEVICE void finish(const Job& job, Totals& totals) {
  const Share share(job);
  const Slicing slicing(share.matrix(0));
  const u32 slices = ceil_div(slicing.steps, slicing.length);
  if (job.slices == 1 || join_slices(share, slices, totals)) write_out(share, totals);
}

// A bound of 512 threads holds the smaller blocks to 128 registers. Older GPUs would spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr u32 THREAD_BOUND = 256;
#else
constexpr u32 THREAD_BOUND = WARPS < 8 ? 512 : 256;
#endif

KERNEL(multiply, THREAD_BOUND, IN_PLACE(Jobs) jobs, u32 count) {
  while (blockIdx.x < jobs.all[count - 1].first_block) --count;
  const Job& job = jobs.all[count - 1];
  const Share share(job);
  if (share.run.visits == 0) return;
  const Matrix matrix = share.matrix(0);
  const Slicing slicing(matrix);
  const u32 first = share.slice() * slicing.length;
  if (first >= slicing.steps) return;

  const u32 end = job.slices > 1 ? smaller(slicing.steps, first + slicing.length) : slicing.steps;
  Totals totals;
  EACH_OF(at, SUMS) totals[at] = 0.0F;
  with_fragment_of(matrix, [&](auto fragment) {
    add_slices<decltype(fragment)>(share, first, end, slicing.length, totals);
  });
  finish(jobs.all[opaque(count) - 1], totals);
}
