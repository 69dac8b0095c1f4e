#!/usr/bin/env bash
# Runs the reference Python with the given arguments.
#
# By default that is an environment in the user's cache, made on first use and shared by all
# checkouts. PYTHON names the Python of an existing environment instead. That environment is not
# changed: the tools that the tests need are installed into the cache.
set -euo pipefail
scripts=$(dirname "$0")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/moiety

# usage: install_once STAMP LIST [PIP OPTIONS]
install_once() {
    cmp -s "$1" "$2" && return
    echo "Installing $(grep -v '^#' "$2" | xargs) into $(dirname "$1")" >&2
    "$python" -m pip install --quiet --disable-pip-version-check "${@:3}" --requirement "$2" >&2
    cp "$2" "$1"
}

if [[ -n ${PYTHON:-} ]]; then
    python=$PYTHON
    if ! "$python" -c 'from importlib.metadata import version as v; v("torch"), v("transformers")'; then
        echo "PYTHON=$python needs torch and transformers. Install them, or leave PYTHON out." >&2
        exit 1
    fi
    tools=$cache/tools-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
    install_once "$tools/tools.txt" "$scripts/tools.txt" --upgrade --target "$tools"
    export PYTHONPATH=$tools${PYTHONPATH:+:$PYTHONPATH} PATH=$tools/bin:$PATH
else
    python=$cache/venv/bin/python
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        python3 -c 'import ensurepip' 2>/dev/null || "$scripts/need-packages.sh" python3 python3-venv
        echo "Making the reference environment, once. With torch it takes several GB." >&2
        python3 -m venv --clear "$cache/venv"
    fi
    install_once "$cache/venv/requirements.txt" "$scripts/requirements.txt"
    install_once "$cache/venv/tools.txt" "$scripts/tools.txt"
fi
export MOIETY_PYTHON=$python # for the chat templates and tables of the commands that it starts
exec "$python" "$@"
