// Calls that a CUDA-aware UCX links against, for features that the emulated GPU lacks.

namespace {

constexpr int CUDA_NOT_SUPPORTED = 801;
constexpr int NVML_DRIVER_NOT_LOADED = 9;

}  // namespace

#define UNSUPPORTED(name) \
  extern "C" int name() { return CUDA_NOT_SUPPORTED; }

UNSUPPORTED(cuCtxGetApiVersion)
UNSUPPORTED(cuDeviceGetUuid)
UNSUPPORTED(cuGetProcAddress_v2)
UNSUPPORTED(cuIpcCloseMemHandle)
UNSUPPORTED(cuIpcGetMemHandle)
UNSUPPORTED(cuIpcOpenMemHandle_v2)
UNSUPPORTED(cuMemAddressFree)
UNSUPPORTED(cuMemAddressReserve)
UNSUPPORTED(cuMemAllocManaged)
UNSUPPORTED(cuMemCreate)
UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemGetAllocationGranularity)
UNSUPPORTED(cuMemGetAllocationPropertiesFromHandle)
UNSUPPORTED(cuMemImportFromShareableHandle)
UNSUPPORTED(cuMemMap)
UNSUPPORTED(cuMemPoolDestroy)
UNSUPPORTED(cuMemPoolExportPointer)
UNSUPPORTED(cuMemPoolExportToShareableHandle)
UNSUPPORTED(cuMemPoolImportFromShareableHandle)
UNSUPPORTED(cuMemPoolImportPointer)
UNSUPPORTED(cuMemPoolSetAccess)
UNSUPPORTED(cuMemRangeGetAttribute)
UNSUPPORTED(cuMemRelease)
UNSUPPORTED(cuMemRetainAllocationHandle)
UNSUPPORTED(cuMemSetAccess)
UNSUPPORTED(cuMemUnmap)
UNSUPPORTED(cuMemcpyHtoD_v2)

#define WITHOUT_NVML(name) \
  extern "C" int name() { return NVML_DRIVER_NOT_LOADED; }

WITHOUT_NVML(nvmlDeviceGetFieldValues)
WITHOUT_NVML(nvmlDeviceGetGpuFabricInfo)
WITHOUT_NVML(nvmlDeviceGetHandleByIndex_v2)
WITHOUT_NVML(nvmlDeviceGetNvLinkRemotePciInfo_v2)
WITHOUT_NVML(nvmlInit_v2)
WITHOUT_NVML(nvmlShutdown)

extern "C" const char* nvmlErrorString() { return "the emulated card has no NVML"; }
