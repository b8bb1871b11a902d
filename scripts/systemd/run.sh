#!/usr/bin/env bash
# Boots systemd in a throwaway copy of this system, with no network, and tests the package there.
# It needs root. The system's own files, units and cgroups are left as they are.
#
#   scripts/systemd/run.sh PACKAGE
set -euo pipefail
here=$(realpath "$(dirname "$0")")

if [[ ${1:?} != inside ]]; then
  work=$(mktemp -d)
  cp "$1" "$work/baton.deb"
  group=$(findmnt -nft cgroup2 -o TARGET)$(sed -n 's/^0:://p' /proc/self/cgroup)/baton-test-$$
  mkdir "$group"
  trap 'rm -rf "$work"; find "$group" -depth -type d -exec rmdir {} +' EXIT
  (
    echo "$BASHPID" >"$group/cgroup.procs"
    exec timeout -s KILL 600 unshare --mount --pid --cgroup --net --ipc --uts --fork --kill-child \
      bash "$0" inside "$work"
  ) || true
  cat "$work/log"
  [[ -e $work/passed ]]
  exit
fi

work=$2 root=$2/root
ip link set lo up
mkdir "$work/layers" "$root"
mount -t tmpfs tmpfs "$work/layers"
mkdir "$work/layers"/{upper,work}
mount -t overlay overlay -o "lowerdir=/,upperdir=$work/layers/upper,workdir=$work/layers/work" "$root"
mount -t proc proc "$root/proc"
mount --bind -o ro "$root/proc/sys" "$root/proc/sys"
mount -t sysfs -o ro sysfs "$root/sys"
mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
for folder in dev run tmp; do mount -t tmpfs -o mode=755 tmpfs "$root/$folder"; done
chmod 1777 "$root/tmp"
for device in null zero full random urandom tty; do cp -a "/dev/$device" "$root/dev"; done
mkdir "$root"/{work-of-test,srv/model,dev/pts}
mount -t devpts -o newinstance devpts "$root/dev/pts"
ln -s pts/ptmx "$root/dev/ptmx"
mount --bind "$work" "$root/work-of-test"
cp "$here"/../../tests/fixtures/models/dsv4-tiny-agent/* "$root/srv/model"
cp "$here/check.sh" "$root/srv"

# Only the journal, the test and the package's units exist.
units=$root/lib/systemd/system
mkdir "$work/kept"
cp "$units"/systemd-journald{.service,.socket,-dev-log.socket} "$work/kept"
rm -rf "$units" "$root/etc/systemd/system" "$root/lib/systemd/system-generators"
mkdir "$units" "$root/etc/systemd/system"
cp "$work/kept"/* "$units"
for target in sysinit basic sockets shutdown network-online multi-user; do
  echo "[Unit]" >"$units/$target.target"
done
cat >"$units/check.service" <<'UNIT'
[Unit]
Wants=systemd-journald.service
After=systemd-journald.service
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Type=oneshot
ExecStart=/bin/bash /srv/check.sh
StandardOutput=file:/work-of-test/log
UNIT
cd "$root"
mkdir old
pivot_root . old
umount -l /old
exec env -i container=other /lib/systemd/systemd --unit=check.service --log-target=journal
