#!/usr/bin/env bash
# Runs the room tests over real verbs: Soft-RoCE in an emulated guest that has no NIC.
#
#   scripts/rdma/run.sh TARGET_DIR
#
# It needs Debian on x86-64, with its package lists. Nothing is installed: the packages are
# unpacked into TARGET_DIR/rdma.
set -euo pipefail

target=$(realpath "${1:?usage: run.sh TARGET_DIR}")
source=$(realpath "$(dirname "$0")/../..")
tools=$target/rdma/tools
guest=$target/rdma/guest
libraries=usr/lib/x86_64-linux-gnu
export LD_LIBRARY_PATH=$tools/$libraries:$tools/lib/x86_64-linux-gnu

unpack_tools() {
  [[ -e $tools/.unpacked ]] && return
  local wanted=(qemu-system-x86 busybox-static iproute2 ibverbs-providers) kernel missing package
  kernel=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image-/ { print $2 }')
  mapfile -t missing < <(apt-get install -s --no-install-recommends "${wanted[@]}" |
    awk '/^Inst/ { print $2 }')
  mkdir -p "$tools/packages"
  (cd "$tools/packages" && apt-get download -qq "$kernel" "${wanted[@]}" "${missing[@]}")
  for package in "$tools"/packages/*.deb; do
    dpkg -x "$package" "$tools"
  done
  rm -r "$tools/packages"
  touch "$tools/.unpacked"
}

# Copies programs or libraries to the given folder of the guest, with the libraries they need.
add_programs() {
  local folder=$guest/$1 file
  shift
  mkdir -p "$folder"
  for file; do
    cp -L "$file" "$folder"
    ldd "$file" | awk '$3 ~ /^\// { print $3 }' | xargs -r cp -uL -t "$guest/$libraries"
  done
}

build_guest() {
  local tests module
  tests=$(cargo test --locked --release --workspace --test cluster --no-run 2>&1 |
    sed -n 's/.*Executable.*(\(.*\))$/\1/p')
  [[ -x $tests ]] || { echo "the tests did not build" >&2 && exit 1; }

  rm -rf "$guest"
  mkdir -p "$guest"/{bin,dev,etc,lib64,modules,proc,sys,tmp,"$libraries"}
  cp "$source/scripts/rdma/init.sh" "$guest/init"
  cp -L /lib64/ld-linux-x86-64.so.2 "$guest/lib64"
  cp "$(find "$tools" -type f -name busybox -path '*bin/*')" "$guest/bin"
  install -D -t "$guest/etc/libibverbs.d" "$tools/etc/libibverbs.d/rxe.driver"
  for module in crc32_generic udp_tunnel ip6_udp_tunnel ib_core ib_uverbs rdma_rxe dummy; do
    cp "$(find "$tools" -name "$module.ko*")" "$guest/modules"
  done
  add_programs tools "$(find "$tools" -type f -name ip -path '*bin/*')" "$tools/usr/bin/rdma"
  add_programs "$libraries" "/$libraries/libucp.so.0"
  add_programs "$libraries/ucx" "/$libraries/ucx/libuct_ib.so.0"
  add_programs "$libraries/libibverbs" "$tools/$libraries"/libibverbs/librxe-*.so
  add_programs baton "$target"/release/baton{,-router,-prefill,-decode}
  add_programs baton/tests "$tests"
  # The tests know their fixtures by this path.
  cp -r --parents "$source/tests/fixtures/models/dsv4-tiny-agent" "$guest"
  (cd "$guest" && find . | bin/busybox cpio -o -H newc) >"$guest.cpio"
}

unpack_tools
build_guest
QEMU_MODULE_DIR=$tools/$libraries/qemu timeout 900 "$tools/usr/bin/qemu-system-x86_64" \
  -L "$tools/usr/share/qemu" -L "$tools/usr/share/seabios" -L /usr/share/qemu -L /usr/share/seabios \
  -accel tcg -cpu max -smp 2 -m 2048 -nic none -vga none -nographic -no-reboot \
  -kernel "$tools"/boot/vmlinuz-* -initrd "$guest.cpio" -append 'console=ttyS0 quiet panic=-1' \
  </dev/null | tee "$guest.log"
grep -q '^The RDMA tests passed' "$guest.log"
