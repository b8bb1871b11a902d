// Modules and launches. A "cubin" here is a shared library that `nvrtc.cc` made.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <memory>
#include <sstream>
#include <string>

#include "gpu.h"
#include "grid.h"

using namespace emulator;

struct CUmod_st {
  void* library;
  CUcontext gpu;
};

struct CUfunc_st {
  std::string name;
  const emulator::Kernel* kernel;
  CUcontext gpu;
  bool is_broken;
  u32 most_shared_bytes = 48 * 1024;
  // Under `Execution::Once`, what the launch of each shape has read.
  std::map<std::vector<u64>, Loads> loads = {};
};

namespace {

// EMULATED_BROKEN_KERNEL names kernels that do nothing, with spaces between them.
bool is_broken(std::string_view kernel) {
  std::istringstream names{std::string(text_setting("EMULATED_BROKEN_KERNEL"))};
  for (std::string name; names >> name;) {
    if (name == kernel) return true;
  }
  return false;
}

struct Launch {
  CUfunction function;
  Extent grid;
  u32 threads;
  u32 shared_bytes;
  // Each argument begins at a word of its own.
  std::vector<u64> words = {};

  void execute() const {
    const Kernel& kernel = *function->kernel;
    std::array<void*, 16> places{};
    u64* next = const_cast<u64*>(words.data());
    for (u32 at = 0; at < kernel.arguments; ++at) {
      places.at(at) = next;
      next += (kernel.argument_bytes[at] + 7) / 8;
    }
    const char* fault = run_grid(kernel, grid, threads, shared_bytes, places.data());
    if (fault) function->gpu->fail(function->name.c_str(), fault);
  }

  // Launches have one shape if they differ only in where their buffers are.
  Loads execute_once() const {
    std::vector<u64> shape = {grid.x, grid.y, grid.z, threads};
    for (const u64 word : words) shape.push_back(gpu_at(reinterpret_cast<void*>(word)) ? 1 : word);
    const auto [known, is_new] = function->loads.try_emplace(shape);
    if (is_new) {
      start_counting_loads(*function->gpu);
      execute();
      known->second = finish_counting_loads();
    }
    return known->second;
  }

  void run() const {
    const Execution wanted = function->is_broken ? Execution::None : execution();
    if (wanted == Execution::All) execute();
    const Loads loads = wanted == Execution::Once ? execute_once() : Loads{};
    function->gpu->ledger.note_launch(*function->gpu, function->name, grid.x, loads);
  }
};

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (const CUresult planted = enter(__func__)) return planted;
  if (setting("EMULATED_NVRTC", 0) > setting("EMULATED_DRIVER", CUDA_VERSION) / 1000) {
    return CUDA_ERROR_INVALID_IMAGE;
  }
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  if (header.e_machine != EM_X86_64) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  const std::string bytes(static_cast<const char*>(image),
                          header.e_shoff + size_t(header.e_shnum) * header.e_shentsize);
  // The loader knows a library by its path, so each image keeps one descriptor for good.
  static auto& libraries = *new std::map<std::string, void*>;
  const Lock lock(everything);
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (const CUresult failure = current->block("loading a module")) return failure;
  Ledger::note_event(*current, "module");
  void*& library = libraries[bytes];
  if (!library) {
    const int file = memfd_create("kernels", MFD_CLOEXEC);
    if (write(file, bytes.data(), bytes.size()) != ssize_t(bytes.size())) return CUDA_ERROR_UNKNOWN;
    library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  }
  *module = new CUmod_st{library, current};
  return library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const void* kernel = dlsym(module->library, ("kernel_" + std::string(name)).c_str());
  *function = new CUfunc_st{name, static_cast<const Kernel*>(kernel), module->gpu, is_broken(name)};
  // A driver loads each function when it is first asked for.
  return on(__func__, nullptr, [&](Lock&) {
    return kernel ? current->block("loading a kernel") : CUDA_ERROR_NOT_FOUND;
  });
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* /*offset*/, size_t* bytes) {
  if (index >= function->kernel->arguments) return CUDA_ERROR_INVALID_VALUE;
  *bytes = function->kernel->argument_bytes[index];
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  const bool is_known = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  if (!is_known || u32(value) > MOST_SHARED_BYTES) return CUDA_ERROR_INVALID_VALUE;
  function->most_shared_bytes = value;
  return enter(__func__);
}

CUresult cuLaunchKernel(CUfunction function, u32 x, u32 y, u32 z, u32 threads, u32 threads_y,
                        u32 threads_z, u32 shared_bytes, CUstream stream, void** arguments,
                        void** /*extra*/) {
  const Kernel& kernel = *function->kernel;
  const bool grid_fits = x - 1 < 0x7FFFFFFF && y - 1 < 65535 && z - 1 < 65535;
  const bool block_fits = threads - 1 < kernel.most_threads && threads % 32 == 0 &&
                          threads_y * threads_z == 1 && shared_bytes <= function->most_shared_bytes;
  if (!grid_fits || !block_fits) return CUDA_ERROR_INVALID_VALUE;

  const auto launch = std::make_shared<Launch>(Launch{function, {x, y, z}, threads, shared_bytes});
  for (u32 at = 0; at < kernel.arguments; ++at) {
    const size_t first = launch->words.size();
    launch->words.resize(first + (kernel.argument_bytes[at] + 7) / 8);
    std::memcpy(&launch->words[first], arguments[at], kernel.argument_bytes[at]);
  }
  return on(__func__, stream, [&](Lock&) {
    if (current != function->gpu) return CUDA_ERROR_INVALID_CONTEXT;
    return stream->push({[launch](Lock&) { launch->run(); }});
  });
}

// A launch that may overlap the one before it runs after it here.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  for (u32 at = 0; at < config->numAttrs; ++at) {
    const bool overlaps =
        config->attrs[at].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    if (!overlaps || setting("EMULATED_ARCH", 120) < 90) return CUDA_ERROR_NOT_SUPPORTED;
  }
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, arguments, extra);
}
