#!/usr/bin/env bash
# Runs clang-tidy on the kernels as the emulator sees them, with each branch of their defines.
set -euo pipefail
cd "$(dirname "$0")/../kernels/cuda"

# shellcheck disable=SC2016 # The inner shell expands them.
xargs -P2 -L1 bash -c \
  'clang-tidy-14 --quiet "$0" -- -xc++ -std=c++20 -Wall -Wextra -include ../emulator/device.h "$@"' <<'UNITS'
attention.cu -DKEY_WIDTH=576 -DVALUE_WIDTH=512 -DSHARED_BYTES=97280
cache.cu
ceilings.cu
checksum.cu
embed.cu -DENCODING=FP8
experts.cu
index.cu -DKEY_WIDTH=128
matmul.cu -DENCODING=F32 -DBLOCK_SCALED=0 -DSPLIT=1 -DTILES=2 -DCOLUMNS=4
matmul.cu -DENCODING=NVFP4 -DBLOCK_SCALED=1 -DSPLIT=0 -DTILES=2 -DCOLUMNS=8
pointwise.cu
randomize.cu
sample.cu -DMOST_LOGPROBS=128
hyper_connections.cu -DSLICE=512 -DTOKENS=8 -DMAX_HC_MULT=8
UNITS
