#!/usr/bin/env bash
# Print the task, then the ten files that hold most of its words; a word in a path counts double.
# It is a starting point to adapt. `builtin:detect-files` ranks far better.
set -u
export LC_ALL=C # the same order for everyone

task=$(cat)
printf '%s\n\n=== Detected Files ===\n' "$task"

keywords() {
    printf '%s\n' "$task" | tr -cs 'A-Za-z0-9_\200-\377' '\n' | tr '[:upper:]' '[:lower:]' |
        grep -avxE '.?.?|the|and|for|with|that|this|when|from|not|fix|bug|add' |
        awk '!seen[$0]++ && ++n <= 12'
}

# Both listings end each name with NUL. Outside git, hidden folders and node_modules are skipped.
files() {
    git ls-files -z --cached --others --exclude-standard 2>/dev/null ||
        find . \( -name '.?*' -o -name node_modules \) -prune -o -type f -print0
}

readable=()
while IFS= read -r -d '' file; do
    file=${file#./}
    case /$file in
    *$'\n'* | */.env* | *.pem | *.key | */id_[rde][scd][ad2]* | /octomind.* | /scripts/*-context.sh) ;;
    /scripts/detect-files.sh | /scripts/classify-task.sh) ;;
    *) [[ -f $file && ! -L $file ]] && readable+=("./$file") ;;
    esac
done < <(files)

matches() {
    # A word ends at anything but a letter, so "login" is in login_user and "bug" is not in debug.
    local pattern="(^|[^[:alpha:]])$1([^[:alpha:]]|\$)"
    printf '%s\0' "${readable[@]}" | xargs -0 grep -IilsE -e "$pattern"
    printf '%s\n' "${readable[@]}" | grep -aiE -e "$pattern" | sed p
}

found=$(
    ((${#readable[@]})) && keywords | while IFS= read -r word; do matches "$word"; done |
        sort | uniq -c | sort -s -k1,1nr | sed -n '1,10s|^ *[0-9]* \./||p'
)
printf '%s\n' "${found:-(no file matches the task)}"
