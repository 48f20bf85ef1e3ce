#!/usr/bin/env bash
# Print the input, then the last three commits of each file under "=== Detected Files ===".
set -u
export LC_ALL=C GIT_LITERAL_PATHSPECS=1

input=$(cat)
printf '%s\n\n=== Recent Changes ===\n' "$input"

if ! problem=$(git rev-parse --verify HEAD 2>&1); then
    printf '(no history: %s)\n' "${problem%%$'\n'*}"
    exit 0
fi

# The task may quote the heading, so only the last one counts.
printf '%s\n' "$input" | awk '
    /^=== .* ===$/ { inside = ($0 == "=== Detected Files ==="); if (inside) n = 0; next }
    inside && n < 10 { files[++n] = $0 }
    END { for (i = 1; i <= n; i++) print files[i] }
' | while IFS= read -r file; do
    if [[ -f $file ]]; then
        printf -- '--- %s ---\n' "$file"
        git log -3 --no-show-signature --abbrev=8 --format='%h %as %s' -- "$file"
    fi
done
