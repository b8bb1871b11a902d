// The driver's calls that allocate, pin, describe and copy memory.
#include <cstring>

#include "gpu.h"

using namespace emulator;

namespace {

auto& pinned = *new std::map<const char*, size_t>;
// Copies from the host of this size do not end until it changes.
size_t held_copy_bytes = 0;
bool is_holding = false;

char* pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

bool overlaps_pinned(const void* host, size_t bytes) {
  const char* start = static_cast<const char*>(host);
  const auto after = pinned.lower_bound(start + bytes);
  return after != pinned.begin() && start < std::prev(after)->first + std::prev(after)->second;
}

// A copy of pageable memory waits in the driver, which must not happen beside a step's gathers.
CUresult check_pageable(const char* call, const void* host, CUstream stream) {
  const bool blocks = stream->has_gathers && !overlaps_pinned(host, 1);
  return blocks ? stream->gpu->block(call) : CUDA_SUCCESS;
}

CUresult allocate(CUdeviceptr* address, size_t bytes) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (const CUresult failure = current->block("an allocation")) return failure;
  *address = CUdeviceptr(current->allocate(bytes));
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

// Baton fills and copies within a GPU only for the sake of its cache.
CUresult edit(const char* call, CUstream stream, const Task& task) {
  return on(call, stream, [&](Lock&) {
    if (stream == current->ledger.graph_stream) current->ledger.count_for_pages();
    return stream->push({task});
  });
}

}  // namespace

// For tests: copies of `bytes` from the host stay under way until this is called with 0.
extern "C" void emulated_hold_copies(size_t bytes) {
  const Lock lock(everything);
  held_copy_bytes = bytes;
  progress.notify_all();
}

extern "C" void emulated_await_held_copy() {
  Lock lock(everything);
  progress.wait(lock, [] { return is_holding; });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return on(__func__, nullptr, [&](Lock&) {
    *free = current->free_bytes;
    *total = current->bytes;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return on(__func__, stream, [&](Lock&) {
    return stream->captured ? CUDA_ERROR_INVALID_VALUE : allocate(address, bytes);
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return on(__func__, nullptr, [&](Lock&) {
    const CUresult result = allocate(address, bytes);
    current->ledger.cache = pointer(*address);
    current->ledger.cache_size = result == CUDA_SUCCESS ? bytes : 0;
    return result;
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return on(__func__, stream, [&](Lock&) {
    current->block("a free");
    return stream->push({[=](Lock&) { stream->gpu->release(pointer(address)); }});
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return on(__func__, nullptr, [&](Lock& lock) {
    current->block("a free");
    for (CUstream stream : current->streams) {
      if (!stream->is_running) stream->run_until(stream->queued, lock);
    }
    current->release(pointer(address));
    return current->failure;
  });
}

CUresult cuMemHostRegister(void* host, size_t bytes, unsigned /*flags*/) {
  return on(__func__, nullptr, [&](Lock&) {
    if (overlaps_pinned(host, bytes)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    pinned.emplace(static_cast<char*>(host), bytes);
    return current->block("pinning");
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned /*flags*/) {
  return on(__func__, nullptr, [&](Lock&) {
    *address = CUdeviceptr(host);
    return overlaps_pinned(host, 1) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuMemHostUnregister(void* host) {
  return on(__func__, nullptr, [&](Lock&) {
    const bool was_pinned = pinned.erase(static_cast<char*>(host)) == 1;
    return was_pinned ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  return on(__func__, nullptr, [&](Lock&) {
    const auto found = current->allocation_at(pointer(address));
    if (found == current->used.end()) return CUDA_ERROR_NOT_FOUND;
    if (start) *start = CUdeviceptr(found->first);
    if (bytes) *bytes = found->second;
    return CUDA_SUCCESS;
  });
}

// Memory that the driver does not know has zeros for attributes.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  CUcontext gpu = gpu_at(pointer(address));
  for (unsigned at = 0; at < count; ++at) {
    switch (attributes[at]) {
      case CU_POINTER_ATTRIBUTE_CONTEXT:
        *static_cast<CUcontext*>(values[at]) = gpu;
        break;
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *static_cast<unsigned*>(values[at]) = gpu ? CU_MEMORYTYPE_DEVICE : 0;
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *static_cast<int*>(values[at]) = gpu ? gpu->ordinal : CU_DEVICE_INVALID;
        break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        *static_cast<bool*>(values[at]) = false;
        break;
      case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        *static_cast<uint64_t*>(values[at]) = 0;
        break;
      default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
  }
  return enter(__func__);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (!gpu_at(pointer(address))) return CUDA_ERROR_INVALID_VALUE;
  return cuPointerGetAttributes(1, &attribute, &value, address);
}

CUresult cuPointerSetAttribute(const void* /*value*/, CUpointer_attribute /*attribute*/,
                               CUdeviceptr address) {
  return gpu_at(pointer(address)) ? enter(__func__) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  const auto fill = [=](Lock&) {
    if (!stream->gpu->check(pointer(to), bytes) || execution() != Execution::All) return;
    std::memset(pointer(to), byte, bytes);
  };
  return edit(__func__, stream, fill);
}

// Pageable memory is read at once, as the driver stages it, and pinned memory as late as can be.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return on(__func__, stream, [&](Lock&) {
    check_pageable("a copy from pageable memory", from, stream);
    const char* source = static_cast<const char*>(from);
    const bool is_late = overlaps_pinned(from, 1) || execution() == Execution::None;
    const auto copy = [=,
                       staged = std::vector(source, source + (is_late ? 0 : bytes))](Lock& lock) {
      if (bytes == held_copy_bytes) {
        is_holding = true;
        progress.notify_all();
        progress.wait(lock, [&] { return bytes != held_copy_bytes; });
        is_holding = false;
        stream->gpu->open();
      }
      if (!stream->gpu->check(pointer(to), bytes) || execution() == Execution::None) return;
      std::memcpy(pointer(to), is_late ? source : staged.data(), bytes);
    };
    return stream->push({copy});
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const auto copy = [=](Lock&) {
    if (!stream->gpu->check(pointer(from), bytes)) return;
    execution() == Execution::None ? std::memset(to, 0, bytes)
                                   : std::memcpy(to, pointer(from), bytes);
  };
  return on(__func__, stream, [&](Lock&) {
    check_pageable("a copy to pageable memory", to, stream);
    return stream->push({copy});
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const auto copy = [=](Lock&) {
    CUctx_st& gpu = *stream->gpu;
    if (!gpu.check(pointer(from), bytes) || !gpu.check(pointer(to), bytes)) return;
    gpu.ledger.copied_bytes += bytes;
    if (execution() == Execution::All) std::memcpy(pointer(to), pointer(from), bytes);
  };
  return edit(__func__, stream, copy);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (!gpu_at(pointer(to))) return cuMemcpyDtoHAsync(pointer(to), from, bytes, stream);
  if (!gpu_at(pointer(from))) return cuMemcpyHtoDAsync(to, pointer(from), bytes, stream);
  return cuMemcpyDtoDAsync(to, from, bytes, stream);
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget /*target*/,
                                    CUflushGPUDirectRDMAWritesScope /*scope*/) {
  return on(__func__, nullptr, [](Lock&) { return CUDA_SUCCESS; });
}
