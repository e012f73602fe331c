#!/bin/bash
# Holds a lab's mounts and its switch, and cleans up when standard input closes, however the lab's owner ended.
# Hosts need no killing: each one's first process also ends when its own input closes.
# usage: supervisor.sh LAB-FOLDER
set -u
dir=$1
name=${dir##*/}
trap '' HUP INT TERM PIPE

mount -t tmpfs -o mode=700 tmpfs "$dir/ram" && echo ready
read -r _

# A process that waits for a frozen disk cannot die.
for disk in "$dir"/ram/*/disk; do
    mountpoint -q "$disk" && fsfreeze --unfreeze "$disk"
done

# A group can go only when its last process has.
for _ in {1..300}; do
    left=
    for group in /sys/fs/cgroup/"$name" /sys/fs/cgroup/*/"$name"; do
        [ ! -d "$group" ] || find "$group" -depth -type d -delete || left=yes
    done
    [ -n "$left" ] || break
    sleep 0.1
done

umount --lazy "$dir/ram"
rm -rf --one-file-system "$dir"
