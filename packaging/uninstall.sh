#!/usr/bin/env bash
# Removes from PREFIX, under DESTDIR if that is set, what the build installs there.
#
# usage: uninstall.sh BUILD_FOLDER PREFIX
set -euo pipefail
stage=$(mktemp -d)
trap 'rm -r "$stage"' EXIT
DESTDIR=$stage cmake --install "$1" --prefix "$2" >/dev/null

cd "$stage"
find . -depth -mindepth 1 -printf '%P\n' | while IFS= read -r path; do
    installed=${DESTDIR:-}/$path
    if [[ ! -d $path ]]; then
        rm -fv "$installed"
    elif [[ -d $installed && /$path/ == */moiety/* ]]; then
        rmdir --ignore-fail-on-non-empty "$installed"
    fi
done
