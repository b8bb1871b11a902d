#!/usr/bin/env bash
set -euo pipefail

readonly STAGES=(bits selftest goldens ceilings model baselines ncu sanitizer)
readonly USAGE="Tests and times Baton on this host's first GPU, and writes a page for a bug report.

usage: run.sh [--small] [--again] [--results FOLDER] [--seconds N] [STAGE...]

  STAGE      of: ${STAGES[*]} [default: all]
  --small    use tiny sizes, as for the emulator
  --again    repeat the steps that have a result already
  --results  where the page and each step's output go [default: gpu-report]
  --seconds  the time for each stage [default: 480]

It exits 1 if a step failed, and 3 if some are left for another run."

refuse() {
  printf '%s\n\n%s\n' "$1" "$USAGE" >&2
  exit 2
}

bundle=$(cd "$(dirname "$0")" && pwd)
small=false again=false results=gpu-report stage_seconds=480 chosen=()
while (($#)); do
  case $1 in
    --small) small=true ;;
    --again) again=true ;;
    --results) results=${2:-} && shift ;;
    --seconds) stage_seconds=${2:-} && shift ;;
    -h | --help) echo "$USAGE" && exit ;;
    *) [[ " ${STAGES[*]} " == *" $1 "* ]] || refuse "There is no stage or flag '$1'." && chosen+=("$1") ;;
  esac
  shift || true
done
[[ $stage_seconds =~ ^[1-9][0-9]{0,5}$ ]] || refuse "--seconds needs a number above 0."
[[ -n $results ]] || refuse "--results needs a folder."
((${#chosen[@]})) || chosen=("${STAGES[@]}")
mkdir -p -- "$results"
results=$(cd -- "$results" && pwd)
cd "$bundle"

# NVRTC and NCCL often come only with the toolkit or with PyTorch, off the loader's path.
LD_LIBRARY_PATH=$bundle/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
wheels=$(python3 -c 'import nvidia; print(*nvidia.__path__[:1])' 2>/dev/null || true)
for folder in /usr/local/cuda/lib64 ${wheels:+"$wheels"/*/lib}; do
  [[ -d $folder ]] && LD_LIBRARY_PATH+=:$folder
done
export LD_LIBRARY_PATH PATH=$bundle/bin:$PATH:/usr/local/cuda/bin BATON_KERNEL_CACHE=$bundle/bin/kernels

# shellcheck source=scripts/gpu-report/steps.sh
source steps.sh
# shellcheck source=scripts/gpu-report/stages.sh
source stages.sh

start_results
for stage in "${chosen[@]}"; do
  run_stage "$stage"
done
echo "The page is $results/report.md"
exit "$(verdict)"
