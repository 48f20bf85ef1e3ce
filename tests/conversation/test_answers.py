"""Answers that a script can rely on."""

import json

import pytest

from support.server import fail
from support.wire import Say, call, together

SCHEMA = {"type": "object", "properties": {"lines": {"items": {"type": "integer"}}}, "required": ["lines"]}
GOOD = '{"lines": [1]}'


@pytest.fixture
def flags(box):
    return "--schema", box.write("schema.json", "\ufeff" + json.dumps(SCHEMA))


def test_a_mismatch_goes_back_with_its_place_and_the_fence_is_stripped(box, server, protocol, flags):
    server.script = ["Sure!", '{"lines": [1, "two"]}', f"Here:\n```json\n{GOOD}\n```"]
    done = box.run("run", *flags, "a task")
    assert done.out == GOOD + "\n"
    assert "$.lines[1] must be of type integer" in server.sent()
    assert "$.lines[1] must be of type integer" in done.err


def test_an_answer_that_never_fits_is_exit_5_with_nothing_on_stdout(box, server, flags):
    server.script = ['{"lines": NaN}']
    assert box.run("run", *flags, "--max-fix-rounds", "1", "a task", code=5).out == ""
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "protocol, tools, key",
    [("messages", True, "output_config"), ("responses", True, "text"), ("chat/completions", False, "response_format")],
)
def test_structured_output_is_asked_for_and_dropped_if_refused(box, server, bare, protocol, tools, key):
    bare({"tools": tools, "schema": SCHEMA})
    server.script = [fail(400, "this schema is not supported"), GOOD]
    assert box.run("run", "a task", env=server.env(protocol)).out == GOOD + "\n"
    assert [key in request for request in server.requests] == [True, False]


def test_it_is_not_asked_for_where_it_would_rule_tools_out(box, server, flags):
    server.script = [GOOD]
    box.run("run", *flags, "a task")
    assert "response_format" not in server.requests[0]


def test_a_layer_has_a_schema_too(box, server, flags):
    box.config(layers=[{"name": "task_refiner", "schema": "schema.json"}])
    server.script = ["{}", f"```\n{GOOD}\n```", "Done."]
    box.run("run", "a task")
    assert "$.lines is missing" in server.sent(1)
    assert server.requests[2]["messages"][-1]["content"].endswith(f"=== Refined Task ===\n{GOOD}\n")


@pytest.mark.parametrize("how", ["command", "script", "pipeline"])
def test_a_check_reads_the_answer_and_a_new_answer_is_a_change(box, server, how):
    short = 'test "$(wc -c < "$OCTOMIND_ANSWER")" -lt 10'
    box.script("inner.sh", short)
    script = box.script("outer.sh", "./inner.sh")
    if how == "pipeline":
        box.config(
            roles=[{"name": "developer", "verify": "v"}], pipelines=[{"name": "v", "steps": [{"command": script}]}]
        )
    verify = {"command": ["--verify", short], "script": ["--verify", script], "pipeline": []}[how]
    server.script = ["Far too long an answer.", "Still too long.", "Short."]
    assert box.run("run", *verify, "a task").out == "Short.\n"


def test_a_pipe_gets_only_the_final_answer_and_the_events_every_piece(box, server):
    server.script = [together(call("search", query="a"), text="Let me look."), Say("The answer.")] * 2
    assert box.run("run", "a task").out == "The answer.\n"
    assert "".join(e["text"] for e in box.events("run", "a task") if e["type"] == "text") == "Let me look.The answer."


def test_sessions_say_what_they_cost_and_how_they_ended(box, server):
    box.run("fix", "-n", "s", "--allow", "edit", "test -e gone", code=5)
    [line] = box.events("sessions")
    assert line | {"time": ""} == {
        **{"v": 1, "type": "session", "name": "s", "time": "", "task": "fix test -e gone", "model": "mock:m"},
        **{"calls": 1, "input_tokens": 100, "output_tokens": 10, "cached_tokens": 0, "cost": None},
        **{"verified": False, "exit_code": 5},
    }
    assert box.run("sessions").out.endswith("\tfix test -e gone  [110 tokens, not verified, exit 5]\n")


def test_a_cleared_session_is_still_the_most_recent(box, server):
    terminal = box.terminal("run", "-n", "s")
    for line in "a task", "/clear", "/exit":
        terminal.expect_exact("> ")
        terminal.sendline(line)
    terminal.wait()
    assert box.events("run", "--resume-recent", "go on")[-1]["session"] == "s"


def test_a_schema_is_dropped_if_the_option_that_carries_it_is_refused(box, server, flags):
    server.script = [fail(400, "output_config: Extra inputs are not permitted"), GOOD]
    box.run("run", *flags, "a task", env=server.env("messages"))
    assert ["output_config" in request for request in server.requests] == [True, False]
