#!/bin/sh
# Prints requests for a saying, with their answers, as JSON Lines. Needs Debian's fortunes and jq.
for topic in computers food science wisdom; do
    jq -Rsc --arg topic "$topic" '
        split("\n%\n") | map(select(length < 120 and (test("\t") | not)) | gsub("\\s+"; " "))[:80][]
        | {prompt: "<|im_start|>user\nA saying about \($topic)?<|im_end|>\n<|im_start|>assistant\n",
           completion: .}' "/usr/share/games/fortunes/$topic"
done
