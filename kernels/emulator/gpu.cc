#include "gpu.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <sstream>

namespace emulator {

// Never destroyed, since other threads may still be calling when the process exits.
std::mutex& everything = *new std::mutex;
std::condition_variable& progress = *new std::condition_variable;
std::deque<CUctx_st>& gpus = *new std::deque<CUctx_st>;
thread_local CUcontext current = nullptr;

namespace {

// EMULATED_FAILURE is `CALL ERROR`, and then optionally the GPU and how many calls succeed first.
struct PlantedFailure {
  std::string call;
  int error = 0;
  int gpu = -1;
  std::atomic<long> spared = 0;

  PlantedFailure() {
    std::istringstream words{std::string(text_setting("EMULATED_FAILURE"))};
    long first = 0;
    words >> call >> error >> gpu >> first;
    spared = first;
  }
};

}  // namespace

CUresult enter(const char* call) {
  static auto& planted = *new PlantedFailure;
  if (current) ++current->ledger.driver_calls;
  const bool is_here = planted.gpu < 0 || (current && current->ordinal == planted.gpu);
  const std::string_view versioned = call;
  const bool is_named = planted.call == versioned.substr(0, versioned.find("_v"));
  const bool fails = is_named && is_here && planted.spared-- <= 0;
  return fails ? CUresult(planted.error) : CUDA_SUCCESS;
}

CUcontext gpu_at(const void* address) {
  for (CUctx_st& gpu : gpus) {
    if (size_t(static_cast<const char*>(address) - gpu.memory) < gpu.bytes) return &gpu;
  }
  return nullptr;
}

}  // namespace emulator

namespace {

// Each allocation is followed by at least this much poison, which must still be there at its end.
constexpr size_t GAP = 256;

size_t with_gap(size_t bytes) { return (bytes + 2 * GAP - 1) / GAP * GAP; }

bool is_poisoned() { return emulator::execution() == emulator::Execution::All; }

// Stands for GPUDirect, by letting the network stack reach the GPUs' memory.
bool is_exposed() {
  static const bool exposed = emulator::setting("EMULATED_GPUDIRECT", 0) != 0;
  return exposed;
}

CUctx_st* opened = nullptr;

}  // namespace

void CUctx_st::open() {
  if (opened == this || emulator::execution() == emulator::Execution::None) return;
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
  if (wanted > bytes || taken > free_bytes || found == free.end()) return nullptr;
  const auto [start, size] = *found;
  free.erase(found);
  if (size > taken) free[start + taken] = size - taken;
  used[start] = wanted;
  free_bytes -= taken;
  ledger.note_allocation(*this);
  if (is_poisoned()) {
    open();
    std::memset(start, 0xFF, taken);
    close();
  }
  return start;
}

void CUctx_st::release(char* allocation) {
  const auto found = used.find(allocation);
  if (found == used.end()) return fail("a free", "it names no allocation");
  size_t size = with_gap(found->second);
  if (is_poisoned()) {
    open();
    const auto is_poison = [](char byte) { return byte == -1; };
    if (!std::all_of(allocation + found->second, allocation + size, is_poison)) {
      fail("a kernel", "it wrote past the end of an allocation");
    }
    std::memset(allocation, 0xFF, size);
    close();
  }
  used.erase(found);
  free_bytes += size;
  if (const auto next = free.extract(allocation + size)) size += next.mapped();
  const auto own = free.emplace(allocation, size).first;
  if (own != free.begin() && std::prev(own)->first + std::prev(own)->second == allocation) {
    std::prev(own)->second += size;
    free.erase(own);
  }
}

bool CUctx_st::charge(size_t wanted) {
  if (wanted > free_bytes) return false;
  free_bytes -= wanted;
  ledger.note_allocation(*this);
  return true;
}

std::map<char*, size_t>::const_iterator CUctx_st::allocation_at(const void* address) const {
  char* byte = const_cast<char*>(static_cast<const char*>(address));
  const auto after = used.upper_bound(byte);
  if (after == used.begin()) return used.end();
  const auto before = std::prev(after);
  return byte <= before->first + before->second ? before : used.end();
}

bool CUctx_st::check(const void* start, size_t length) {
  const auto found = allocation_at(start);
  const char* end = static_cast<const char*>(start) + length;
  if (found != used.end() && end <= found->first + found->second) return true;
  fail("a copy", "it lies outside this card's allocations");
  return false;
}

CUresult CUctx_st::block(const char* call) {
  if (is_mid_gather()) fail(call, "it may block while another rank's gather waits for this one");
  return failure;
}

void CUctx_st::fail(const char* what, const char* why) {
  std::fprintf(stderr, "the emulated card stopped at %s: %s\n", what, why);
  failure = CUDA_ERROR_LAUNCH_FAILED;
}

CUresult CUstream_st::push(emulator::Node node) {
  if (captured) {
    captured->push_back(std::move(node));
  } else {
    if (node.on_launch) node.on_launch();
    tasks.push_back(std::move(node.run));
    ++queued;
  }
  return gpu->failure;
}

CUresult CUstream_st::run_until(size_t count, emulator::Lock& lock) {
  // A task that waits for other GPUs lets go of the lock.
  emulator::progress.wait(lock, [&] { return !is_running || done >= count; });
  while (done < count) {
    is_running = true;
    const emulator::Task task = std::move(tasks.front());
    tasks.pop_front();
    gpu->open();
    if (gpu->failure == CUDA_SUCCESS) task(lock);
    ++done;
    is_running = false;
  }
  CUctx_st::close();
  emulator::progress.notify_all();
  return gpu->failure;
}
