#!/bin/sh
# Prints prompt-completion records as JSON Lines. Each prompt asks for a saying on some topic.
# It needs the Debian packages fortunes and jq.
for topic in computers food science wisdom; do
    jq -Rsc --arg topic "$topic" '
        split("\n%\n") | map(select(length < 120 and (test("\t") | not)) | gsub("\\s+"; " "))[:80][]
        | {prompt: "<|im_start|>user\nA saying about \($topic)?<|im_end|>\n<|im_start|>assistant\n",
           completion: .}' "/usr/share/games/fortunes/$topic"
done
