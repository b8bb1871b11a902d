#!/usr/bin/env bash
# Installs the last commit with `cargo install --git`, and has the result serve a chat.
#
#   scripts/test-install.sh TARGET
set -euo pipefail
export CARGO_TARGET_DIR=${1:?}
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
root=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$root"' EXIT
cd "$root"

cargo install --quiet --locked --root "$root" --git "file://$checkout" \
  baton-cli baton-router baton-prefill baton-decode
bin/baton up --port 0 --state-dir state >out &
timeout 300 sh -c 'until grep -q "ready at" out; do sleep 0.2; done'
bin/baton chat --url "$(sed -n 's/^Baton is ready at //p' out)" --temperature 0 \
  'What is the capital of France?' | grep Paris
