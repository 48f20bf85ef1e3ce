"""How many tests a runner's summary counts. Each sample is real output, for three tests and mostly a skipped one."""

from pathlib import Path

import pytest

from octomind import test_counts as counts_of

SAMPLES = sorted(Path(__file__).with_name("summaries").iterdir())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_the_last_summary_tells_how_many_passed_and_whether_any_failed(sample):
    passed, failed, _ = counts_of(sample.read_text())[-1]
    if sample.stem.endswith("passing"):
        assert (passed, failed) == (3, 0)
    else:
        assert failed > 0 and (0 < passed <= 3 or sample.stem == "ava.failing")  # ava then counts only the failures


@pytest.mark.parametrize(
    "text", ["3 tests completed, 1 failed", "Found 2 errors in 1 file", "E  assert '2 passed in 1s' == ''", ""]
)
def test_what_a_passing_run_would_not_repeat_is_no_count(text):
    assert counts_of(text) == []
