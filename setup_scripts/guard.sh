#!/bin/sh
# Powers this instance off, which terminates it, at DEADLINE or when its lease runs out.
# The lease is a time in a file. The agent keeps moving it forward, and can never pass the deadline.
# Only root can move that, in LEASE_FILE.deadline, as a launch on kept machines does.
# Usage, as root: guard.sh DEADLINE LEASE_FILE
deadline=$1
lease=$2

while :; do
  [ ! -s "$lease.deadline" ] || read -r deadline <"$lease.deadline"
  read -r end <"$lease" || :
  case $end in '' | *[!0-9]*) end=$deadline ;; esac
  now=$(date +%s)
  if [ "$now" -ge "$deadline" ] || [ "$now" -ge "$end" ]; then
    poweroff
    sleep 60
    poweroff --force
  fi
  sleep 1
done
