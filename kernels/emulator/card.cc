#include "card.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace emulator {

std::mutex everything;
std::condition_variable progress;

size_t setting(const char* name, size_t otherwise) {
  const char* value = std::getenv(name);
  return value ? std::strtoull(value, nullptr, 10) : otherwise;
}

}  // namespace emulator

namespace {

// Each allocation is followed by at least this much poison, which must still be there at its end.
constexpr size_t GAP = 256;

size_t with_gap(size_t bytes) { return (bytes + 2 * GAP - 1) / GAP * GAP; }

// Stands for GPUDirect, by letting the network stack reach the cards' memory.
bool is_exposed() {
  static const bool exposed = emulator::setting("EMULATED_GPUDIRECT", 0) != 0;
  return exposed;
}

CUctx_st* opened = nullptr;

}  // namespace

void CUctx_st::open() {
  if (opened == this) return;
  close();
  mprotect(memory, bytes, PROT_READ | PROT_WRITE);
  opened = this;
}

void CUctx_st::close() {
  if (opened && !is_exposed()) mprotect(opened->memory, opened->bytes, PROT_NONE);
  opened = nullptr;
}

char* CUctx_st::allocate(size_t wanted) {
  const size_t taken = with_gap(wanted);
  const auto fits = [&](const auto& stretch) { return stretch.second >= taken; };
  const auto found = std::find_if(free.begin(), free.end(), fits);
  if (wanted > bytes || found == free.end()) return nullptr;
  const auto [start, size] = *found;
  free.erase(found);
  if (size > taken) free[start + taken] = size - taken;
  used[start] = wanted;
  open();
  std::memset(start, 0xFF, taken);
  close();
  return start;
}

void CUctx_st::release(char* allocation) {
  const auto found = used.find(allocation);
  if (found == used.end()) return fail("a free", "it names no allocation");
  size_t size = with_gap(found->second);
  open();
  if (!std::all_of(allocation + found->second, allocation + size, [](char c) { return c == -1; })) {
    fail("a kernel", "it wrote past the end of an allocation");
  }
  std::memset(allocation, 0xFF, size);
  close();
  used.erase(found);
  if (const auto next = free.extract(allocation + size)) size += next.mapped();
  const auto own = free.emplace(allocation, size).first;
  if (own != free.begin() && std::prev(own)->first + std::prev(own)->second == allocation) {
    std::prev(own)->second += size;
    free.erase(own);
  }
}

bool CUctx_st::check(const void* start, size_t length) {
  const char* end = static_cast<const char*>(start) + length;
  const auto after = used.upper_bound(const_cast<char*>(static_cast<const char*>(start)));
  if (after != used.begin() && end <= std::prev(after)->first + std::prev(after)->second)
    return true;
  fail("a copy", "it lies outside this card's allocations");
  return false;
}

void CUctx_st::fail(const char* what, const char* why) {
  std::fprintf(stderr, "the emulated card stopped at %s: %s\n", what, why);
  failure = CUDA_ERROR_LAUNCH_FAILED;
}

void CUstream_st::push(emulator::Task task) {
  if (captured) return captured->push_back(std::move(task));
  tasks.push_back(std::move(task));
  ++queued;
}

CUresult CUstream_st::run_until(size_t count, emulator::Lock& lock) {
  // A task that waits for other cards lets go of the lock.
  emulator::progress.wait(lock, [&] { return !is_running || done >= count; });
  while (done < count) {
    is_running = true;
    const emulator::Task task = std::move(tasks.front());
    tasks.pop_front();
    card->open();
    if (card->failure == CUDA_SUCCESS) task(lock);
    ++done;
    is_running = false;
  }
  CUctx_st::close();
  emulator::progress.notify_all();
  return card->failure;
}
