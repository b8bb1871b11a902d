#!/bin/sh
set -eu
[ "$1" = configure ] || exit 0

getent passwd baton >/dev/null ||
  adduser --quiet --system --group --no-create-home --home /var/lib/baton baton
if [ ! -e /etc/baton/secrets.env ]; then
  umask 077
  echo "# BATON_API_KEY, BATON_ADMIN_KEY, BATON_CLUSTER_TOKEN and HF_TOKEN go here." >/etc/baton/secrets.env
  umask 022
fi
# A first install chooses the units of baton.target, and starts nothing. An upgrade restarts nothing.
if [ -z "${2:-}" ] && command -v systemctl >/dev/null; then
  systemctl --quiet --no-reload enable baton-router.service baton-prefill@0.service baton-decode@0.service
fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
fi
