// What kernels are given. `src/cuda/arguments.rs` has the host's side of each struct.
#ifndef BATON_TYPES
#define BATON_TYPES

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// The widest load.
struct alignas(16) Quad {
  u32 words[4];

  constexpr u32& operator[](u32 at) { return words[at]; }
  constexpr u32 operator[](u32 at) const { return words[at]; }
};

struct Token {
  u32 id;
  u32 position;
  u32 slot;
  // The rows of its sequence in this step. A row that only fills up a graph's bucket has none.
  u32 first_row;
  u32 end_row;
  u32 first_page;
  // Where the sequence's draft begins, or `end_row`, and how many draft rows come before it.
  u32 draft_row;
  u32 first_held;

  constexpr bool is_idle() const { return end_row == 0; }
};

struct Step {
  const Token* tokens;
  const u32* pages;
  // The tokens of the last draws.
  const u32* sampled;

  // An id with the top bit set is the number of one of those draws.
  constexpr u32 token_id(u32 row) const {
    const u32 id = tokens[row].id;
    return id >> 31 == 0 ? id : sampled[id & 0x7FFFFFFF];
  }
};

enum Dtype : u32 { CACHE_F32, CACHE_BF16, CACHE_FP8 };

struct RowFormat {
  Dtype dtype;
  u32 width;
  u32 bf16_tail;
  u32 bytes;
};

// One layer of one pool. `start` is null if there is none.
struct Paged {
  u8* start;
  u64 page_bytes;
  u32 entries_per_page;
  u32 tokens_per_entry;
  RowFormat row;

  constexpr u8* locate(const u32* pages, u32 head, u32 entry) const {
    const u64 in_page = head * entries_per_page + entry % entries_per_page;
    return start + pages[entry / entries_per_page] * page_bytes + in_page * row.bytes;
  }
};

// One layer of a piece of per-request state.
struct Slotted {
  u8* start;
  u64 slot_bytes;

  constexpr u8* locate(u32 slot) const { return start + slot * slot_bytes; }
};

// A piece of state as a step writes it: each token replaces the oldest of `tokens` rows.
struct Ring {
  Slotted place;
  // A row for each draft token of the step, which waits here until it is accepted.
  u8* held;
  u32 tokens;
  u32 row_bytes;

  constexpr u8* locate(u32 slot, u32 position) const {
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the host makes no ring without tokens.
    return place.locate(slot) + u64(position % tokens) * row_bytes;
  }

  // Where the step's `row`, which has `token`, puts what it adds.
  constexpr u8* destination(const Token& token, u32 row) const {
    return row < token.draft_row ? locate(token.slot, token.position)
                                 : held + u64(token.first_held + row - token.draft_row) * row_bytes;
  }
};

struct Draft {
  u32 first_row;
  // The draw that judges its first token.
  u32 first_draw;
};

// Activations, as f32 or as bf16. `stride` counts channels.
struct Rows {
  u8* start;
  u32 stride;
  u32 is_rounded;
};

enum Encoding : u16 { F32, BF16, FP8, MXFP8, MXFP4, NVFP4 };

// How a matrix takes its activations. `operands.cuh` has the layouts.
enum Operand : u16 { PLAIN, TWOFOLD, SCALED };

// Packed as `weights.cuh` says.
struct Matrix {
  const Quad* codes;
  const u8* scales;
  u32 outputs;
  u32 inputs;
  float overall;
  Encoding encoding;
  Operand operand;
};

// For each token a length, then space for `width` ids. `lists` is null if there are none.
struct TopkIndices {
  u32* lists;
  u64 width;

  constexpr u32* of(u32 token) const { return lists + token * (width + 1); }
};

// One tile of an expert's visits. A visit is a token routed to an expert on this rank.
struct Run {
  u32 expert;
  u32 first_visit;
  u32 visits;
};

// Stands in place of a list's length if a score that it was chosen from was NaN.
constexpr u32 HAS_NAN = ~0U;
constexpr u32 NOWHERE = ~0U;

#endif
