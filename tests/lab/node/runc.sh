#!/bin/sh
# Runs runc with sysrq masked in every container. A privileged one would otherwise get the machine's, through its own
# /proc. A container that has masks of its own keeps those, since the later of two equal keys counts.
previous=
for word; do
    if [ "$previous" = --bundle ]; then
        sed -i 's|"linux":{|&"maskedPaths":["/proc/sysrq-trigger"],|' "$word/config.json" || exit
    fi
    previous=$word
done
exec runc "$@"
