import re

import pexpect
import pytest

from support.server import fail
from support.wire import Say, call


def timeless(text):
    return re.sub(r"\d+\.\d\ds", "0.00s", text)


def test_a_log_gets_plain_lines(box):
    classify = {"name": "classify", "type": "conditional", "command": "echo BUG", "condition_pattern": "BUG"}
    box.pipeline(
        classify | {"on_match": box.script("deep-analysis.sh", "cat")}, {"name": "detect_files", "command": "./gone.sh"}
    )
    done = box.run("context", "a task", code=1)
    assert done.out == ""
    assert timeless(done.err) == (
        "[Pipeline: p]\n"
        "  Step 1/2: classify ............................ 0.00s ✓ (matched)\n"
        "    Branch: deep-analysis.sh .................... 0.00s ✓\n"
        "  Step 2/2: detect_files ........................ 0.00s ✗\n"
        f"    Error: command not found: ./gone.sh (looked for {box.root}/gone.sh)\n"
        "Cost: pipeline 0.00s, 0 tokens\n"
    )


def test_ascii_quiet_and_verbose(box):
    box.pipeline(box.script("s", "echo a note >&2; cat; echo"))
    assert "0.00s ok\n" in timeless(box.run("context", "a task", env={"PYTHONIOENCODING": "ascii"}).err)
    assert box.run("context", "-q", "a task").err == ""
    assert "    7 bytes in, 8 bytes out\n    stderr: a note\n" in box.run("context", "-v", "a tâsk").err


def test_the_cost_line(box, server):
    server.script = ["brief", call("search", query="q"), "done"]
    assert timeless(box.run("run", "--workflow", "refine", "a task").err).endswith(
        "Cost: pipeline 0.00s, 0 tokens | workflow 0.00s, 100 in + 10 out tokens"
        " | main model 0.00s, 200 in + 20 out tokens\n"
    )


def test_a_terminal_shows_the_running_step_in_colour(box):
    box.pipeline({"name": "slow", "command": box.script("s", "until [ -e go ]; do sleep 0.02; done; cat")})
    terminal = box.terminal("context", "a task")
    terminal.expect(r"\x1b\[36m  Step 1/1: slow \.+ 0\.[1-9]s")
    box.write("go")
    terminal.expect_exact("\x1b[32m✓")


@pytest.mark.parametrize("env", [{"NO_COLOR": "1"}, {"TERM": "dumb"}])
def test_no_escape_reaches_a_plain_terminal_not_even_from_a_step_or_a_model(box, server, env):
    box.pipeline(box.script("s", r"printf '\033]0;title\a'; printf '\033[2J' >&2"))
    hostile = "\x1b[31m\x9b\r"
    server.script = [Say(hostile, [("edit", {"path": hostile, "old": "", "new": hostile})]), fail(400, hostile)]
    for command in ["context"], ["run", "--allow", "edit"]:
        terminal = box.terminal(*command, "-v", "a task", env=env)
        terminal.expect(pexpect.EOF)
        assert not re.search("[\x1b\x9b\a]|\r(?!\n)", terminal.before) and r"\x1b" in terminal.before


def test_json_events(box, server):
    box.pipeline({"name": "s", "command": "cat"})
    server.script = [call("search", query="q"), "a\u2028b"]
    events = box.events("run", "a task")
    assert [event["type"] for event in events] == ["step", "usage", "tool", "tool_result", "text", "usage", "result"]
    assert events[0] == {"v": 1, "type": "step", "name": "s", "ok": True, "seconds": events[0]["seconds"]}
    assert events[-1] == {
        "v": 1,
        "type": "result",
        "text": "a\u2028b",
        "session": box.sessions()[0].stem,
        "changed": [],
        "verified": None,
    }
    assert box.events("context", stdin=b"odd \xff")[-1]["text"] == "odd \ufffd"


def test_a_failure_is_the_last_event(box):
    box.pipeline("false")
    step, error = box.events("context", "a task", code=1)
    assert not step["ok"] and error == {"v": 1, "type": "error", "message": "false exited with code 1", "exit_code": 1}
    assert box.events("context", "--nonsense", code=2)[0]["type"] == "error"
