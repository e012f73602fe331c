# shellcheck shell=bash
# Shared by the scripts in this folder. They print their result on standard output and all else on standard error.
set -euo pipefail
shopt -s inherit_errexit

repo=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
PATH=$PATH:/usr/sbin:/sbin

say() { echo "$*" >&2; }
die() { say "${0##*/}: $*"; exit 1; }
have() { command -v "$1" >/dev/null; }

# The processor, as Go and container images name it.
go_arch() {
    case $(uname -m) in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    *) die "$(uname -m) is not supported" ;;
    esac
}

# The image that the manifests name, as NAME:TAG.
image_name() {
    awk '$1 == "newName:" { name = $2 } $1 == "newTag:" { gsub(/"/, "", $2); tag = $2 } END { print name ":" tag }' \
        "$repo/daemonset/kustomization.yaml"
}
