#!/bin/sh
# Prints conversations as JSON Lines. In each, the user asks for a saying on some topic.
# It needs the Debian packages fortunes and jq.
for topic in computers food science wisdom; do
    jq -Rsc --arg topic "$topic" '
        split("\n%\n") | map(select(length < 120 and (test("\t") | not)) | gsub("\\s+"; " "))[:80][]
        | {messages: [{role: "user", content: "A saying about \($topic)?"}, {role: "assistant", content: .}]}
        ' "/usr/share/games/fortunes/$topic"
done
