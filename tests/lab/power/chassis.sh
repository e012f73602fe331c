#!/bin/bash
# What ipmi_sim runs to read or change the power. The lab's own process does the work.
# usage: chassis.sh PORT get power | chassis.sh PORT set power 0|1
set -eu
exec 3<>"/dev/tcp/127.0.0.1/$1"
echo "${*:2}" >&3
read -r answer <&3
[ "$2" = set ] || echo "$answer"
