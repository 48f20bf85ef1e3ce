#!/usr/bin/env bash
# Print the input, then the project's build files and the start of its instructions.
set -u
export LC_ALL=C

printf '%s\n\n=== Project ===\n' "$(cat)"

for file in Cargo.toml CMakeLists.txt composer.json Gemfile go.mod Makefile package.json \
    pom.xml build.gradle pyproject.toml setup.py; do
    if [[ -f $file ]]; then
        echo "Build file: $file"
    fi
done

for file in AGENTS.md INSTRUCTIONS.md README.md; do
    # A link could lead out of the project.
    if [[ -f $file && ! -L $file ]] && ! git check-ignore -q "$file" 2>/dev/null; then
        echo "--- $file ---"
        head -n 40 "$file" | cut -c1-300
        break
    fi
done
