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
    last=$(cd "$package" && python3 "$octomind" fix --allow edit --revert-on-fail --format jsonl "$check" | tail -n 1)
    case $last in
    '{"v": 1, "type": "result"'*) result=passes ;;
    *'"not_reverted": ["'*) result="failed, and not all could be put back" status=1 ;;
    *) result="left as it was" status=1 ;;
    esac
    summary="$summary$package: $result
"
done
printf %s "$summary"
exit $status
