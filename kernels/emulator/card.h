// The emulated cards' memory and streams. One lock guards them all.
#pragma once

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

namespace emulator {

using Lock = std::unique_lock<std::mutex>;
using Task = std::function<void(Lock&)>;

extern std::mutex everything;
extern std::condition_variable progress;

// The number in an environment variable.
size_t setting(const char* name, size_t otherwise);

}  // namespace emulator

// A card, which is also its one context. Its memory faults unless one of its own tasks is running.
struct CUctx_st {
  char* memory = nullptr;
  size_t bytes = 0;
  // The sizes of the free stretches and of the allocations, by their addresses.
  std::map<char*, size_t> free;
  std::map<char*, size_t> used;
  std::vector<CUstream> streams;
  // As on a real card, a failed task fails all that follows.
  CUresult failure = CUDA_SUCCESS;

  // New memory is full of 0xFF, which is NaN in every format. Gives null if there is no room.
  char* allocate(size_t wanted);
  void release(char* allocation);
  // Fails the card unless the bytes lie within one allocation.
  bool check(const void* start, size_t length);
  void fail(const char* what, const char* why);

  // Opens this card's memory, and closes any other's.
  void open();
  static void close();
};

// Tasks run only when something waits for them, so a missing wait gives a wrong answer.
struct CUstream_st {
  CUctx_st* card = nullptr;
  std::deque<emulator::Task> tasks;
  std::optional<std::vector<emulator::Task>> captured;
  size_t queued = 0;
  size_t done = 0;
  bool is_running = false;

  void push(emulator::Task task);
  // Runs the first `count` tasks that were ever queued.
  CUresult run_until(size_t count, emulator::Lock& lock);
};
