// Modules and launches. A "cubin" here is a shared library that `nvrtc.cc` made.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <memory>
#include <string>

#include "card.h"
#include "grid.h"

using emulator::Lock;

struct CUmod_st {
  void* library;
  CUcontext card;
};

struct CUfunc_st {
  std::string name;
  const emulator::Kernel* kernel;
  CUcontext card;
  u32 most_shared_bytes = 48 * 1024;
};

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  if (header.e_machine != EM_X86_64) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  const std::string bytes(static_cast<const char*>(image),
                          header.e_shoff + size_t(header.e_shnum) * header.e_shentsize);
  // The loader knows a library by its path, so each image keeps one descriptor for good.
  static auto& libraries = *new std::map<std::string, void*>;
  const Lock lock(emulator::everything);
  void*& library = libraries[bytes];
  if (!library) {
    const int file = memfd_create("kernels", MFD_CLOEXEC);
    if (write(file, bytes.data(), bytes.size()) != ssize_t(bytes.size())) return CUDA_ERROR_UNKNOWN;
    library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  }
  *module = new CUmod_st{library, nullptr};
  cuCtxGetCurrent(&(*module)->card);
  return library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const void* kernel = dlsym(module->library, ("kernel_" + std::string(name)).c_str());
  *function = new CUfunc_st{name, static_cast<const emulator::Kernel*>(kernel), module->card};
  return kernel ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* /*offset*/, size_t* bytes) {
  if (index >= function->kernel->arguments) return CUDA_ERROR_INVALID_VALUE;
  *bytes = function->kernel->argument_bytes[index];
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  const bool is_known = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  if (!is_known || u32(value) > emulator::MOST_SHARED_BYTES) return CUDA_ERROR_INVALID_VALUE;
  function->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, u32 x, u32 y, u32 z, u32 threads, u32 threads_y,
                        u32 threads_z, u32 shared_bytes, CUstream stream, void** arguments,
                        void** /*extra*/) {
  CUcontext current = nullptr;
  cuCtxGetCurrent(&current);
  if (current != stream->card || current != function->card) return CUDA_ERROR_INVALID_CONTEXT;
  const emulator::Kernel& kernel = *function->kernel;
  const bool grid_fits = x - 1 < 0x7FFFFFFF && y - 1 < 65535 && z - 1 < 65535;
  const bool block_fits = threads - 1 < kernel.most_threads && threads % 32 == 0 &&
                          threads_y * threads_z == 1 && shared_bytes <= function->most_shared_bytes;
  if (!grid_fits || !block_fits) return CUDA_ERROR_INVALID_VALUE;
  const char* broken = std::getenv("EMULATED_BROKEN_KERNEL");
  if (broken && function->name == broken) return CUDA_SUCCESS;

  const auto values = std::make_shared<std::vector<std::vector<u64>>>();
  std::array<void*, 16> places{};
  for (u32 at = 0; at < kernel.arguments; ++at) {
    places.at(at) = values->emplace_back(kernel.argument_bytes[at] / 8 + 1).data();
    std::memcpy(places.at(at), arguments[at], kernel.argument_bytes[at]);
  }
  const Lock lock(emulator::everything);
  stream->push([=, &kernel, values = values](Lock&) {
    const char* fault = run_grid(kernel, {x, y, z}, threads, shared_bytes, places.data());
    if (fault) stream->card->fail(function->name.c_str(), fault);
  });
  return stream->card->failure;
}
