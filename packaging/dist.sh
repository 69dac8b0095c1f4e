#!/usr/bin/env bash
# Makes the sdist, and the wheel from that, with PyPA's `build` in an environment of its own.
#
# usage: dist.sh BUILD_FOLDER OUTPUT_FOLDER
set -euo pipefail
source=$(dirname "$0")/..
python=$1/dist-tools/bin/python

if ! "$python" -m build --version >/dev/null 2>&1; then
    python3 -c 'import ensurepip' 2>/dev/null || "$source/scripts/need-packages.sh" python3-venv
    python3 -m venv --clear "$1/dist-tools"
    "$python" -m pip install --quiet --disable-pip-version-check build
fi
"$python" -m build --outdir "$2" "$source"
