// Products of activations and packed weights. The host defines ENCODING and BLOCK_SCALED, and the
// shape of a block: each warp has TILES tiles of 16 outputs and COLUMNS columns of 8 tokens.
//
// A sum is always eight slices of the inputs, added in order. With SPLIT each warp of a block takes
// one slice, which suits few tokens. Without it each warp walks all slices of its own outputs, and
// the warps share the activations. Both give the same bits.
#include "weights.cuh"

constexpr u32 WARPS = 8;
constexpr u32 TOKENS = 8 * COLUMNS;

// The matrix and the rows of one block. Which outputs it computes follows from `blockIdx.x`.
struct BlockWork {
  Matrix matrix;
  const float* input;
  u32 input_width;
  // The input row of each row, or null if they are the same.
  const u32* sources;
  float* out;
  u32 out_width;
  u32 first_row;
  u32 rows;

  DEVICE u32 steps() const { return ceil_div(matrix.inputs, 64) << matrix.high_precision; }

  // The row of this lane's token in `column`.
  DEVICE const float* row(u32 column) const {
    const u32 at = first_row + 8 * column + lane() / 4;
    if (at >= first_row + rows) return nullptr;
    return input + u64(sources ? sources[at] : at) * input_width;
  }

  DEVICE Packed weights(u32 tile, u32 step) const {
    const u64 own = smaller(tile, ceil_div(matrix.outputs, 16) - 1);
    return load_weights(
        matrix, (own * steps() + smaller(step, steps() - 1)) >> matrix.high_precision, lane());
  }

  DEVICE Channels channels(const float* row, u32 step) const {
    return load_channels(row, matrix.inputs, step >> matrix.high_precision);
  }

  DEVICE Operand operand(Channels channels, u32 step) const {
    if (!BLOCK_SCALED && (step & matrix.high_precision) == 1) {
#pragma unroll
      for (u32 at = 0; at < 16; ++at) {
        float& value = channels.runs[at / 8][at % 8];
        value -= low_bf16(bf16_pair(value, 0.0F));
      }
    }
    return round_channels(channels);
  }

  DEVICE void write(u32 tile, u32 column, u32 at, float sum) const {
    const u32 output = 16 * tile + lane() / 4 + 8 * (at / 2);
    const u32 token = 8 * column + 2 * (lane() % 4) + at % 2;
    if (output < matrix.outputs && token < rows) {
      out[u64(first_row + token) * out_width + output] = sum * matrix.overall;
    }
  }
};

#if SPLIT

// Steps whose weights are loaded together, to keep memory busy.
constexpr u32 AHEAD = ceil_div(8, QUADS* COLUMNS);

DEVICE void run(const BlockWork& work) {
  __shared__ float slices[WARPS][TILES * COLUMNS * 4][32];
  const u32 first_tile = blockIdx.x * TILES;
  if (16 * first_tile >= work.matrix.outputs) return;
  const u32 slice = ceil_div(work.steps(), WARPS);
  const u32 end = smaller(work.steps(), (warp() + 1) * slice);
  const float* rows[COLUMNS];
#pragma unroll
  for (u32 column = 0; column < COLUMNS; ++column) rows[column] = work.row(column);

  float sums[TILES][COLUMNS][4] = {};
  for (u32 first = warp() * slice; first < end; first += AHEAD) {
    Packed packed[AHEAD][TILES];
#pragma unroll
    for (u32 at = 0; at < AHEAD * TILES; ++at) {
      const u32 step = smaller(first + at / TILES, end - 1);
      packed[at / TILES][at % TILES] = work.weights(first_tile + at % TILES, step);
    }
#pragma unroll
    for (u32 ahead = 0; ahead < AHEAD; ++ahead) {
      if (first + ahead >= end) break;
      Fragments weights[TILES];
#pragma unroll
      for (u32 tile = 0; tile < TILES; ++tile) weights[tile] = Fragments(packed[ahead][tile]);
#pragma unroll
      for (u32 column = 0; column < COLUMNS; ++column) {
        if (8 * column >= work.rows) break;
        const Operand operand =
            work.operand(work.channels(rows[column], first + ahead), first + ahead);
#pragma unroll
        for (u32 tile = 0; tile < TILES; ++tile)
          weights[tile].multiply(operand, sums[tile][column]);
      }
    }
  }

#pragma unroll
  for (u32 at = 0; at < TILES * COLUMNS * 4; ++at) {
    slices[warp()][at][lane()] = sums[at / 4 / COLUMNS][at / 4 % COLUMNS][at % 4];
  }
  __syncthreads();
  for (u32 at = warp(); at < TILES * COLUMNS * 4; at += WARPS) {
    float total = 0.0F;
    for (const auto& sums_of_slice : slices) total += sums_of_slice[at][lane()];
    work.write(first_tile + at / 4 / COLUMNS, at / 4 % COLUMNS, at % 4, total);
  }
}

#else

static_assert(COLUMNS == WARPS, "each warp rounds one column for all");

DEVICE void run(const BlockWork& work) {
  __shared__ Quad staged[2][COLUMNS][2][32];
  if (16 * blockIdx.x * WARPS * TILES >= work.matrix.outputs) return;
  const u32 first_tile = (blockIdx.x * WARPS + warp()) * TILES;
  const u32 slice = ceil_div(work.steps(), WARPS);
  const u32 rows = 16 * first_tile < work.matrix.outputs ? work.rows : 0;
  const float* row = work.row(warp());

  Channels channels = work.channels(row, 0);
  Packed packed[TILES];
#pragma unroll
  for (u32 tile = 0; tile < TILES; ++tile) packed[tile] = work.weights(first_tile + tile, 0);
  float totals[TILES][COLUMNS][4] = {};
  for (u32 first = 0; first < work.steps(); first += slice) {
    float sums[TILES][COLUMNS][4] = {};
    for (u32 step = first; step < smaller(work.steps(), first + slice); ++step) {
      const Operand own = work.operand(channels, step);
      staged[step % 2][warp()][0][lane()] = own.halves[0];
      staged[step % 2][warp()][1][lane()] = own.halves[1];
      // The next step's loads are under way while this one multiplies.
      channels = work.channels(row, step + 1);
      Fragments weights[TILES];
#pragma unroll
      for (u32 tile = 0; tile < TILES; ++tile) {
        weights[tile] = Fragments(packed[tile]);
        packed[tile] = work.weights(first_tile + tile, step + 1);
      }
      __syncthreads();
#pragma unroll
      for (u32 column = 0; column < COLUMNS; ++column) {
        if (8 * column >= rows) break;
        const auto& halves = staged[step % 2][column];
        const Operand operand = {{halves[0][lane()], halves[1][lane()]}};
#pragma unroll
        for (u32 tile = 0; tile < TILES; ++tile)
          weights[tile].multiply(operand, sums[tile][column]);
      }
    }
#pragma unroll
    for (u32 at = 0; at < TILES * COLUMNS * 4; ++at) {
      totals[at / 4 / COLUMNS][at / 4 % COLUMNS][at % 4] +=
          sums[at / 4 / COLUMNS][at / 4 % COLUMNS][at % 4];
    }
  }
#pragma unroll
  for (u32 at = 0; at < TILES * COLUMNS * 4; ++at) {
    work.write(first_tile + at / 4 / COLUMNS, at / 4 % COLUMNS, at % 4,
               totals[at / 4 / COLUMNS][at / 4 % COLUMNS][at % 4]);
  }
}

#endif

struct Product {
  Matrix matrix;
  float* out;
};

// Up to three products of one input, along z.
KERNEL(multiply, 256, const float* input, u32 rows, Product first, Product second, Product third) {
  const Product own = blockIdx.z == 0 ? first : blockIdx.z == 1 ? second : third;
  const u32 row = blockIdx.y * TOKENS;
  run({own.matrix, input, own.matrix.inputs, nullptr, own.out, own.matrix.outputs, row,
       smaller(rows - row, TOKENS)});
}

// Groups lie along z. Matrices of another encoding are another module's.
KERNEL(multiply_groups, 256, const float* input, u32 rows, u32 width, const Matrix* matrices,
       const u32* first_inputs, float* out) {
  const Matrix own = matrices[blockIdx.z];
  const u32 row = blockIdx.y * TOKENS;
  if (own.encoding != ENCODING) return;
  run({own, input + first_inputs[blockIdx.z], width, nullptr, out + blockIdx.z * own.outputs,
       gridDim.z * own.outputs, row, smaller(rows - row, TOKENS)});
}

// Runs lie along y, and up to two stacks along z. Each visit has a row of output.
KERNEL(multiply_experts, 256, const float* input, const u32* sources, const Run* runs,
       const Matrix* first, float* first_out, const Matrix* second, float* second_out) {
  const Run own = runs[blockIdx.y];
  if (own.visits == 0) return;
  const Matrix matrix = (blockIdx.z == 0 ? first : second)[own.expert];
  if (matrix.encoding != ENCODING) return;
  run({matrix, input, matrix.inputs, sources, blockIdx.z == 0 ? first_out : second_out,
       matrix.outputs, own.first_visit, own.visits});
}
