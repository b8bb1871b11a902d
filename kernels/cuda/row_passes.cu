// Runs several small operations in one launch. The host defines MOST_PASSES and MAX_HC_MULT.
//
// A pass is one block's work on one row, and rows lie along x. Passes that depend on each other
// form a chain, which one block runs in order. Chains lie along y.
#include "cache.cuh"
#include "compressor.cuh"
#include "engram.cuh"
#include "operands.cuh"
#include "pointwise.cuh"
#include "routing.cuh"
#include "streams.cuh"

// In the order of `src/cuda/passes.rs`.
// clang-format off
#define EACH_KIND(X)                                                                            \
  X(Add) X(AddGated) X(AddVisits) X(Angles) X(Centre) X(CopyHeads) X(EncodeRows) X(ListTokens)  \
  X(MeanStreams) X(Norm) X(PlanVisits) X(Pool) X(Preceding) X(ReadStreams) X(Rope) X(Round)     \
  X(Route) X(Store) X(StoreCarry) X(StoreWindow) X(SumParts) X(Swiglu) X(WeighStreams)          \
  X(Widen) X(WriteStreams)
// clang-format on

#define NAME(Type) Type,
enum class Kind : u16 { EACH_KIND(NAME) };

struct Pass {
  Kind kind;
  u16 chain;
  u32 rows;
  // The struct of that kind.
  u64 body[11];
};

struct Passes {
  Pass all[MOST_PASSES];
};

#define RUN(Type)                                                    \
  case Kind::Type:                                                   \
    static_assert(sizeof(Type) <= sizeof(pass.body));                \
    reinterpret_cast<const Type*>(pass.body)->run(step, blockIdx.x); \
    break;

// A bound of 512 threads keeps the registers low enough for two blocks of 256 on a multiprocessor.
KERNEL(row_passes, MAX_HC_MULT <= 4 ? 512 : 256, Step step, IN_PLACE(Passes) passes, u32 count) {
  for (u32 nth = 0; nth < count; ++nth) {
    const Pass& pass = passes.all[nth];
    if (pass.chain != blockIdx.y || blockIdx.x >= pass.rows) continue;
    switch (pass.kind) { EACH_KIND(RUN) }
    __syncthreads();
  }
}
