#!/bin/sh
# The first thing that an instance does, at every boot.
# Usage, as root: boot.sh DEADLINE SECONDS_TO_WAIT_FOR_A_JOB LEASE_FILE GUARD_SOURCE
deadline=$1
lease=$3
guard=/run/imagenet18-guard.sh

mkdir -p "$(dirname "$lease")"
[ -s "$lease" ] || echo $(($(date +%s) + $2)) >"$lease"
chmod 666 "$lease"
printf '%s\n' "$4" >"$guard"

# Two guards: one that needs nothing of systemd this early, and one that systemd keeps alive.
setsid sh "$guard" "$deadline" "$lease" </dev/null >/dev/null 2>&1 &
timeout 20 systemd-run --no-block --unit imagenet18-guard --property Restart=always \
  --property DefaultDependencies=no sh "$guard" "$deadline" "$lease"

# An upgrade in mid-run would take the disk, the package lock, and perhaps the driver.
timeout 20 systemctl mask --now --no-block apt-daily.timer apt-daily-upgrade.timer \
  unattended-upgrades.service
exit 0
