// The emulated GPUs' memory and streams. One lock guards them all.
#pragma once

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "ledger.h"
#include "settings.h"

namespace emulator {

using Lock = std::unique_lock<std::mutex>;
using Task = std::function<void(Lock&)>;

// What a stream or a graph holds.
struct Node {
  Task run;
  // Called whenever the node is put on a stream to be run, which is when a GPU would start it.
  std::function<void()> on_launch = nullptr;
};

extern std::mutex& everything;
extern std::condition_variable& progress;
extern std::deque<CUctx_st>& gpus;
extern thread_local CUcontext current;

// Notes a call to the driver, and gives the error that EMULATED_FAILURE has for it.
CUresult enter(const char* call);

// Runs the body of a call under the lock, if this thread's context is that of `stream`.
template <class Body>
CUresult on(const char* call, CUstream stream, Body body);

// The GPU whose memory has `address`, or null.
CUcontext gpu_at(const void* address);

}  // namespace emulator

// A GPU, which is also its one context. Its memory faults unless one of its own tasks is running.
struct CUctx_st {
  int ordinal = 0;
  bool is_retained = false;
  char* memory = nullptr;
  size_t bytes = 0;
  // The sizes of the free stretches and of the allocations, by their addresses.
  std::map<char*, size_t> free;
  std::map<char*, size_t> used;
  // Less than those stretches, once the driver and NCCL have taken memory for themselves.
  size_t free_bytes = 0;
  std::vector<CUstream> streams;
  // As on a real GPU, a failed task fails all that follows.
  CUresult failure = CUDA_SUCCESS;
  // Whether some ranks of its NCCL group have launched a gather that others have not.
  std::function<bool()> is_mid_gather = [] { return false; };
  emulator::Ledger ledger;

  // New memory is full of 0xFF, which is NaN in every format. Gives null if there is no room.
  char* allocate(size_t wanted);
  void release(char* allocation);
  // Takes memory that has no address, and says whether there was enough.
  bool charge(size_t wanted);
  // The allocation that has `address`, with its size, or `used.end()`.
  std::map<char*, size_t>::const_iterator allocation_at(const void* address) const;
  // Fails the GPU unless the bytes lie within one allocation.
  bool check(const void* start, size_t length);
  // For a call that may wait for the whole process's GPUs, which would deadlock with NCCL.
  CUresult block(const char* call);
  void fail(const char* what, const char* why);

  // Opens this GPU's memory, and closes any other's.
  void open();
  static void close();
};

// Tasks run only when something waits for them, so a missing wait gives a wrong answer.
struct CUstream_st {
  CUctx_st* gpu = nullptr;
  std::deque<emulator::Task> tasks;
  std::optional<std::vector<emulator::Node>> captured;
  // How many captures have begun on it.
  size_t captures = 0;
  size_t queued = 0;
  size_t done = 0;
  bool is_running = false;
  bool has_gathers = false;

  CUresult push(emulator::Node node);
  // Runs the first `count` tasks that were ever queued.
  CUresult run_until(size_t count, emulator::Lock& lock);
};

template <class Body>
CUresult emulator::on(const char* call, CUstream stream, Body body) {
  if (const CUresult planted = enter(call)) return planted;
  Lock lock(everything);
  if (!current || (stream && stream->gpu != current)) return CUDA_ERROR_INVALID_CONTEXT;
  if (current->ledger.is_beside_graphs(stream)) current->ledger.count_for_pages();
  return body(lock);
}
