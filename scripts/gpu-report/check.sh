#!/usr/bin/env bash
# Runs the bundle to its end on the emulator, in a folder of its own, with the system's UCX hidden.
#
#   scripts/gpu-report/check.sh TARGET
set -euo pipefail

target=${1:?usage: check.sh TARGET}
if [[ -z ${HAS_OWN_MOUNTS:-} ]]; then
  HAS_OWN_MOUNTS=1 exec unshare --map-root-user --mount bash "$0" "$@"
fi
for library in /usr/lib/*/libuc[mpst].so.*; do
  mount --bind /dev/null "$library"
done
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
tar -xf "$target/baton-gpu-report.tar.xz"
run() { env -i PATH=/usr/bin:/bin LD_LIBRARY_PATH="$target/emulator" "$@"; }

status=0
run EMULATED_BROKEN_KERNEL=mix_streams baton-gpu-report/run.sh --small --results broken selftest || status=$?
((status == 1))
grep -q 'WRONG mix_streams' broken/report.md

run baton-gpu-report/run.sh --small bits
run baton-gpu-report/run.sh --small | tee second
grep -q '^goldens: .* passed' second
[[ $(<second) != *'bits: '* ]]
cp gpu-report/report.md "$target/gpu-report-emulated.md"
