#!/bin/sh
# Tunes a rented instance. It never runs on a user's own host.
# Usage, as root: system.sh USER
set -eu

# The recipe's network settings: TCP buffers large enough for gradients at 25 Gbit/s and more.
sysctl -q -w \
  net.core.rmem_max=16777216 net.core.wmem_max=16777216 \
  net.core.rmem_default=16777216 net.core.wmem_default=16777216 \
  net.ipv4.tcp_rmem='4096 87380 16777216' net.ipv4.tcp_wmem='4096 65536 16777216' \
  net.ipv4.tcp_mem='16777216 16777216 16777216' \
  net.core.netdev_max_backlog=30000 net.ipv4.route.flush=1

# For later logins. EFA pins memory, and the agent raises its own soft limits.
mkdir -p /etc/security/limits.d
printf '%s - nofile 1048576\n%s - memlock unlimited\n' "$1" "$1" \
  >/etc/security/limits.d/imagenet18.conf

# Without this, logind empties the user's part of /dev/shm when the laptop logs out.
loginctl enable-linger "$1"
