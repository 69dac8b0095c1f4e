#!/usr/bin/env bash
# Makes the sdist, and the manylinux wheel from that, with PyPA's tools in an environment of their own.
#
# usage: dist.sh BUILD_FOLDER OUTPUT_FOLDER
set -euo pipefail
here=$(dirname "$0")
tools=$(realpath --canonicalize-missing "$1/dist-tools")
python=$tools/bin/python
unrepaired=$1/dist-unrepaired

if ! cmp -s "$here/dist-tools.txt" "$tools/installed.txt" || ! "$python" -c 'import build' 2>/dev/null; then
    python3 -c 'import ensurepip' 2>/dev/null || "$here/../scripts/need-packages.sh" python3-venv
    python3 -m venv --clear "$tools"
    "$python" -m pip install --quiet --disable-pip-version-check --requirement "$here/dist-tools.txt"
    cp "$here/dist-tools.txt" "$tools/installed.txt"
fi

rm -rf "$unrepaired"
"$python" -m build --outdir "$unrepaired" "$here/.."
mkdir -p "$2"
mv "$unrepaired"/*.tar.gz "$2"
PATH=$tools/bin:$PATH "$python" "$here/repair_wheel.py" "$unrepaired"/*.whl "$2"
