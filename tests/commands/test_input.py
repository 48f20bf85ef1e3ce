"""The model sees all of the input, or the run says no."""

import shlex
import subprocess

import pytest

from support.sandbox import PATIENCE, wait_until


def test_a_slow_program_before_the_pipe_is_waited_for(box, server):
    box.command = ["bash", "-c", f"(sleep 4; echo a late diff) | {shlex.join(box.command)} run 'review this'"]
    assert "Waiting for input" in box.run().err
    assert "review this\n\na late diff" in server.sent()


def test_a_pipe_that_a_caller_left_open_is_not_waited_for_unless_a_dash_says_so(box):
    box.pipeline("cat")
    waiting = box.spawn("context", "a task", "-", stdin=subprocess.PIPE)
    impatient = box.spawn("context", "a task", stdin=subprocess.PIPE)
    assert impatient.wait(PATIENCE) == 0
    assert impatient.communicate()[0] == b"a task"
    assert waiting.communicate(b"late")[0] == b"a task\n\nlate"


def test_input_that_turns_up_after_the_run_went_on_fails_it(box, server):
    def write_late(handler):
        process.stdin.write(b"a late diff")
        process.stdin.flush()
        handler.say("No problems.")

    server.script = [write_late]
    process = box.spawn("run", "review this", stdin=subprocess.PIPE)
    wait_until(lambda: process.poll() is not None)
    assert process.returncode == 4
    assert b"too late" in process.communicate()[1]


@pytest.mark.parametrize(
    "args, stdin, words",
    [
        (["run", "review this", "-"], b" \n", "is empty"),
        (["fix", "--allow", "edit", "--note", "-", "false"], b"", "is empty"),
        (["run", "what is this?"], b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is binary"),
    ],
)
def test_empty_or_binary_input_is_refused(box, server, args, stdin, words):
    assert words in box.run(*args, stdin=stdin, code=2).err
    assert not server.requests
