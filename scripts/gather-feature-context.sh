#!/usr/bin/env bash
# Print the input, then the folders with the most files: the places where a feature could go.
set -u
export LC_ALL=C

printf '%s\n\n=== Feature Context ===\nFiles by folder:\n' "$(cat)"

{
    git -c core.quotePath=false ls-files --cached --others --exclude-standard 2>/dev/null ||
        find . \( -name '.?*' -o -name node_modules \) -prune -o -type f -print | cut -c3-
} | awk -F/ '{ print (NF == 1 ? "." : NF == 2 ? $1 : $1 "/" $2) "/" }' |
    sort | uniq -c | sort -s -k1,1nr | sed -n '1,15s/^ */  /p'
