#!/usr/bin/env bash
# Run as root on the VM. Mounts its data disk now and at every boot, and grows the file system to fill it.
set -euo pipefail

device=${DESTDIR:-}/dev/disk/by-id/google-persistent-disk-1
home=${DESTDIR:-}/opt/jaxserve
fstab=${DESTDIR:-}/etc/fstab

if [ ! -e "$device" ]; then
    echo "the data disk is not attached as $device" >&2
    exit 1
fi
if ! mountpoint -q "$home"; then
    found=0
    blkid -p "$device" >/dev/null || found=$?
    if [ "$found" = 2 ]; then # nothing at all is on it
        mkfs.ext4 -q -m 0 "$device"
    fi
    mkdir -p "$home"
    grep -qF "$device " "$fstab" || echo "$device $home ext4 defaults,discard,nofail 0 2" >>"$fstab"
    mount "$home"
fi
resize2fs "$device"
