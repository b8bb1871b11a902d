#!/usr/bin/env bash
# Makes a Debian package of the programs in a folder.
#
#   deploy/debian/build.sh PROGRAMS OUT
set -euo pipefail
programs=$(realpath "${1:?}") out=$(realpath -m "${2:?}")
cd "$(dirname "$0")/../.."
umask 022
root=$(mktemp -d) manuals=$(mktemp -d)
trap 'rm -rf "$root" "$manuals"' EXIT
chmod 755 "$root"
share=$root/usr/share
put() { install -D -m 644 -t "$@"; }

install -D -s -t "$root/usr/bin" "$programs"/baton{,-router,-prefill,-decode}
put "$root/lib/systemd/system" deploy/systemd/*
put "$root/etc/baton" deploy/examples/one-cpu-host/baton.toml

"$programs/baton" manuals "$manuals"
gzip -9n "$manuals"/*.1
put "$share/man/man1" "$manuals"/*.1.gz
install -D -m 644 "$manuals/baton.bash" "$share/bash-completion/completions/baton"
put "$share/zsh/vendor-completions" "$manuals/_baton"
put "$share/fish/vendor_completions.d" "$manuals/baton.fish"

put "$share/doc/baton" README.md
put "$share/doc/baton/docs" docs/*
cat LICENSE-MIT LICENSE-APACHE >"$share/doc/baton/copyright"
mkdir "$share/baton"
cp -r deploy/{examples,monitoring} "$share/baton"

version=$("$programs/baton" --version | cut -d' ' -f2)
libc=$(getconf GNU_LIBC_VERSION | cut -d' ' -f2)
mkdir "$root/DEBIAN"
sed "s/@VERSION@/$version/; s/@ARCHITECTURE@/$(dpkg --print-architecture)/; s/@LIBC@/$libc/" \
  deploy/debian/control >"$root/DEBIAN/control"
echo /etc/baton/baton.toml >"$root/DEBIAN/conffiles"
for script in postinst prerm postrm; do
  install "deploy/debian/$script.sh" "$root/DEBIAN/$script"
done
mkdir -p "$out"
dpkg-deb --root-owner-group -Zgzip --build "$root" "$out"
