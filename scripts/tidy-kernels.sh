#!/usr/bin/env bash
# Runs clang-tidy on the kernels as the emulator sees them, with each branch of their defines.
set -euo pipefail
cd "$(dirname "$0")/../kernels/cuda"

# shellcheck disable=SC2016 # The inner shell expands them.
xargs -P2 -L1 bash -c \
  'clang-tidy-14 --quiet "$0" -- -xc++ -std=c++20 -Wall -Wextra -include ../emulator/device.h "$@"' <<'UNITS'
attention.cu -DKEY_WIDTH=576U -DVALUE_WIDTH=512U -DCACHE_DTYPE=2U -DPOOLS=1U -DSHARES=4U -DROWS=16U -DSTAGES=3U -DPART_ROWS=1024U -DMOST_WARPS=16U -DSHARED_BYTES=97552U
attention_f32.cu -DKEY_WIDTH=576U -DVALUE_WIDTH=512U
ceilings.cu
checksum.cu
commit.cu
embed.cu -DENCODING=FP8
index.cu -DKEY_WIDTH=128U -DCACHE_DTYPE=1U
matmul.cu -DWARPS=2U -DCOLUMNS=4U -DBLOCK_SCALED=1U -DMOST_JOBS=8U -DMOST_SHARED_BYTES=101360U
mix_streams.cu -DSLICE=128U -DTOKENS=16U -DMAX_HC_MULT=4U
randomize.cu
row_passes.cu -DMOST_PASSES=20U -DMAX_HC_MULT=4U
sample.cu -DMOST_LOGPROBS=128U -DCHUNK=4096U
UNITS
