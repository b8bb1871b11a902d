#!/usr/bin/env bash
# What `run.sh` runs under systemd.
set -euo pipefail
trap 'echo "FAILED at line $LINENO"; journalctl --no-pager -n 40' ERR

eventually() { timeout 90 bash -c "until $1; do sleep 0.2; done >/dev/null 2>&1"; }
all_ready() { eventually "baton status && (( \$(baton status | grep -c ' ready ') == 4 ))"; }
serves() { baton chat --temperature 0 'Please say hello' 2>/dev/null | grep -q 'Hello!'; }
property() { systemctl show --value -p "$2" "$1"; }

dpkg -i /work-of-test/baton.deb >/dev/null
test -s /usr/share/man/man1/baton-router.1.gz -a -s /usr/share/bash-completion/completions/baton
sed -i 's|^model = .*|model = "/srv/model"|; s|:30\(.\)00"|:30\100", "127.0.0.1:30\101"|' /etc/baton/baton.toml
echo 'threads = 1' >>/etc/baton/baton.toml
systemctl --quiet enable baton-{prefill,decode}@1
units=(baton-router baton-{prefill,decode}@{0,1})

for order in "0 1 2 3 4" "4 3 2 1 0" "1 0 3 2 4"; do
  systemctl stop "${units[@]}"
  for at in $order; do systemctl start "${units[at]}"; done
  all_ready
  serves
done
systemctl stop "${units[@]}"
systemctl start baton.target
all_ready
serves
worker=$(property baton-decode@0 MainPID)
[[ $(stat -c %U "/proc/$worker") == baton ]]
grep -q '^Seccomp:.2' "/proc/$worker/status"
echo "The units start in any order and serve. baton-decode@0 says: $(property baton-decode@0 StatusText)"

kill -STOP "$worker"
eventually "[[ \$(systemctl show --value -p NRestarts baton-decode@0) == 1 ]]"
all_ready
journalctl -u baton-decode@0 | grep 'Watchdog timeout'

baton soak --sessions 12 --seconds 45 --words 20 --max-tokens 48 --turns 2 --logprobs >/tmp/soak &
for unit in "${units[@]}"; do
  sleep 3
  systemctl restart "$unit"
  all_ready
done
kill -0 $!
wait $! || { cat /tmp/soak && false; }
echo "A rolling restart under load lost nothing:" && cat /tmp/soak
baton status
baton audit verify /var/lib/baton

dpkg --purge baton >/dev/null
[[ $(property baton-router ActiveState) == inactive ]]
touch /work-of-test/passed
