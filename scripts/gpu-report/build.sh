#!/usr/bin/env bash
# Packs the release build, the models and UCX into TARGET/baton-gpu-report.tar.xz.
#
#   scripts/gpu-report/build.sh TARGET
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly MOST_BYTES=25000000
target=${1:?usage: build.sh TARGET}
bundle=$target/baton-gpu-report

rm -rf "$bundle"
mkdir -p "$bundle"/{bin/examples,lib,licences,models}
for program in baton baton-router baton-prefill baton-decode examples/gpu_goldens; do
  strip -o "$bundle/bin/$program" "$target/release/$program"
done
cp scripts/gpu-report/{run.sh,steps.sh,stages.sh,baselines.py} "$bundle"
cp -r tests/fixtures/shapes/* tests/fixtures/models/{dsv4-tiny-nvfp4,glm52-tiny-bf16} "$bundle/models"
cp LICENSE-* "$bundle/licences"
echo "$("$bundle/bin/baton" --version), $(git describe --always --dirty)" >"$bundle/version"

# UCX and what it links, but for the C library, which must be the host's own.
ucx=$(PATH=$PATH:/sbin:/usr/sbin ldconfig -p | awk '$1 == "libucp.so.0" && !found++ {print $NF}')
linked=$(ldd "$ucx" | awk '$3 ~ /^\// && $1 !~ /^lib(c|m|dl|rt|pthread|gcc_s)\./ {print $3}')
for library in $ucx $linked; do
  cp -L "$library" "$bundle/lib"
  package=$(dpkg -S "*/$(basename "$(realpath "$library")")" | cut -d: -f1)
  cp "/usr/share/doc/$package/copyright" "$bundle/licences/$package"
done

# The programs have much code in common, which only a large dictionary finds.
XZ_OPT=--lzma2=dict=128MiB tar -C "$target" --owner=0 --group=0 -cJf "$bundle.tar.xz" baton-gpu-report
bytes=$(stat -c %s "$bundle.tar.xz")
if ((bytes > MOST_BYTES)); then
  echo "The bundle has $bytes bytes, and may have $MOST_BYTES." >&2
  exit 1
fi
echo "$bundle.tar.xz has $bytes bytes. Copy it to the GPU's host, and there run:"
echo "  tar -xf baton-gpu-report.tar.xz && baton-gpu-report/run.sh"
