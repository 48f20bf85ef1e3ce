# .github/workflows/migrate.yml. It splits a migration that is too large for one machine over several jobs.
# Each job fixes its share of the files. The last job joins their patches and fixes what is left.
# The result is the artifact "migration", for `git apply`. It expects octomind.py in the repository.
name: migrate
on: workflow_dispatch

permissions:
  contents: read

env:
  OCTOMIND_MODEL: anthropic:claude-opus-5-6
  CHECK: ruff check --select EM101 # any command that takes names of files and prints path:line
  FOLDER: src

jobs:
  share:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        number: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v4
        with: { persist-credentials: false }
      - run: pip install ruff
      - name: Fix this job's share of the files
        run: |
          mapfile -d '' names < <(git ls-files -z "$FOLDER/*.py" | split -t '\0' -n "r/$NUMBER/$TOTAL")
          [ ${#names[@]} -gt 0 ] || exit 0 # with no names, the check would look at every file
          # Exit 5 means that errors are left. The patch still holds what was fixed.
          python3 octomind.py fix --allow edit --patch "$RUNNER_TEMP/$NUMBER.patch" "$CHECK" -- "${names[@]}" || [ $? = 5 ]
        env:
          NUMBER: ${{ matrix.number }}
          TOTAL: ${{ strategy.job-total }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: share-${{ matrix.number }}
          path: ${{ runner.temp }}/*.patch

  join:
    needs: share
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: { persist-credentials: false }
      - run: pip install ruff pytest
      - uses: actions/download-artifact@v4
        with:
          pattern: share-*
          merge-multiple: true
          path: ${{ runner.temp }}/shares
      - name: Apply the patches, and fix what is left
        run: |
          for patch in "$RUNNER_TEMP"/shares/*.patch; do
            [ ! -s "$patch" ] || git apply "$patch" || echo "$patch conflicts with another, so its share is fixed again."
          done
          status=0
          python3 octomind.py fix --allow edit --verify "pytest -q" "$CHECK" -- "$FOLDER" || status=$?
          git add -A
          git diff --cached --binary > "$RUNNER_TEMP/migration.patch"
          exit "$status"
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: migration
          path: ${{ runner.temp }}/migration.patch
