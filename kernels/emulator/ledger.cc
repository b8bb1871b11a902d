#include "ledger.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "gpu.h"

namespace emulator {
namespace {

constexpr size_t SECTOR_BYTES = 32;

// One write to a line, since a cluster's processes share the file.
void append(const CUctx_st& gpu, const char* event, const std::string& fields) {
  static const char* path = std::getenv("EMULATED_LEDGER");
  static const int file = path ? open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644) : -1;
  if (!path) return;
  const std::string line = R"({"event":")" + std::string(event) + R"(","gpu":)" +
                           std::to_string(gpu.ordinal) + fields + "}\n";
  if (write(file, line.data(), line.size()) != ssize_t(line.size())) std::abort();
}

const CUctx_st* counted = nullptr;
size_t mmas = 0;

// A set of sectors of the counted GPU.
struct Sectors {
  std::vector<bool> has;
  std::vector<size_t> listed;

  void add(const void* address, size_t bytes, const Sectors* unless) {
    if (!counted) return;
    const size_t offset = static_cast<const char*>(address) - counted->memory;
    if (offset >= counted->bytes) return;
    for (size_t at = offset / SECTOR_BYTES; at * SECTOR_BYTES < offset + bytes; ++at) {
      if (has[at] || (unless && unless->has[at])) continue;
      listed.push_back(at);
      has[at] = true;
    }
  }

  size_t take_bytes() {
    for (const size_t sector : listed) has[sector] = false;
    return SECTOR_BYTES * std::exchange(listed, {}).size();
  }
};

auto& loaded = *new Sectors;
auto& stored = *new Sectors;

}  // namespace

void Ledger::start_step(const CUctx_st& gpu, size_t new_rows) {
  std::ostringstream fields;
  const auto take = [&](const char* name, size_t value) {
    fields << ",\"" << name << "\":" << value;
  };
  take("rows", std::exchange(rows, new_rows));
  take("launches", std::exchange(launches, 0));
  fields << ",\"is_graph\":" << std::boolalpha << std::exchange(is_graph, runs_graph);
  take("driver_calls", driver_calls.exchange(0));
  take("waits", std::exchange(waits, 0));
  take("page_calls", std::exchange(page_calls, 0));
  take("peer_bytes", std::exchange(peer_bytes, 0));
  take("copied_bytes", std::exchange(copied_bytes, 0));
  take("cache_bytes", std::exchange(cache_bytes, 0));
  take("last_product_bytes", std::exchange(last_product_bytes, 0));
  take("attention_bytes", std::exchange(attention_bytes, 0));
  take("attention_mmas", std::exchange(attention_mmas, 0));
  take("stream_bytes", std::exchange(stream_bytes, 0));
  take("stream_mixes", std::exchange(stream_mixes, 0));
  take("allocations", std::exchange(allocations, 0));
  take("peak_bytes", peak_bytes);
  append(gpu, "step", fields.str());
}

void Ledger::note_handover(const CUctx_st& gpu) {
  if (launches > 0) start_step(gpu, 0);
}

void Ledger::note_launch(const CUctx_st& gpu, const std::string& kernel, size_t blocks_x,
                         Loads loads) {
  if (kernel == "embed") start_step(gpu, blocks_x);
  ++launches;
  cache_bytes += loads.cache;
  if (kernel == "multiply") last_product_bytes = loads.all;
  if (kernel == "attend") {
    attention_bytes += loads.all;
    attention_mmas += loads.mmas;
  }
  const bool mixes = kernel == "mix_streams";
  if (std::exchange(has_just_mixed, mixes) || mixes) stream_bytes += loads.moved;
  stream_mixes += mixes;
}

void Ledger::count_for_pages() {
  if (driver_calls > 0) --driver_calls;
  ++page_calls;
}

void Ledger::note_allocation(const CUctx_st& gpu) {
  ++allocations;
  peak_bytes = std::max(peak_bytes, gpu.bytes - gpu.free_bytes);
}

void Ledger::note_event(const CUctx_st& gpu, const char* event) { append(gpu, event, ""); }

void start_counting_loads(const CUctx_st& gpu) {
  counted = &gpu;
  mmas = 0;
  for (Sectors* sectors : {&loaded, &stored}) sectors->has.resize(gpu.bytes / SECTOR_BYTES);
}

void note_load(const void* address, size_t bytes) { loaded.add(address, bytes, &stored); }
void note_mma() { ++mmas; }

Loads finish_counting_loads() {
  const Ledger& ledger = counted->ledger;
  Loads loads;
  for (const size_t sector : loaded.listed) {
    const size_t into_cache = counted->memory + sector * SECTOR_BYTES - ledger.cache;
    loads.cache += into_cache < ledger.cache_size ? SECTOR_BYTES : 0;
  }
  loads.all = loaded.take_bytes();
  loads.moved = loads.all + stored.take_bytes();
  loads.mmas = mmas;
  counted = nullptr;
  return loads;
}

}  // namespace emulator

// What g++ calls before each load and store, under `-fsanitize=kernel-address`.
// NOLINTBEGIN(bugprone-reserved-identifier): the names are the compiler's.
extern "C" {
void __asan_loadN_noabort(const void* address, size_t bytes) {
  emulator::note_load(address, bytes);
}
void __asan_storeN_noabort(const void* address, size_t bytes) {
  emulator::stored.add(address, bytes, nullptr);
}
#define OF_SIZE(bytes)                                                                             \
  void __asan_load##bytes##_noabort(const void* address) { __asan_loadN_noabort(address, bytes); } \
  void __asan_store##bytes##_noabort(const void* address) { __asan_storeN_noabort(address, bytes); }
OF_SIZE(1)
OF_SIZE(2)
OF_SIZE(4)
OF_SIZE(8)
OF_SIZE(16)
void __asan_handle_no_return() {}
}
// NOLINTEND(bugprone-reserved-identifier)
