#!/bin/busybox sh
# shellcheck shell=dash
# The guest's only process: it makes a Soft-RoCE device and runs the tests on it.
/bin/busybox --install -s /bin
trap 'poweroff -f' EXIT
set -e
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
for module in crc32_generic udp_tunnel ip6_udp_tunnel ib_core ib_uverbs rdma_rxe dummy; do
  insmod /modules/"$module".ko*
done
/tools/ip link set lo up
/tools/ip address add 192.168.77.1/24 dev dummy0
/tools/ip link set dummy0 up
/tools/rdma link add rxe0 type rxe netdev dummy0
sleep 2
ulimit -l unlimited

export UCX_NET_DEVICES=rxe0:1 UCX_TLS=rc_verbs,ud_verbs UCX_IB_GID_INDEX=1
# UCX 1.13 never connects over Soft-RoCE without this.
export UCX_UD_VERBS_ETH_DGID_CHECK=n
/baton/baton bench transfer --transport environment --mib 2 --rounds 3
set -- /baton/tests/cluster-*
"$1" --ignored over_verbs | tee /tmp/result
grep -q 'ok. 1 passed' /tmp/result
echo 'The RDMA tests passed.'
