#!/usr/bin/env bash
# Trains examples/demo.yaml on the text named by DATA, or on Debian's fortunes, and prints a sample.
set -euo pipefail
moiety=$1
text=${DATA:-}
text=${text/#\~/$HOME}

if [[ -z $text ]]; then
    "$(dirname "$0")/need-packages.sh" fortunes
    fortunes=/usr/share/games/fortunes
    if [[ ! -d $fortunes ]]; then
        echo "There is no $fortunes. Name another text: make demo DATA=book.txt" >&2
        exit 2
    fi
    text=runs/fortunes.txt
    mkdir -p runs
    # The files without an extension are the text; lines of % separate the fortunes.
    find "$fortunes" -maxdepth 1 -type f ! -name '*.*' ! -name ascii-art | LC_ALL=C sort |
        xargs sed 's/^%$//' >"$text"
elif [[ ! -f $text ]]; then
    echo "DATA is $text, which is not a file. Name a text file." >&2
    exit 2
fi

# Each text gets its own folder, so the demo resumes with the same text and overwrites no run.
folder=runs/demo-$(cat -- "$text" examples/demo.yaml | cksum | cut -d' ' -f1)
"$moiety" train examples/demo.yaml "data.train='${text//\'/\'\'}'" "output.dir=$folder"

sample=("$moiety" generate "$folder" --prompt "The " --temperature 0.7 --max-tokens 600)
echo
"${sample[@]}"
echo
echo "For another sample: $moiety generate $folder --prompt 'The ' --temperature 0.7 --seed 1"
