// Runs kernels, one at a time in a process.
#pragma once

#include "device.h"

namespace emulator {

constexpr u32 MOST_SHARED_BYTES = 99 * 1024;

// Gives null, or the rule that the kernel broke. Launches take their blocks and their warps
// forwards and backwards by turns, so that a race changes a result.
const char* run_grid(const Kernel& kernel, Extent grid, u32 threads, u32 shared_bytes,
                     void* const* arguments);

// Gives null, or the rule that the lanes broke.
const char* compute(Collective collective, Operands* const (&lanes)[32]);

}  // namespace emulator
