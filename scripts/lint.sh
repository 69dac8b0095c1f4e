#!/usr/bin/env bash
# Checks formatting, lints and types, with warnings as errors. Takes a configured build folder.
set -euo pipefail
python=$(dirname "$0")/python.sh

files() {
    git ls-files -z --cached --others --exclude-standard -- "$@"
}

files '*.c' '*.h' | xargs -0 clang-format --dry-run --Werror
files '*.c' | xargs -0 -n 4 -P "$(nproc)" clang-tidy -p "$1" --quiet 2>&1 |
    { grep -v 'warnings\? generated' || true; }
"$python" -m ruff format --check --quiet .
"$python" -m ruff check --quiet .
"$python" -m mypy
