#!/bin/sh
# Hand the context for a task to another tool: pipe-context.sh "fix the login bug" llm
set -eu
task=$1
shift

# Gathered first, so that the tool does not start on empty input when the pipeline fails.
context=$(python3 octomind.py context -q developer -- "$task" </dev/null)
printf '%s\n' "$context" | "$@"
