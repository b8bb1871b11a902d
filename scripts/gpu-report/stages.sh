# The stages, in the order of what most needs to be known. run.sh reads this.
# shellcheck shell=bash disable=SC2154

readonly TINY=models/dsv4-tiny-nvfp4
# One rank in four of V4-Flash has 43 GB of weights, and its streams' cache comes on top.
readonly MIB_FOR_ALL_LAYERS=70000

has() { command -v "$1" >/dev/null; }

card_mib() {
  nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits 2>/dev/null || echo 0
}

if $small; then
  v4=$TINY glm=models/glm52-tiny-bf16 ranks=2
  rows=(1 8) prompts=(70) sizes=(--context 64 --chunk-tokens 64 --rounds 1) short=(--short)
else
  v4=models/dsv4-flash glm=models/glm5-nvfp4 ranks=4
  rows=(1 8 32 80 320) prompts=(8192 32768) sizes=(--context 32768) short=()
fi
one_rank=(baton bench model "$v4" --device cuda --load-format dummy --tp "$ranks" --one-rank "${sizes[@]}")

# Real tensor cores must give a token the same bits in every tile, batch and graph.
stage_bits() {
  local check=(baton selftest --device cuda "${short[@]}" --model)
  step "Equal bits, V4" "${check[@]}" "$v4" --load-format dummy --layers 4
  step "Equal bits, GLM-5" "${check[@]}" "$glm" --load-format dummy --layers 4
}

# step_unless TEXT REASON TITLE FLAG...: a short self-test, unless Baton refuses it with TEXT.
step_unless() {
  local text=$1 reason=$2 title=$3 command=(baton selftest --device cuda --short "${@:4}")
  if [[ $(timeout 20 "${command[@]}" --only nothing 2>&1) =~ $text ]]; then
    skip "$title" "$reason"
  else
    step "$title" "${command[@]}"
  fi
}

stage_selftest() {
  step "Every kernel" baton selftest --device cuda "${short[@]}"
  step_unless 'needs sm_120' "the card is not sm_120" "Block-scaled products" --block-scaled-mma
  step_unless 'card 1 is wanted|libnccl' "it needs two cards and NCCL" "Two cards" --cards 0,1
}

stage_goldens() {
  step "Goldens through rooms, V4" bin/examples/gpu_goldens "$TINY"
  step "Goldens through rooms, GLM-5.2" bin/examples/gpu_goldens models/glm52-tiny-bf16
}

stage_ceilings() {
  step "Ceilings" baton bench model "$TINY" --device cuda --rows 0 --prefill 0 --context 64
}

stage_model() {
  local count layers=()
  (($(card_mib) >= MIB_FOR_ALL_LAYERS)) || layers=(--layers 4)
  for count in "${rows[@]}"; do
    step "Decode, $count rows" "${one_rank[@]}" "${layers[@]}" --rows "$count" --prefill 0
  done
  for count in "${prompts[@]}"; do
    step "Prefill, $count tokens" "${one_rank[@]}" "${layers[@]}" --rows 0 --prefill "$count"
  done
}

stage_baselines() {
  local title="PyTorch at the same shapes"
  if ! timeout 120 python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
    skip "$title" "python3 has no PyTorch that sees a GPU"
  else
    step "$title" python3 -u baselines.py "${rows[@]}" 4096
  fi
}

# The eight kernels that took the largest shares of the model stage's steps, as a regular expression.
costliest_kernels() {
  cat "$results"/model/*.log 2>/dev/null | awk '
    /^(decode|prefill), / { sub(/^[^:]*: /, ""); step_ms = $1 }
    /^  [a-z_0-9]+ / && $1 != "kernel" && $1 != "exchange" {
      share[$1] += ($NF ~ /%$/ ? $(NF - 4) : $(NF - 1)) / step_ms
    }
    END { for (name in share) print share[name], name }' | sort -gr | awk 'NR <= 8 {print $2}' |
    paste -sd '|' || true
}

stage_ncu() {
  local kernels work
  kernels=$(costliest_kernels)
  # So few counters are read in one pass, which spares saving the GPU's memory for each launch.
  local ncu=(ncu --clock-control none --print-summary per-kernel --kernel-name "regex:^($kernels)$"
    --metrics 'gpu__time_duration.sum,dram__bytes_read.sum,dram__bytes_write.sum')
  for work in "--rows ${rows[0]} --prefill 0" "--rows 80 --prefill 0" "--rows 0 --prefill ${prompts[0]}"; do
    if ! has ncu; then
      skip "Counters, $work" "there is no ncu"
    elif [[ -z $kernels ]]; then
      skip "Counters, $work" "the model stage has timed no kernel"
    else
      # shellcheck disable=SC2086
      step "Counters, $work" "${ncu[@]}" "${one_rank[@]}" --layers 4 $work
    fi
  done
}

stage_sanitizer() {
  local tool sanitize
  for tool in memcheck racecheck; do
    sanitize=(compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 10)
    if has compute-sanitizer; then
      step "$tool, every kernel" "${sanitize[@]}" baton selftest --device cuda --short
      step "$tool, a tiny V4" "${sanitize[@]}" baton selftest --device cuda --short --model "$TINY"
    else
      skip "$tool, every kernel" "there is no compute-sanitizer"
      skip "$tool, a tiny V4" "there is no compute-sanitizer"
    fi
  done
}
