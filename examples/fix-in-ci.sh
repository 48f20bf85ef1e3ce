#!/bin/sh
# For a CI job whose tests have failed: fix-in-ci.sh "pytest -x" > fix.patch
# It prints a patch only if the command passes with it and the tests are as they were.
# OCTOMIND_MODEL and the provider's key come from the job's secrets.
set -eu

python3 octomind.py fix --allow edit --protect tests/ --max-turns 30 "$1" </dev/null >&2
git add --intent-to-add .
git diff
