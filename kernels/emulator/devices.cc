// The driver's calls that find GPUs and make their contexts current.
#include <sys/mman.h>

#include <cstdio>
#include <cstring>

#include "gpu.h"

using namespace emulator;

namespace {

thread_local std::vector<CUcontext> pushed;

}  // namespace

CUresult cuInit(unsigned /*flags*/) {
  if (const CUresult planted = enter(__func__)) return planted;
  const Lock lock(everything);
  while (gpus.size() < setting("EMULATED_CARDS", 8)) {
    CUctx_st& gpu = gpus.emplace_back();
    gpu.ordinal = int(gpus.size() - 1);
    gpu.free_bytes = gpu.bytes = setting("EMULATED_CARD_MB", 1024) << 20;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    gpu.memory = static_cast<char*>(mmap(nullptr, gpu.bytes, PROT_NONE, flags, -1, 0));
    if (gpu.memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    // Where few bytes are ever written, huge pages would back far more than those.
    madvise(gpu.memory, gpu.bytes, execution() == Execution::All ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    gpu.free[gpu.memory] = gpu.bytes;
  }
  return gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = int(setting("EMULATED_DRIVER", CUDA_VERSION));
  return enter(__func__);
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "an error of the emulated card";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = int(gpus.size());
  return enter(__func__);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return size_t(ordinal) < gpus.size() ? enter(__func__) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  const char* remark = execution() == Execution::All ? "" : " that skips kernels";
  std::snprintf(name, length, "Emulated card%s", remark);
  return enter(__func__);
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::memset(uuid, 1 + device, sizeof *uuid);
  return enter(__func__);
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  *bytes = gpus.at(device).bytes;
  return enter(__func__);
}

// Clocks are zero, so that no figure from here passes for a GPU's.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const std::map<CUdevice_attribute, size_t> known = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, setting("EMULATED_ARCH", 120) / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, setting("EMULATED_ARCH", 120) % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, int(setting("EMULATED_SMS", 4))},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 0},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 0},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 0},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, setting("EMULATED_GPUDIRECT", 0)},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 0},
      {CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0},
      {CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, 0},
      {CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, 0xE0 + device},
      {CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, 0},
  };
  if (!known.contains(attribute)) return CUDA_ERROR_NOT_SUPPORTED;
  *value = int(known.at(attribute));
  return enter(__func__);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &gpus.at(device);
  (*context)->is_retained = true;
  return enter(__func__);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) { return enter(__func__); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = gpus.at(device).is_retained;
  return enter(__func__);
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return enter(__func__);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return enter(__func__);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  pushed.push_back(current);
  return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (pushed.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = current;
  current = pushed.back();
  pushed.pop_back();
  return enter(__func__);
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  *device = current->ordinal;
  return enter(__func__);
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  if (!context && !current) return CUDA_ERROR_INVALID_CONTEXT;
  *id = 1 + (context ? context : current)->ordinal;
  return enter(__func__);
}
