"""How many tests a runner's summary counts. Each sample is real output, for three tests and mostly a skipped one."""

from pathlib import Path

import pytest

from octomind import count_tests

SAMPLES = sorted(Path(__file__).with_name("summaries").iterdir())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_the_tests_that_passed_or_failed_are_counted(sample):
    expected = 1 if sample.stem == "ava.failing" else 3  # ava then counts only the failures
    assert count_tests(sample.read_text()) == expected


@pytest.mark.parametrize(
    "text", ["3 tests completed, 1 failed", "Found 2 errors in 1 file", "E  assert '2 passed in 1s' == ''", ""]
)
def test_what_a_passing_run_would_not_repeat_is_no_count(text):
    assert count_tests(text) == 0
