#!/usr/bin/env bash
# Installs what a step needs and the machine lacks.
#
#   scripts/setup.sh run|test|cuda|fuzz|clients|namespaces|browser|lint|lists
set -euo pipefail

step=${1:?usage: setup.sh run|test|cuda|fuzz|clients|namespaces|browser|lint|lists}
packages=()

has() { command -v "$1" >/dev/null; }
has_header() { has cc && echo "#include <$1>" | cc -E - >/dev/null 2>&1; }
has_library() {
  local folders folder
  IFS=: read -ra folders <<<"${LD_LIBRARY_PATH:-}"
  for folder in "${folders[@]}"; do
    [[ -e $folder/$1 ]] && return
  done
  [[ $(PATH=$PATH:/sbin:/usr/sbin ldconfig -p) == *"$1"* ]]
}

has cc || packages+=(build-essential)
has cargo || has curl || packages+=(curl ca-certificates)
has_library libucp.so.0 || packages+=(libucx0)
if [[ $step == namespaces ]]; then
  has ip || packages+=(iproute2)
  PATH=$PATH:/usr/sbin has dnsmasq || packages+=(dnsmasq-base)
fi
if [[ $step == browser ]]; then
  has chromium || packages+=(chromium fonts-dejavu-core)
fi
if [[ $step == test ]]; then
  has openssl || packages+=(openssl)
  has_header ucp/api/ucp.h || packages+=(libucx-dev)
fi
if [[ $step != run ]]; then
  python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv)
fi
if [[ $step == clients ]]; then
  has npm || packages+=(npm)
  has rg || packages+=(ripgrep)
fi
if [[ $step == lint ]]; then
  has shellcheck || packages+=(shellcheck)
  has systemd-analyze || packages+=(systemd)
  has clang-format-14 || packages+=(clang-format-14)
  has clang-tidy-14 || packages+=(clang-tidy-14)
fi
if [[ $step == cuda || $step == fuzz || $step == lint ]]; then
  has g++ || packages+=(g++)
fi

as_root=()
((EUID == 0)) || as_root=(sudo)
# For packages that are downloaded and not installed.
if [[ $step == lists ]]; then
  "${as_root[@]}" apt-get update -qq
fi

if ((${#packages[@]})); then
  if ! { has apt-get && has "${as_root[0]:-env}" &&
    "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq -y --no-install-recommends "${packages[@]}"; }; then
    echo "Baton needs these Debian packages, or your system's equivalents: ${packages[*]}" >&2
    echo "Ask an administrator to run: apt-get install ${packages[*]}" >&2
    exit 1
  fi
fi

if ! has cargo; then
  curl --proto '=https' -fsS https://sh.rustup.rs | sh -s -- -y --profile default --no-modify-path
fi
