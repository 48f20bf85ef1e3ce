import os
import signal
import subprocess
import sys

import pexpect
import pytest

from support.sandbox import PRODUCT, is_running, memory_cap, read_pids

STUBBORN = "trap '' TERM; sleep 300 & echo $! $$ > pids; "


def test_20_mb_pass_through_cat(box):
    box.pipeline("cat", "cat")
    task = b"0123456789 abcdefgh\n" * 1_000_000
    assert box.run("context", stdin=task).raw == task


def test_a_step_need_not_read_its_input(box):
    box.pipeline("echo done")
    assert box.run("context", stdin=b"x" * 5_000_000).out == "done\n"


@pytest.mark.parametrize("locale", [{}, {"LANG": "C", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}])
def test_any_bytes_pass_between_steps(box, locale):
    box.pipeline(box.script("odd", r"cat; printf '\377\0\r\n\r'"), "cat")
    assert box.run("context", "né là", env=locale).raw == "né là".encode() + b"\xff\0\r\n\r"


def test_of_a_flood_on_stderr_the_tail_is_shown_on_failure_or_with_v(box):
    flood = "head -c 50000000 /dev/zero | tr '\\0' x >&2; echo last words >&2; cat"
    box.pipeline(box.script("loud", flood))
    assert "last words" not in box.run("context", "a task").err
    assert "last words" in box.run("context", "-v", "a task").err
    box.pipeline(box.script("loud", flood + "; exit 7"))
    failed = box.run("context", "a task", code=1, preexec_fn=memory_cap)
    assert "exited with code 7" in failed.err and "last words" in failed.err and len(failed.err) < 5000


def test_endless_output_is_refused_at_the_limit(box):
    box.pipeline("yes")
    assert "32 MiB" in box.run("context", "a task", code=1, preexec_fn=memory_cap).err


@pytest.mark.parametrize("rest", ["wait", "exec >&- 2>&- <&-; wait"])
def test_nothing_survives_a_timeout(box, rest):
    box.pipeline({"command": box.script("slow", rest.replace("wait", STUBBORN + "wait")), "timeout": 1.5})
    assert "timed out after 1.5s" in box.run("context", stdin=b"x" * 1_000_000, code=1).err
    assert not any(map(is_running, read_pids(box.root / "pids")))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_nothing_survives_a_signal(box, number):
    box.pipeline(box.script("slow", STUBBORN + "wait"))
    process = box.spawn("context", "a task")
    pids = read_pids(box.root / "pids")
    process.send_signal(number)
    assert number.name in process.communicate()[1].decode()
    assert process.returncode == 128 + number
    assert not any(map(is_running, pids))


def test_a_background_child_on_the_pipe_is_no_timeout(box):
    box.pipeline({"command": box.script("leaves", "sleep 300 & echo $! > pids; cat"), "timeout": 0.9})
    done = box.run("context", "a task")
    assert done.out == "a task" and "background process" in done.err
    assert not any(map(is_running, read_pids(box.root / "pids")))


def test_process_substitution_loses_no_line(box):
    box.pipeline(box.script("sorted", "exec > >(sleep 0.2; sort -n); seq 5000 -1 1"))
    assert box.run("context", "a task").out.split() == [str(n) for n in range(1, 5001)]


def test_a_step_cannot_take_the_terminal(box):
    box.pipeline(box.script("asks", "stty -echo < /dev/tty || exit 9"))
    terminal = box.terminal("context", "a task")
    terminal.expect("exited with code 9")
    assert terminal.getecho()
    terminal.expect(pexpect.EOF)


def test_a_closed_stdout_ends_quietly(box):
    box.pipeline("seq 500000")
    process = box.spawn("context", "-q", "a task")
    head = subprocess.run(["head", "-1"], stdin=process.stdout, capture_output=True)
    process.stdout.close()
    assert (head.stdout, process.stderr.read(), process.wait()) == (b"1\n", b"", 141)


@pytest.mark.parametrize(
    "content, mode, words",
    [
        (None, 0, "command not found: ./step"),
        ("folder", 0, "is a folder"),
        (b"#!/bin/sh\ncat\n", 0o644, "chmod +x ./step"),
        (b"cat\n", 0o755, "no shebang"),
        (b"#!/bin/sh\r\ncat\r\n", 0o755, "CRLF"),
        (b"#!/usr/bin/env sh\r\ncat\r\n", 0o755, "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\ncat\n", 0o755, "BOM"),
        (b"#!/no/such/shell\n", 0o755, "missing interpreter /no/such/shell"),
        (b"#!/usr/bin/env no-such-shell\n", 0o755, "missing interpreter no-such-shell"),
    ],
)
def test_a_script_that_cannot_run_gets_one_line_with_the_cause(box, content, mode, words):
    if content == "folder":
        (box.root / "step").mkdir()
    elif content:
        box.write("step", content, mode)
    box.pipeline("./step")
    [line] = box.run("context", "-q", "a task", code=1).err.splitlines()
    assert words in line
    assert words in box.run("check", code=2).err


def test_a_death_by_signal_names_it(box):
    box.pipeline(box.script("dies", "kill -SEGV $$"))
    assert "killed by SIGSEGV" in box.run("context", "a task", code=1).err


def test_steps_run_in_the_root_with_six_variables(box):
    names = "PIPELINE_NAME PIPELINE_STEP PIPELINE_STEP_INDEX PIPELINE_TOTAL_STEPS OCTOMIND_ROLE OCTOMIND_WORKING_DIR"
    box.pipeline("cat", {"name": "show", "command": box.script("show", f"printenv {names}; pwd")})
    box.commit(files={"sub/file": ""})
    output = box.run("context", "a task", cwd=box.root / "sub").out
    assert output.split() == ["p", "show", "2", "2", "developer", str(box.root), str(box.root)]


def test_commands_are_split_but_no_shell_runs(box):
    box.script("my script", "echo spaced")
    box.pipeline("./my script", r"printf '%s|' 'a b' $HOME * '>' it\'s")
    assert box.run("context", "a task").out == "a b|$HOME|*|>|it's|"


def test_a_failure_shows_what_was_said_on_both_streams(box):
    box.pipeline(box.script("lint", "echo a.py:3 is wrong; echo a mere warning >&2; exit 1"))
    done = box.run("context", "a task", code=1)
    assert "a.py:3 is wrong" in done.err and "a mere warning" in done.err and done.out == ""


def test_a_signal_in_the_middle_of_a_start_leaves_nothing(box):
    interrupt = "started = P.__init__; P.__init__ = lambda *a, **k: (started(*a, **k), os.kill(os.getpid(), 15))[0]"
    box.pipeline("sleep 300")
    box.command = [
        sys.executable,
        "-c",
        f"import os, octomind; from subprocess import Popen as P; {interrupt}; exit(octomind.main())",
    ]
    box.run("context", "a task", env={"PYTHONPATH": str(PRODUCT.parent)}, code=143)
    assert not box.end_leftovers()


def test_non_blocking_pipes_lose_nothing(box):
    def unblock():
        os.set_blocking(0, False)
        os.set_blocking(1, False)

    box.pipeline("cat")
    assert len(box.run("context", stdin=b"x" * 3_000_000, preexec_fn=unblock).raw) == 3_000_000
