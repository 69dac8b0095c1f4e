#!/usr/bin/env bash
# Installs the named Debian or Ubuntu packages that are missing, and prints their names.
# With NO_INSTALL=1, or on another system, it only prints the packages that are needed.
set -euo pipefail

if [[ -n ${NO_INSTALL:-} ]] || ! command -v apt-get >/dev/null; then
    echo "Not installing anything. This step needs what Debian calls: $*" >&2
    exit 0
fi

missing=()
for package in "$@"; do
    state=$(dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null || true)
    grep -qx installed <<<"$state" || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
        echo "Packages are missing. As root, run: apt-get install ${missing[*]}" >&2
        echo "If you have them from elsewhere, add NO_INSTALL=1." >&2
        exit 1
    fi
    as_root=(sudo "${as_root[@]}")
fi
echo "Installing missing packages: ${missing[*]}" >&2
# One unreachable source should not stop packages that come from the others.
"${as_root[@]}" apt-get update -qq >&2 || true
"${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
