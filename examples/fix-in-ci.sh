#!/bin/sh
# For a CI job whose tests have failed: fix-in-ci.sh "pytest -x" [BASE] > fix.patch
# It prints a patch only if the command passes with it and the tests are as they were.
# OCTOMIND_MODEL and the provider's key come from the job's secrets.
set -eu

base=${2:-origin/main}

# The branch's work is committed, so the model is told of it here. Otherwise it might undo that work.
what_was_meant() {
    if git merge-base "$base" HEAD >/dev/null 2>&1; then
        echo "This branch is meant as it is. Keep its purpose, and mend its mistakes."
        git log --format='- %s' "$base..HEAD"
        echo "Its changes:" | python3 octomind.py step diff --base "$base" --tokens 3000
    else
        echo "The history of $base is missing; fetch it, as with fetch-depth: 0." >&2
    fi
}

what_was_meant | python3 octomind.py fix --allow edit --max-turns 30 --note - "$1" >&2
git add --intent-to-add .
git diff
