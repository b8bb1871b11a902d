#!/usr/bin/env bash
# Runs clang-tidy on the kernels as the emulator sees them, with each branch of their defines.
set -euo pipefail
cd "$(dirname "$0")/../kernels/cuda"

# shellcheck disable=SC2016 # The inner shell expands them.
xargs -P2 -L1 bash -c \
  'clang-tidy-14 --quiet "$0" -- -xc++ -std=c++20 -Wall -Wextra -include ../emulator/device.h "$@"' <<'UNITS'
attention.cu -DKEY_WIDTH=576 -DVALUE_WIDTH=512 -DCACHE_DTYPE=2 -DPOOLS=1 -DSHARES=4 -DROWS=16 -DSTAGES=3 -DPART_ROWS=1024 -DMOST_WARPS=16 -DSHARED_BYTES=97552
ceilings.cu
checksum.cu
commit.cu
embed.cu -DENCODING=FP8
index.cu -DKEY_WIDTH=128 -DCACHE_DTYPE=1
matmul.cu -DWARPS=2 -DCOLUMNS=4 -DBLOCK_SCALED=1 -DMOST_JOBS=8 -DMOST_SHARED_BYTES=101360
mix_streams.cu -DSLICE=128 -DTOKENS=16 -DMAX_HC_MULT=4
randomize.cu
row_passes.cu -DMOST_PASSES=20 -DMAX_HC_MULT=4
sample.cu -DMOST_LOGPROBS=128 -DCHUNK=4096
UNITS
