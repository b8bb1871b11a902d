# Runs a stage's steps within its time, keeps their results, and writes the page. run.sh reads this.
# shellcheck shell=bash disable=SC2154

# A step's output on the page is cut to so many of its first and last lines.
readonly FIRST_LINES=100 LAST_LINES=8

start_results() {
  local kind
  kind=$(cat version)
  if $small; then kind+=', small sizes'; fi
  if [[ -f $results/kind && $(<"$results/kind") != "$kind" ]]; then
    refuse "$results has the results of '$(<"$results/kind")', and this is '$kind'."
  fi
  echo "$kind" >"$results/kind"
}

run_stage() {
  local stage=$1 number=0 has_run=false deadline=$((SECONDS + stage_seconds))
  mkdir -p "$results/$stage"
  "stage_$stage"
  write_page
}

# Gives the next step its files, and fails if an earlier run has settled it.
begin_step() {
  title=$1 files=$results/$stage/$(printf %02d $((++number)))
  $again || [[ ! -f $files.outcome ]] || grep -qE '^(skipped|unfinished)' "$files.outcome"
}

end_step() {
  echo "$title" >"$files.title"
  echo "$1" >"$files.outcome"
  echo "$stage: $title: $1"
  write_page
}

# skip TITLE REASON
skip() {
  begin_step "$1" || return 0
  rm -f "$files.log"
  end_step "skipped: $2"
}

# step TITLE COMMAND...
step() {
  begin_step "$1" || return 0
  shift
  local start=$SECONDS left=$((deadline - SECONDS)) status=0
  echo "\$ $*" >"$files.log"
  if ((left > 0)); then
    timeout --kill-after=5 "$left" "$@" >>"$files.log" 2>&1 </dev/null || status=$?
  fi
  if ((left > 0 && status == 0)); then
    end_step "passed in $((SECONDS - start)) s"
  elif ((SECONDS < deadline)); then
    end_step "FAILED with status $status"
  elif $has_run; then
    end_step "unfinished: run the stage again"
  else
    # It had all of the stage's time, so another run would get no further.
    end_step "FAILED to end in $stage_seconds s"
  fi
  has_run=true
}

outcomes() {
  local name
  for name in "${STAGES[@]}"; do
    compgen -G "$results/$name/*.outcome" | sort || true
  done
}

verdict() {
  local all
  all=$(for name in "${chosen[@]}"; do cat "$results/$name"/*.outcome; done)
  case $all in
    *FAILED*) echo 1 ;;
    *unfinished*) echo 3 ;;
    *) echo 0 ;;
  esac
}

describe_host() {
  cat "$results/kind"
  echo "Linux $(uname -rm), $(nproc) cores, $(getconf GNU_LIBC_VERSION)"
  nvidia-smi --format=csv --query-gpu=name,compute_cap,memory.total,driver_version,power.limit 2>&1 ||
    true
}

# Indented, it stays a block of code whatever it holds.
excerpt() {
  awk -v first=$FIRST_LINES -v last=$LAST_LINES '
    NR <= first || /^(card [0-9]+ +)?WRONG/ { print "    " $0; next }
    { kept[++count] = $0 }
    END {
      if (count > last) print "    (" count - last " lines are left out)"
      for (at = count > last ? count - last + 1 : 1; at <= count; at++) print "    " kept[at]
    }'
}

write_page() {
  local outcome name
  [[ -s $results/host ]] || describe_host >"$results/host"
  {
    printf '# Baton on a GPU\n\n%s\n\n' "$(excerpt <"$results/host")"
    printf '| Stage | Step | Outcome |\n| --- | --- | --- |\n'
    while read -r outcome; do
      echo "| $(basename "${outcome%/*}") | $(<"${outcome%.*}.title") | $(<"$outcome") |"
    done < <(outcomes)
    for name in "${STAGES[@]}"; do
      [[ -d $results/$name ]] || echo "| $name | | not run |"
    done
    while read -r outcome; do
      [[ -f ${outcome%.*}.log ]] || continue
      printf '\n<details><summary>%s</summary>\n\n' "$(<"${outcome%.*}.title")"
      printf '%s\n\n</details>\n' "$(excerpt <"${outcome%.*}.log")"
    done < <(outcomes)
  } >"$results/report.md"
}
