"""Condensing a tool's output."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octomind
from octomind import REPORT_SIZE, condense

# For each tool: a line of noise, its first error, and its summary.
TOOLS = {
    "pytest": ("tests/a.py::test_error_%d PASSED", "E       assert 3 == 5", "==== 1 failed, 90 passed in 1.2s ===="),
    "go": ("--- PASS: TestError%d (0.00s)", "--- FAIL: TestTotal (0.00s)", "FAIL\texample/calc\t0.01s"),
    "cargo": ("test error::case_%d ... ok", "thread 'a' panicked at src/lib.rs:4:5:", "test result: FAILED. 1 failed"),
    "jest": ("    ✓ throws an Error %d", "  ● total › adds", "Tests:       1 failed, 90 passed, 91 total"),
    "tsc": ("node_modules/types/%d.d.ts", "a.ts(1,7): error TS2322: Type 'string' is wrong", "Found 1 error in a.ts:1"),
    "gcc": ("a.c:%d:7: warning: unused variable", "a.c:9:1: error: expected ';'", "make: *** [a.o] Error 1"),
}


@pytest.mark.parametrize("noise, error, summary", TOOLS.values(), ids=TOOLS)
def test_the_first_error_and_the_summary_are_kept_wherever_they_stand(noise, error, summary):
    filler = "\n".join(noise % n for n in range(3000))
    short = condense(f"{filler}\nbefore\n\x1b[31m{error}\x1b[0m\nafter\n{filler}\n{summary}\n{filler}")
    assert f"\nbefore\n{error}\nafter\n" in short and f"\n{summary}\n" in short and "lines left out]" in short


def test_redraws_and_repeats_are_folded():
    assert (
        condense("1%\r50%\r100%\r\n" + "again\n" * 500 + "\n\n\nend\n")
        == "100%\nagain\n[repeated 499 more times]\n\nend"
    )


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(["error %d", "%d failed", "x" * 900 + "%d", "%d\n"]), st.integers(1, 400))))
def test_no_report_is_over_the_limit(runs):
    assert len(condense("\n".join(line % n for line, count in runs for n in range(count)))) <= REPORT_SIZE


def test_a_short_report_is_kept_whole():
    report = "\n".join(["error: first", *(f"line {n}" for n in range(300))])
    assert condense(report) == report


@pytest.mark.parametrize("cutter", ["clip", "whole_lines", "tail", "one_line", "both_ends", "condense"])
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(["\n", "a", "é ", "error 1\n", "\r", "x\ny\n"]), st.integers(1, 900))),
    st.integers(-5, 40) | st.integers(0, 3000),
)
def test_no_cutter_returns_more_than_its_limit(cutter, runs, limit):
    text = "".join(piece * count for piece, count in runs)
    assert len(getattr(octomind, cutter)(text, limit)) <= max(0, limit)


@pytest.mark.parametrize(
    "line, is_noise",
    [
        (" ✓ test/a.test.ts > adds %d 1ms", True),
        ("    at runTest (file:///p/node_modules/@vitest/runner/dist/index.js:%d:9)", True),
        ("[ 45%%] Building C object CMakeFiles/a.dir/f%d.c.o", True),
        ("cc -O2 -c -o f%d.o f.c", True),
        ("tests/a.py::test_%d PASSED [ 10%%]", True),
        ('m.py:%d: error: Name "PASS" is not defined', False),
        ("FAILED t.py::a%d - assert 'no' == 'PASS'", False),
        ("clang: error: no such file or directory: 'a%d.o'", False),
        (" ❯ test/a.test.ts:%d:5", False),
    ],
)
def test_runs_of_passing_tests_progress_and_runner_frames_are_left_out(line, is_noise):
    report = "\n".join(line % n for n in range(5))
    assert octomind.without_noise(report) == ("[5 lines left out]" if is_noise else report)


@pytest.mark.parametrize(
    "line, is_error",
    [
        ("error: cannot pass object of non-trivial type", True),
        ("FAILED t.py::test_a - AssertionError: no warning was raised", True),
        ("src/warning.py:3:1: F401 unused", True),
        ("a.c:3:1: warning: unused", False),
        ("1/2 Test #1: error ......   Passed    0.01 sec", False),
    ],
)
def test_which_lines_tell_of_an_error(line, is_error):
    assert bool(octomind.error_lines([line])) == is_error


def test_a_files_name_does_not_make_its_errors_warnings():
    assert octomind.located_lines(["src/warnings.py:3:1: F401 unused", "a.c:3:1: warning: unused"]) == [0]


@pytest.mark.parametrize("text", ["x" * 1000, "a\n" + "x" * 1000], ids=["one line", "a far line end"])
def test_clip_gives_up_room_only_to_end_with_a_whole_line(text):
    assert len(octomind.clip(text, 400)) == 400


@pytest.mark.parametrize("limit, expected", [(10, "a hello"), (6, "a h...")])
def test_one_line_reads_past_a_long_run_of_blanks(limit, expected):
    assert octomind.one_line("a" + " " * 100 + "hello", limit) == expected
