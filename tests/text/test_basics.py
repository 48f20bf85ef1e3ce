"""Flags, and tasks that look like them."""

import pytest


@pytest.mark.parametrize(
    "task", ["-n is lost", "$(touch pwned) `id` *", "修复登录", "--help me with this", "--cache=no is ignored"]
)
def test_a_lone_argument_is_the_task_and_stays_text(box, task):
    box.pipeline("cat")
    assert box.run("context", task, "-q").out == task


def test_after_two_dashes_nothing_is_a_flag(box):
    box.pipeline("cat")
    assert box.run("-q", "context", "developer", "--", "--help").out == "--help"
