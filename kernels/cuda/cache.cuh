// The passes that write the KV cache and a request's windows, or read a window.
#pragma once

#include "cached_rows.cuh"

// A warp to a head.
struct Store {
  Rows from;
  Paged to;
  u32 heads;

  DEVICE void run(const Step& step, u32 row) const {
    const Token token = step.tokens[row];
    if (token.is_idle() || (token.position + 1) % to.tokens_per_entry != 0) return;
    const u32 entry = token.position / to.tokens_per_entry;
    for (u32 head = warp(); head < heads; head += blockDim.x / 32) {
      encode_row(to.row, Span(from, row).from(head * to.row.width),
                 to.locate(step.pages + token.first_page, head, entry));
    }
  }
};

struct StoreWindow {
  Rows from;
  Ring to;
  RowFormat format;

  DEVICE void run(const Step& step, u32 row) const {
    const Token token = step.tokens[row];
    if (warp() > 0 || token.is_idle() || row + to.tokens < token.draft_row) return;
    encode_row(format, Span(from, row), to.destination(token, row));
  }
};

// Rounds a step's window rows as later steps will find them.
struct EncodeRows {
  Rows from;
  u8* to;
  RowFormat format;

  DEVICE void run(const Step& /*step*/, u32 row) const {
    if (warp() == 0) encode_row(format, Span(from, row), to + u64(row) * format.bytes);
  }
};

struct Preceding {
  Rows from;
  Rows to;
  Slotted last;
  u32 width;

  DEVICE void run(const Step& step, u32 row) const {
    const Token token = step.tokens[row];
    const Span before = row == token.first_row
                            ? Span(reinterpret_cast<const float*>(last.locate(token.slot)))
                            : Span(from, row - 1);
    EACH_EIGHT(first, width) {
      Span(to, row).store(first, width, token.position == 0 ? Eight{} : before.load(first, width));
    }
  }
};
