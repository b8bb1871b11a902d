// What attention is given, and the cached rows that a token sees: its sliding window, then its
// entries.
#pragma once

#include "cached_rows.cuh"

struct Attention {
  Paged keys;
  // Null for MLA, whose values are the first channels of the keys.
  Paged values;
  TopkIndices topk;
  Slotted window;
  // This step's rows of the window, which have not been stored in it yet.
  const u8* new_rows;
  // Each head's attention sink, or null.
  const float* sinks;
  Rows queries;
  Rows out;
  // Turns the queries, and the results back.
  Rotation rotation;
  // For tokens that see several parts: each head's parts, and a counter for each row and block
  // along y.
  Pair* parts;
  u32* arrivals;
  u32 window_tokens;
  // If not 0, each sequence has so many rows, which see each other and the whole window before.
  u32 draft_tokens;
  u32 heads;
  // How many query heads share a KV head.
  u32 group;
  float scale;
  // If not negative, each query is divided by its root mean square.
  float query_eps;
  // The rows of this launch.
  u32 first_row;
  u32 end_row;
  // What one block takes. It has several tokens only if each sees all tokens up to itself.
  u32 block_tokens;
  u32 block_heads;

  DEVICE u32 blocks_per_group() const { return ceil_div(group, block_heads); }
  DEVICE u32 cached_head() const { return blockIdx.y / blocks_per_group(); }
};

struct Visible {
  u32 row;
  Token token;
  const u32* pages;
  const u32* chosen;
  // How many of the step's later rows it sees.
  u32 ahead;
  u32 in_window;
  u32 count;
  bool has_nan;

  DEVICE Visible(const Step& step, const Attention& job, u32 row)
      : row(row),
        token(step.tokens[row]),
        pages(step.pages + token.first_page),
        chosen(job.topk.lists ? job.topk.of(row) : nullptr),
        ahead(job.draft_tokens > 0 ? token.end_row - 1 - row : 0),
        in_window(smaller(token.position + ahead + 1, job.window_tokens + job.draft_tokens)),
        count(in_window),
        has_nan(chosen && chosen[0] == HAS_NAN) {
    if (chosen) {
      count += has_nan ? 0 : chosen[0];
    } else if (job.keys.start) {
      count += (token.position + 1) / job.keys.tokens_per_entry;
    }
  }

  DEVICE const u8* locate(const Attention& job, const Paged& pool, u32 head, u32 at) const {
    if (at >= count) return nullptr;
    if (at >= in_window) {
      return pool.locate(pages, head, chosen ? chosen[1 + at - in_window] : at - in_window);
    }
    const u32 age = in_window - 1 - at;
    if (age <= row + ahead - token.first_row) {
      return job.new_rows + u64(row + ahead - age) * pool.row.bytes;
    }
    const u64 place = (token.position + ahead - age) % job.window_tokens;
    return job.window.locate(token.slot) + place * pool.row.bytes;
  }
};
