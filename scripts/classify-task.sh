#!/usr/bin/env bash
# Print TYPE:BUG or TYPE:FEATURE. The conditional step hands the task itself to the branch.
set -u
export LC_ALL=C

if grep -aiwE 'bugs?|fix(es)?|broken|crash(es)?|errors?|fail(s|ed|ing)?|failure|wrong|regression|traceback' >/dev/null; then
    echo TYPE:BUG
else
    echo TYPE:FEATURE
fi
