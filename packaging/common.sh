# What the packaging scripts have in common.
# shellcheck shell=bash disable=SC2034
set -euo pipefail
umask 022

name=gpushare-agent
repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
version=$(sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q;}' "$repository/Cargo.toml")

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# machine_of ELF_FILE: as `uname -m` and rpm name it.
machine_of() {
    case $(LC_ALL=C readelf -h "$1" | grep Machine:) in
    *X86-64) echo x86_64 ;;
    *AArch64) echo aarch64 ;;
    *) die "$1 is for neither x86-64 nor arm64" ;;
    esac
}

# architecture_of MACHINE: as Debian, OCI and krew name it.
architecture_of() {
    case $1 in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    esac
}

# glibc_of ELF_FILE: the oldest glibc that it runs on. A weak symbol may be missing, and so sets no floor.
glibc_of() {
    readelf -W --dyn-syms "$1" | grep -v ' WEAK ' | grep -o 'GLIBC_[0-9.]*' | cut -c 7- | sort -V | tail -n 1
}

# unpack_image ARCHIVE ARCHITECTURE DIRECTORY: the files of the image that such a node would pull.
unpack_image() {
    local blobs
    blobs=$(mktemp -d "$scratch/blobs.XXXXXX")
    skopeo copy --quiet --override-arch "$2" "oci-archive:$1" "dir:$blobs"
    mkdir "$3"
    jq -r '.layers[].digest | ltrimstr("sha256:")' "$blobs/manifest.json" | xargs -I {} tar -C "$3" -xf "$blobs/{}"
}
