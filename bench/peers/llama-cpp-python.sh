#!/usr/bin/env bash
# Time SmolLM2-135M-Instruct in llama-cpp-python, which compiles llama.cpp for this processor.
#
#   bash llama-cpp-python.sh CACHE_DIR prepare
#   bash llama-cpp-python.sh CACHE_DIR prefill|decode TOKENS     # prints tokens a second
#
# Settings (environment): THREADS=2
# Needs: a C++ compiler, and what llama-cpp.sh needs, which makes the GGUF.
set -euo pipefail

readonly VERSION=0.3.38

here=$(dirname "$(realpath "$0")")
bash "$here/llama-cpp.sh" "${1:?usage: llama-cpp-python.sh CACHE_DIR prepare|prefill|decode TOKENS}" prepare
cache=$(realpath "$1")
venv=$cache/llama-cpp-python-$VERSION
shift

if [[ ! -e $venv/.installed ]]; then
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet "llama-cpp-python==$VERSION"
  touch "$venv/.installed"
fi
[[ ${1:-} == prepare ]] && exit 0
exec "$venv/bin/python" "$here/llama_eval.py" "$cache/SmolLM2-135M-Instruct-f16.gguf" "${THREADS:-2}" "$@"
