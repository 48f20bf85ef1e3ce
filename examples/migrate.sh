#!/bin/sh
# One `fix` for each package: migrate.sh "mypy --strict ." packages/*/
# The command runs inside each. A package that cannot be mended is put back as it was, and its attempt is saved.
# Run it in the folder that holds octomind.py. Add your own --protect or --note to the call below.
set -u

octomind=$PWD/octomind.py
check=$1
shift

summary=
status=0
for package; do
    if (cd "$package" && python3 "$octomind" fix --allow edit --revert-on-fail "$check" >&2); then
        result=passes
    else
        result="left as it was (exit $?)"
        status=1
    fi
    summary="$summary$package: $result
"
done
printf %s "$summary"
exit $status
