#!/usr/bin/env bash
# Runs a command in a minimal root of this machine's release of Debian or Ubuntu, which debootstrap
# makes first if FOLDER is not there. It has only `make`, and the host's network settings.
# Its mounts and processes end with the command.
#
# usage: root.sh FOLDER COMMAND...
set -euo pipefail
root=$(realpath "$1")
shift
if ((EUID != 0)); then
    echo "Entering a minimal root needs root: use sudo" >&2
    exit 2
fi

# Prints FIELD of the host's apt source for the release, such as its mirror.
apt_setting() {
    apt-get indextargets --no-release-info --format "\$($1)" "Release: $release" | awk '!seen[$0]++'
}

if [[ ! -e $root ]]; then
    release=$(. /etc/os-release && echo "$VERSION_CODENAME")
    mirror=${MIRROR:-$(apt_setting REPO_URI | sed -n 1p)}
    echo "Making a minimal root of $release in $root" >&2
    part=$(mktemp -d "$root.XXXX")
    chmod 755 "$part"
    unshare --mount debootstrap --variant=minbase --include=make \
        --components="$(apt_setting COMPONENT | paste -sd,)" "$release" "$part" "$mirror" >/dev/null
    rm -f "$part"/var/cache/apt/archives/*.deb
    echo "127.0.0.1 localhost $(uname -n)" >"$part/etc/hosts"
    for setting in /etc/pip.conf /usr/local/share/ca-certificates; do
        [[ ! -e $setting ]] || cp -rL --parents "$setting" "$part"
    done
    mv "$part" "$root"
fi

network='_proxy=|^PIP_(INDEX_URL|CERT|DEFAULT_TIMEOUT)=|^HF_(ENDPOINT|HUB_[A-Z_]*)=|^SSL_CERT_'
mapfile -t inherited < <(env | grep -Ei "$network")
exec unshare --mount --pid --fork --kill-child bash -ec '
    mount --bind "$0" "$0"
    mount -t proc proc "$0/proc"
    mount --rbind /sys "$0/sys"
    mount --rbind /dev "$0/dev"
    mount -t tmpfs tmpfs "$0/dev/shm"
    chroot "$0" "$@"
    exit # the shell stays, to reap orphans as the first process must' \
    "$root" env -i -C /root HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    "${inherited[@]}" "$@"
