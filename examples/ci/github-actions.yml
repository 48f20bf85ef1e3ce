# .github/workflows/octomind.yml. It expects octomind.py, scripts/ and examples/fix-in-ci.sh in the repository.
name: octomind
on: pull_request

permissions:
  contents: read

env:
  OCTOMIND_MODEL: anthropic:claude-opus-5-6

jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: { fetch-depth: 0, persist-credentials: false }
      - run: python3 scripts/review.py --fail-on high > "$RUNNER_TEMP/findings.json"
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - if: ${{ !cancelled() }}
        run: python3 scripts/convert_findings.py github < "$RUNNER_TEMP/findings.json"

  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: { fetch-depth: 0, persist-credentials: false }
      - run: pip install pytest
      - id: tests
        run: pytest
      - if: ${{ failure() && steps.tests.outcome == 'failure' }}
        id: fix
        run: examples/fix-in-ci.sh pytest > "$RUNNER_TEMP/fix.patch"
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - if: ${{ failure() && steps.fix.outcome == 'success' }}
        uses: actions/upload-artifact@v4
        with:
          name: fix
          path: ${{ runner.temp }}/fix.patch
