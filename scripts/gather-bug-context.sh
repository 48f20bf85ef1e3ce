#!/usr/bin/env bash
# Print the input, then where a new bug tends to come from: recent commits and edited files.
set -u
export LC_ALL=C GIT_OPTIONAL_LOCKS=0

printf '%s\n\n=== Bug Context ===\n' "$(cat)"

if ! problem=$(git rev-parse --verify HEAD 2>&1); then
    printf '(no history: %s)\n' "${problem%%$'\n'*}"
    exit 0
fi

echo 'Latest commits:'
git log -5 --no-show-signature --abbrev=8 --format='  %h %as %s'
echo 'Edited since:'
git -c core.quotePath=false ls-files --modified | sed -n '1,20s/^/  /p'
