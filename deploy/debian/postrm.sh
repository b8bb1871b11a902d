#!/bin/sh
set -eu
# The audit log in /var/lib/baton stays, since it may be the only record of a fault.
if [ "$1" = purge ]; then
  rm -rf /etc/baton/secrets.env /etc/systemd/system/baton.target.wants /var/cache/baton
  rm -f /etc/systemd/system/multi-user.target.wants/baton.target
fi
