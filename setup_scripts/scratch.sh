#!/bin/sh
# Makes LINK lead to a folder of USER's on the instance store, or on the root disk if there is none.
# Usage, as root: scratch.sh USER LINK
set -eu
link=$2
[ -d "$link" ] && exit

disks=$(lsblk -dnpo NAME,MODEL | awk '/Instance Storage/ { print $1 }')
place=/var/lib/imagenet18
if [ -n "$disks" ]; then
  place=/opt/dlami/nvme
  # The Deep Learning AMI mounts the store itself, and its service allows 300 s for that.
  if systemctl is-enabled --quiet dlami-nvme.service 2>/dev/null; then
    for _ in $(seq 300); do
      mountpoint -q "$place" && break
      sleep 1
    done
  elif ! mountpoint -q "$place"; then
    count=$(echo "$disks" | wc -l)
    device=$disks
    if [ "$count" -gt 1 ]; then
      device=/dev/md/imagenet18
      # shellcheck disable=SC2086 # one word for each disk
      [ -e "$device" ] || mdadm --create "$device" --run --level=0 --raid-devices="$count" $disks
    fi
    mkfs.ext4 -q -E nodiscard "$device"
    mkdir -p "$place"
    mount -o noatime "$device" "$place"
  fi
  mountpoint -q "$place" || { echo "the instance store is not mounted at $place" >&2; exit 1; }
fi

mkdir -p "$place/scratch"
chown "$1" "$place/scratch"
ln -sfn "$place/scratch" "$link"
