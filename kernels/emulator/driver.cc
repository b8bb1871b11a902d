// The part of the CUDA driver's interface that Baton uses, apart from modules and launches.
#include <sys/mman.h>

#include <cstdio>
#include <cstring>

#include "card.h"
#include "grid.h"

using emulator::everything;
using emulator::Lock;
using emulator::setting;

struct CUevent_st {
  CUstream stream = nullptr;
  size_t count = 0;
};

struct CUgraph_st {
  std::vector<emulator::Task> tasks;
};

struct CUgraphExec_st {
  std::vector<emulator::Task> tasks;
};

namespace {

// Never destroyed, since other threads may still be calling when the process exits.
auto& cards = *new std::deque<CUctx_st>;
auto& pinned = *new std::map<const char*, size_t>;
thread_local CUcontext current = nullptr;

char* pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

bool is_pinned(const void* host) {
  const char* byte = static_cast<const char*>(host);
  const auto after = pinned.upper_bound(byte);
  return after != pinned.begin() && byte < std::prev(after)->first + std::prev(after)->second;
}

// Runs a call under the lock, if this thread's context is that of `stream`.
template <class Call>
CUresult on(CUstream stream, Call call) {
  Lock lock(everything);
  if (!current || (stream && stream->card != current)) return CUDA_ERROR_INVALID_CONTEXT;
  return call(lock);
}

CUresult push(CUstream stream, emulator::Task task) {
  return on(stream, [&](Lock&) {
    stream->push(std::move(task));
    return stream->card->failure;
  });
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) {
  const Lock lock(everything);
  while (cards.size() < setting("EMULATED_CARDS", 8)) {
    CUctx_st& card = cards.emplace_back();
    card.bytes = setting("EMULATED_CARD_MB", 1024) << 20;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    card.memory = static_cast<char*>(mmap(nullptr, card.bytes, PROT_NONE, flags, -1, 0));
    if (card.memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    madvise(card.memory, card.bytes, MADV_HUGEPAGE);
    card.free[card.memory] = card.bytes;
  }
  return cards.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = int(setting("EMULATED_DRIVER", CUDA_VERSION));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = int(cards.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return size_t(ordinal) < cards.size() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  std::snprintf(name, length, "Emulated card");
  return CUDA_SUCCESS;
}

// Clocks are zero, so that no figure from here passes for a card's.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const std::map<CUdevice_attribute, size_t> known = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, setting("EMULATED_ARCH", 120) / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, setting("EMULATED_ARCH", 120) % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 0},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 0},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 0},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, setting("EMULATED_GPUDIRECT", 0)},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 0},
  };
  if (!known.contains(attribute)) return CUDA_ERROR_NOT_SUPPORTED;
  *value = int(known.at(attribute));
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &cards.at(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return on(nullptr, [&](Lock&) {
    *free = 0;
    *total = current->bytes;
    for (const auto& stretch : current->free) *free += stretch.second;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return on(stream, [&](Lock&) {
    if (bytes == 0 || (stream && stream->captured)) return CUDA_ERROR_INVALID_VALUE;
    *address = CUdeviceptr(current->allocate(bytes));
    return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return cuMemAllocAsync(address, bytes, nullptr);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return push(stream, [=](Lock&) { stream->card->release(pointer(address)); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return on(nullptr, [&](Lock& lock) {
    for (CUstream stream : current->streams) stream->run_until(stream->queued, lock);
    current->release(pointer(address));
    return current->failure;
  });
}

CUresult cuMemHostRegister(void* host, size_t bytes, unsigned /*flags*/) {
  return on(nullptr, [&](Lock&) {
    const bool is_new = pinned.emplace(static_cast<char*>(host), bytes).second;
    return is_new ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  });
}

CUresult cuMemHostUnregister(void* host) {
  return on(nullptr, [&](Lock&) {
    const bool was_pinned = pinned.erase(static_cast<char*>(host)) == 1;
    return was_pinned ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  return push(stream, [=](Lock&) {
    if (stream->card->check(pointer(to), bytes)) std::memset(pointer(to), byte, bytes);
  });
}

// Pageable memory is read at once, as the driver stages it, and pinned memory as late as can be.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  const char* source = static_cast<const char*>(from);
  const bool is_late = (Lock(everything), is_pinned(from));
  return push(stream, [=, staged = std::vector(source, source + (is_late ? 0 : bytes))](Lock&) {
    if (!stream->card->check(pointer(to), bytes)) return;
    std::memcpy(pointer(to), is_late ? source : staged.data(), bytes);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return push(stream, [=](Lock&) {
    if (stream->card->check(pointer(from), bytes)) std::memcpy(to, pointer(from), bytes);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return push(stream, [=](Lock&) {
    if (!stream->card->check(pointer(from), bytes) || !stream->card->check(pointer(to), bytes))
      return;
    std::memcpy(pointer(to), pointer(from), bytes);
  });
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget /*target*/,
                                    CUflushGPUDirectRDMAWritesScope /*scope*/) {
  return on(nullptr, [](Lock&) { return CUDA_SUCCESS; });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return on(nullptr, [&](Lock&) {
    *stream = current->streams.emplace_back(new CUstream_st);
    (*stream)->card = current;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return on(stream, [&](Lock& lock) {
    if (stream->captured) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return stream->run_until(stream->queued, lock);
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return on(stream, [&](Lock& lock) {
    const CUresult result = stream->run_until(stream->queued, lock);
    std::erase(current->streams, stream);
    delete stream;
    return result;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return on(stream, [&](Lock&) {
    *event = {stream, stream->queued};
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return push(stream, [mark = *event](Lock& lock) {
    if (mark.stream) mark.stream->run_until(mark.count, lock);
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return on(stream, [&](Lock&) {
    if (stream->captured) return CUDA_ERROR_ILLEGAL_STATE;
    stream->captured.emplace();
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return on(stream, [&](Lock&) {
    if (!stream->captured) return CUDA_ERROR_ILLEGAL_STATE;
    *graph = new CUgraph_st{std::move(*stream->captured)};
    stream->captured.reset();
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, u64 /*flags*/) {
  *ready = new CUgraphExec_st{graph->tasks};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  return on(stream, [&](Lock&) {
    for (const emulator::Task& task : graph->tasks) stream->push(task);
    return stream->card->failure;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  delete graph;
  return CUDA_SUCCESS;
}
