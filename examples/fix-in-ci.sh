#!/bin/sh
# For a CI job whose tests have failed: fix-in-ci.sh "pytest -x" [BASE] > fix.patch
# It prints the model's changes as a patch, only if the command passes with them.
# Run it in the folder that holds octomind.py. OCTOMIND_MODEL and the key come from the job's secrets.
set -eu

default=$(git symbolic-ref -q --short refs/remotes/origin/HEAD || echo origin/main)
branch=${GITHUB_BASE_REF:-${CI_DEFAULT_BRANCH:-${default#origin/}}}
base=${2:-${CI_MERGE_REQUEST_DIFF_BASE_SHA:-origin/$branch}}
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

if ! git merge-base "$base" HEAD >/dev/null 2>&1; then
    echo "Error: the history of $base is missing; fetch it, as with fetch-depth: 0, or give another BASE." >&2
    exit 2
fi

# The branch's work is committed, so the model is told of it here. Otherwise it might undo that work.
{
    echo "This branch is meant as it is. Keep its purpose, and mend its mistakes."
    git log --format='- %s' "$base..HEAD"
    echo "Its changes:" | python3 octomind.py step diff --base "$base" --tokens 3000
} >"$folder/note"

python3 octomind.py fix --allow edit --max-turns 30 --note - --patch "$folder/patch" "$1" <"$folder/note" >&2
cat "$folder/patch"
