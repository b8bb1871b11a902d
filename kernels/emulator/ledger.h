// Counts what each step costs a GPU, and appends it to the file that EMULATED_LEDGER names.
#pragma once

#include <cuda.h>

#include <atomic>
#include <string>

namespace emulator {

// The distinct 32-byte sectors that one launch read, in bytes.
struct Loads {
  size_t all = 0;
  // Those in memory from `cuMemAlloc`, which Baton uses for the cache alone.
  size_t cache = 0;
  // What it wrote, and what it read that it had not written itself.
  size_t moved = 0;
  size_t mmas = 0;
};

// A step lasts from one run of the kernel `embed` to the next.
struct Ledger {
  std::atomic<size_t> driver_calls = 0;
  size_t waits = 0;
  // The calls that wipe, copy or check pages. They are not among the two counts above.
  size_t page_calls = 0;
  CUstream graph_stream = nullptr;
  // Whether the stream is now running the nodes of a graph.
  bool runs_graph = false;
  // What this GPU receives from the others.
  size_t peer_bytes = 0;
  // From one place on this GPU to another.
  size_t copied_bytes = 0;
  const char* cache = nullptr;
  size_t cache_size = 0;

  // Pages are checked on streams of their own.
  [[nodiscard]] bool is_beside_graphs(CUstream stream) const {
    return stream && graph_stream && stream != graph_stream;
  }
  // Moves the call that is under way to `page_calls`.
  void count_for_pages();
  void note_wait(CUstream stream) { waits += is_beside_graphs(stream) ? 0 : 1; }
  void start_step(const CUctx_st& gpu, size_t new_rows);
  // A later stage of a pipeline starts its step with this, and its rows count as 0.
  void note_handover(const CUctx_st& gpu);
  void note_launch(const CUctx_st& gpu, const std::string& kernel, size_t blocks_x, Loads loads);
  void note_allocation(const CUctx_st& gpu);
  static void note_event(const CUctx_st& gpu, const char* event);

 private:
  size_t rows = 0;
  bool is_graph = false;
  size_t launches = 0;
  size_t cache_bytes = 0;
  size_t last_product_bytes = 0;
  size_t attention_bytes = 0;
  size_t attention_mmas = 0;
  // What `mix_streams` and the launch after it have moved, and how often.
  size_t stream_bytes = 0;
  size_t stream_mixes = 0;
  bool has_just_mixed = false;
  size_t allocations = 0;
  size_t peak_bytes = 0;
};

// Between these two calls, kernels that were compiled for `Execution::Once` report their loads.
void start_counting_loads(const CUctx_st& gpu);
Loads finish_counting_loads();
void note_load(const void* address, size_t bytes);
void note_mma();

}  // namespace emulator
