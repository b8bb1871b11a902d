// Attention over an f32 cache, which rounds nothing. It is plain and slow: a block has one head of
// one token. The host defines KEY_WIDTH and VALUE_WIDTH.
#include "visible.cuh"

// A block has a thread for each row of a tile.
constexpr u32 ROWS = 32;
constexpr u32 KEY_PAIRS = ceil_div(KEY_WIDTH, 2);
constexpr u32 VALUE_PAIRS = ceil_div(VALUE_WIDTH, 2);

struct Shared {
  Pair query[KEY_PAIRS];
  Pair mixed[VALUE_PAIRS];
  const u8* values[ROWS];
  float scores[ROWS];
  float weights[ROWS];
};

DEVICE Span cached(const u8* row) { return Span(reinterpret_cast<const float*>(row)); }

DEVICE float dot(const Pair* query, const Span& key) {
  float sum = 0.0F;
  for (u32 at = 0; at < KEY_PAIRS; ++at) {
    const Pair own = key.pair<KEY_WIDTH>(2 * at);
    sum = fmaf(query[at].low, own.low, fmaf(query[at].high, own.high, sum));
  }
  return sum;
}

// Gives what its scores are multiplied by.
DEVICE float load_query(const Attention& job, Pair* to) {
  const Span query = Span(job.queries, blockIdx.x).from(blockIdx.y * KEY_WIDTH);
  float squares = 0.0F;
  EACH_ITEM(at, KEY_PAIRS) {
    const Pair own = query.pair<KEY_WIDTH>(2 * at);
    squares = fmaf(own.low, own.low, fmaf(own.high, own.high, squares));
    to[at] = job.rotation.turn(own, blockIdx.x, 2 * at);
  }
  if (job.query_eps < 0.0F) return job.scale;
  return job.scale / sqrtf(over_lanes(squares, Sum{}) / KEY_WIDTH + job.query_eps);
}

// Tokens lie along x, and heads along y.
KERNEL(attend, ROWS, Step step, IN_PLACE(Attention) job) {
  __shared__ Shared shared;
  if (step.tokens[blockIdx.x].is_idle()) return;
  const Visible visible(step, job, blockIdx.x);
  const u32 cached_head = blockIdx.y / job.group;
  const float factor = load_query(job, shared.query);
  EACH_ITEM(at, VALUE_PAIRS) shared.mixed[at] = {};
  float most = job.sinks ? job.sinks[blockIdx.y] : LOWEST;
  float total = job.sinks ? 1.0F : 0.0F;

  for (u32 start = 0; start < visible.count; start += ROWS) {
    __syncthreads();
    const u8* key = visible.locate(job, job.keys, cached_head, start + lane());
    shared.values[lane()] =
        job.values.start ? visible.locate(job, job.values, cached_head, start + lane()) : key;
    shared.scores[lane()] = key ? factor * dot(shared.query, cached(key)) : LOWEST;
    __syncthreads();
    const u32 rows = smaller(ROWS, visible.count - start);
    const float before = most;
    for (u32 row = 0; row < rows; ++row) most = larger(most, shared.scores[row]);
    shared.weights[lane()] = expf(shared.scores[lane()] - most);
    __syncthreads();
    const float rescale = expf(before - most);
    total *= rescale;
    for (u32 row = 0; row < rows; ++row) total += shared.weights[row];
    EACH_ITEM(at, VALUE_PAIRS) {
      Pair sum = {shared.mixed[at].low * rescale, shared.mixed[at].high * rescale};
      for (u32 row = 0; row < rows; ++row) {
        const Pair value = cached(shared.values[row]).pair<VALUE_WIDTH>(2 * at);
        const float weight = shared.weights[row];
        sum = {fmaf(weight, value.low, sum.low), fmaf(weight, value.high, sum.high)};
      }
      shared.mixed[at] = sum;
    }
  }

  if (visible.has_nan) total = not_a_number();
  const Span out = Span(job.out, blockIdx.x).from(blockIdx.y * VALUE_WIDTH);
  EACH_ITEM(at, VALUE_PAIRS) {
    const Pair mean = {shared.mixed[at].low / total, shared.mixed[at].high / total};
    out.set_pair<VALUE_WIDTH>(2 * at, job.rotation.turn(mean, blockIdx.x, 2 * at, -1.0F));
  }
}
