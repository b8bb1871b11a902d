// Plants the mistakes that the emulator is there to catch, and requires that each shows.
#include <cuda.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <initializer_list>

#include "grid.h"
// After the emulator's header, which stands in for the PTX.
#include "../cuda/common.cuh"

KERNEL(read_across_warps, 64, u32* out, u32 waits) {
  u32* shared = reinterpret_cast<u32*>(dynamic_shared());
  shared[threadIdx.x] = 1;
  if (waits) __syncthreads();
  *out += shared[threadIdx.x ^ 32] == 1;
}

KERNEL(read_copy, 32, u32* out, u32 waits) {
  static const Quad source = {{1}};
  Quad* own = reinterpret_cast<Quad*>(dynamic_shared()) + threadIdx.x;
  copy_async(own, &source);
  group_copies();
  waits ? await_copies<0>() : await_copies<1>();
  *out += (*own)[0] == 1;
}

KERNEL(skip_barrier, 64, u32* out, u32 reaching) {
  if (threadIdx.x < reaching) __syncthreads();
  ++*out;
}

namespace {

int failures = 0;

void require(bool holds, const char* what) {
  std::printf("emulator: %s ... %s\n", what, holds ? "ok" : "FAILED");
  failures += !holds;
}

// How many threads got the right value, or 0 if the kernel was stopped.
u32 run(const emulator::Kernel& kernel, u32 flag) {
  u32 count = 0;
  u32* out = &count;
  void* arguments[] = {&out, &flag};
  return emulator::run_grid(kernel, {1, 1, 1}, kernel.most_threads, 512, arguments) ? 0 : count;
}

// Rounding looks only at the upper half of a float, and at whether the lower has any bit set.
bool software_e4m3_is_the_instruction() {
  for (u32 upper = 0; upper < 1 << 16; ++upper) {
    for (const u32 lower : {0U, 1U, 0x8000U, 0xFFFFU}) {
      const float value = __uint_as_float(upper << 16 | lower);
      if (to_e4m3(value) != emulator::to_e4m3(value)) return false;
    }
  }
  return true;
}

bool host_read_faults(CUdeviceptr address) {
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    _exit(*reinterpret_cast<volatile char*>(address));
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV;
}

}  // namespace

int main() {
  require(run(kernel_read_across_warps, 1) == 64 && run(kernel_read_across_warps, 0) == 32,
          "a missing barrier gives a wrong answer");
  require(run(kernel_read_copy, 1) == 32 && run(kernel_read_copy, 0) == 0,
          "a copy lands only when it is awaited");
  require(run(kernel_skip_barrier, 64) == 64 && run(kernel_skip_barrier, 32) == 0 &&
              run(kernel_skip_barrier, 7) == 0,
          "a barrier that some threads skip is an error");
  require(software_e4m3_is_the_instruction(), "sm_80's rounding to E4M3 is that of later cards");

  CUcontext context = nullptr;
  CUstream writer = nullptr;
  CUstream reader = nullptr;
  CUevent written = nullptr;
  CUdeviceptr memory = 0;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, 1);
  cuCtxSetCurrent(context);
  cuStreamCreate(&writer, 0);
  cuStreamCreate(&reader, 0);
  cuEventCreate(&written, 0);
  cuMemAlloc(&memory, 4);
  const auto read = [&] {
    u32 value = 0;
    cuMemcpyDtoHAsync(&value, memory, 4, reader);
    const bool waited = value == 0;
    return cuStreamSynchronize(reader) == CUDA_SUCCESS && waited ? value : 0;
  };
  require(read() == ~0U, "new memory is poisoned");
  require(host_read_faults(memory), "the host cannot read a card's memory");
  cuMemsetD8Async(memory, 1, 4, writer);
  require(read() == ~0U, "a stream does not see another's work without an event");
  cuEventRecord(written, writer);
  cuStreamWaitEvent(reader, written, 0);
  require(read() == 0x01010101, "with an event it does");
  return failures;
}
