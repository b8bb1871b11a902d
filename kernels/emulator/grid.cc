// Each thread is a fiber. A warp runs as far as the next barrier before another starts, so a
// missing barrier gives a wrong answer.
#include "grid.h"

#include <algorithm>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <vector>

#include "ledger.h"
#include "settings.h"

#ifndef __x86_64__
#error "the emulator's fibers are written for x86-64"
#endif

emulator::Extent threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

// The odd size keeps the stacks' tops out of each other's cache sets.
constexpr size_t STACK_BYTES = (64 << 10) + 576;
constexpr u32 MOST_THREADS = 1024;

struct Context {
  void* stack;
  void* frame;
  void* resume;
};

enum class Stop { Collective, Barrier, End };

struct Copy {
  void* to;
  const void* from;
  u32 bytes;
  u32 group;
};

struct Fiber {
  Context context;
  Stop stop;
  Collective collective;
  std::vector<Copy> copies;
  u32 groups;
};

alignas(64) u8 stacks[MOST_THREADS][STACK_BYTES];
alignas(64) u8 shared[MOST_SHARED_BYTES + 64];
Fiber fibers[MOST_THREADS];
Operands* lanes[32];
Context scheduler;
const Kernel* running;
void* const* running_arguments;
const char* fault;
bool backwards;

[[gnu::always_inline]] inline void swap(Context* from, Context* to) {
  asm volatile(
      "lea 1f(%%rip), %%rax; mov %%rsp, (%0); mov %%rbp, 8(%0); mov %%rax, 16(%0);"
      "mov (%1), %%rsp; mov 8(%1), %%rbp; jmp *16(%1); 1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

// Hands over to the next lane, or after the last to the scheduler.
[[gnu::always_inline]] inline void pause(Stop stop) {
  Fiber& own = fibers[threadIdx.x++];
  own.stop = stop;
  swap(&own.context, threadIdx.x % 32 == 0 ? &scheduler : &fibers[threadIdx.x].context);
}

void live() {
  running->call(running_arguments);
  pause(Stop::End);
}

thread_local sigjmp_buf* escape = nullptr;
struct sigaction handlers_before[NSIG];

// A kernel's fault fails its GPU. Any other is raised again, for whoever handled it before.
void on_fault(int signal) {
  if (escape) siglongjmp(*escape, 1);
  sigaction(signal, &handlers_before[signal], nullptr);
}

bool catch_faults() {
  struct sigaction own {};
  own.sa_handler = on_fault;
  own.sa_flags = SA_NODEFER;
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL})
    sigaction(signal, &own, &handlers_before[signal]);
  return true;
}

// Runs a warp until it reaches a barrier or its end.
Stop run_warp(u32 first) {
  const Fiber& leader = fibers[first];
  while (!fault) {
    threadIdx.x = first;
    swap(&scheduler, &fibers[first].context);
    for (const Fiber* lane = &leader; lane < &leader + 32; ++lane) {
      const bool differs = lane->stop == Stop::Collective && lane->collective != leader.collective;
      if (lane->stop != leader.stop || differs) fault = "the lanes of a warp parted ways";
    }
    if (leader.stop != Stop::Collective) break;
    if (leader.collective == Collective::Bf16) note_mma();
    if (!fault) fault = compute(leader.collective, lanes);
  }
  return leader.stop;
}

void run_block(u32 shared_bytes) {
  std::memset(shared, 0xFF, shared_bytes + 64);
  std::fill(running->statics, running->statics_end, 0xFF);
  for (u32 thread = 0; thread < blockDim.x; ++thread) {
    fibers[thread].context = {&stacks[thread][STACK_BYTES - 8], nullptr, (void*)live};
    fibers[thread].copies.clear();
  }
  const u32 warps = blockDim.x / 32;
  for (u32 ended = 0; ended == 0 && !fault;) {
    for (u32 warp = 0; warp < warps; ++warp) {
      ended += run_warp(32 * (backwards ? warps - 1 - warp : warp)) == Stop::End;
    }
    if (ended != 0 && ended != warps && !fault) fault = "some warps skipped a barrier";
  }
  for (u32 at = shared_bytes; at < shared_bytes + 64; ++at) {
    if (shared[at] != 0xFF) fault = "it wrote past its shared memory";
  }
}

}  // namespace

u8* dynamic_shared = shared;

void join(Collective collective, Operands& operands) {
  fibers[threadIdx.x].collective = collective;
  lanes[threadIdx.x % 32] = &operands;
  pause(Stop::Collective);
}

void barrier() { pause(Stop::Barrier); }

void start_copy(void* to, const void* from, u32 bytes) {
  if ((u64(to) | u64(from)) % bytes != 0) fault = "an asynchronous copy is not aligned";
  note_load(from, bytes);
  std::memset(to, 0xFF, bytes);
  Fiber& own = fibers[threadIdx.x];
  own.copies.push_back({to, from, bytes, own.groups});
}

void group_copies() { ++fibers[threadIdx.x].groups; }

void finish_copies(u32 later_groups) {
  Fiber& own = fibers[threadIdx.x];
  auto copy = own.copies.begin();
  for (; copy != own.copies.end() && own.groups - copy->group > later_groups; ++copy) {
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  own.copies.erase(own.copies.begin(), copy);
}

const char* run_grid(const Kernel& kernel, Extent grid, u32 threads, u32 shared_bytes,
                     void* const* arguments) {
  running = &kernel;
  running_arguments = arguments;
  gridDim = grid;
  blockDim = {threads, 1, 1};
  fault = nullptr;
  backwards = !backwards;
  [[maybe_unused]] static const bool is_catching = catch_faults();
  sigjmp_buf here;
  escape = &here;
  if (sigsetjmp(here, 0) != 0) fault = "it used an address that is not its card's, or not aligned";
  static const size_t last_blocks = setting("EMULATED_LAST_BLOCKS", ~0U);
  const u64 blocks = u64(grid.x) * grid.y * grid.z;
  for (u64 nth = 0; nth < blocks && !fault; ++nth) {
    const u64 block = backwards ? blocks - 1 - nth : nth;
    blockIdx = {u32(block % grid.x), u32(block / grid.x % grid.y), u32(block / grid.x / grid.y)};
    if (grid.x - blockIdx.x <= last_blocks) run_block(shared_bytes);
  }
  escape = nullptr;
  return fault;
}

}  // namespace emulator
