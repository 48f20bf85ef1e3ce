"""The built-in step `condense`."""

NOISE = "".join(f"\x1b[32mline {n} is fine\x1b[0m\n" for n in range(20_000))
LOG = f"{NOISE}\x1b[31mKeyError: user\x1b[0m\n{NOISE}"


def test_a_log_is_replaced_by_its_errors_within_the_limit(box):
    short = box.run("step", "condense", "--tokens", "300", stdin=LOG).out
    assert "\nKeyError: user\n" in short
    assert len(short) <= 1200
    assert "\x1b" not in short


def test_a_log_that_is_too_large_for_a_task_fits_once_it_is_condensed(box, server):
    box.run("run", "why?", stdin=LOG, code=2)
    box.run("run", "why?", stdin=box.run("step", "condense", stdin=LOG).out)
    assert "\nKeyError: user\n" in server.sent()


def test_in_a_pipeline_it_shortens_the_task_before_its_size_is_judged(box, server):
    box.pipeline("builtin:condense", "builtin:detect-files")
    box.run("run", "why?", stdin=LOG)
    assert "\nKeyError: user\n" in server.sent()


def test_a_program_that_printed_nothing_is_no_error(box):
    assert box.run("step", "condense").out.strip() == ""


def test_a_secret_that_an_earlier_step_printed_is_masked_before_it_is_cut(box):
    box.pipeline(["sh", "-c", "printf 'a task %0140d ghp_%s %0900d' 0 $T 0"], "builtin:condense --tokens 56")
    assert "ghp_" not in box.run("context", "a task", env={"T": "a1B2c3D4e5F6" * 3}).out
