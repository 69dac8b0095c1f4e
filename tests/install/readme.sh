#!/usr/bin/env bash
# Runs the README's two commands in a fresh clone of the last commit, in a minimal root.
# The root is kept, and used again if it is there.
#
# usage: readme.sh FOLDER [ARGUMENTS FOR MAKE]
set -euo pipefail
here=$(dirname "$0")
root=$1
shift

"$here/root.sh" "$root" rm -rf moiety
git clone --quiet --no-hardlinks "$here/../.." "$root/root/moiety"
"$here/root.sh" "$root" make -C moiety demo "$@"
"$here/root.sh" "$root" make -C moiety test "$@"
