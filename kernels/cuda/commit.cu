// Accepts each draft as far as it has the tokens that were drawn, and moves those tokens' held
// rows into the state. Drafts lie along x, and rings along y.
#include "common.cuh"

KERNEL(commit, 256, Step step, const Draft* drafts, const Ring* rings) {
  const Draft draft = drafts[blockIdx.x];
  const Ring ring = rings[blockIdx.y];
  const Token* tokens = step.tokens + draft.first_row;
  const u32 drafted = tokens->end_row - draft.first_row;
  u32 accepted = 0;
  while (accepted < drafted && tokens[accepted].id == step.sampled[draft.first_draw + accepted]) {
    ++accepted;
  }
  for (u32 nth = accepted - smaller(accepted, ring.tokens); nth < accepted; ++nth) {
    const Token token = tokens[nth];
    const auto* from = reinterpret_cast<const u16*>(ring.destination(token, draft.first_row + nth));
    auto* to = reinterpret_cast<u16*>(ring.locate(token.slot, token.position));
    EACH_ITEM(at, ring.row_bytes / 2) to[at] = from[at];
  }
}
