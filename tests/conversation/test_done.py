"""Finishing in the reply that does the work."""

import json
import shutil
import sys

import pytest

from support.wire import call, together

pytestmark = pytest.mark.usefixtures("stands_by")

ALLOW = "--allow", "edit,shell"
EDIT = call("edit", path="calc.py", old="max", new="sum")
TEST = call("shell", command="grep -q sum calc.py")
DONE = call("done", answer="I made total add up.")
CUT_OFF = "Error: a pipe was cut off by its reader, so what follows it may not have run"


@pytest.fixture(autouse=True)
def project(box):
    box.commit(files={"calc.py": "def total(items):\n    return max(items)\n"})


def offered(server):
    return [tool["function"]["name"] for tool in server.requests[-1]["tools"]]


def test_one_call_edits_tests_and_answers_and_the_session_resumes(box, server, protocol):
    server.script = [together(EDIT, TEST, DONE), "Still here."]
    done = box.run("run", "-n", "s", *ALLOW, "fix the total")
    assert len(server.requests) == 1
    assert done.out == "I made total add up.\n"
    assert "\nChanged: calc.py\nRan: grep -q sum calc.py (succeeded)\n" in done.err
    assert box.run("run", "-r", "s", *ALLOW, "and now?").out == "Still here.\n"
    assert "I made total add up." in server.sent()


def test_the_answer_is_an_event_like_any_other(box, server):
    server.script = [together(EDIT, DONE)]
    events = box.events("run", *ALLOW, "fix the total")
    assert [event["text"] for event in events if event["type"] in ("text", "result")] == ["I made total add up."] * 2


def test_the_closing_lines_say_when_nothing_ran(box, server):
    server.script = [together(TEST, EDIT), together(DONE)]
    assert "\nRan: no command after the last edit\n" in box.run("run", *ALLOW, "fix the total").err


@pytest.mark.parametrize(
    "calls, allow",
    [
        ((TEST, DONE), "edit,shell"),
        ((DONE, TEST), "edit,shell"),
        ((EDIT, TEST, DONE), "edit"),
        ((call("done"),), "edit"),
    ],
    ids=["failed", "failed later", "refused", "no answer"],
)
def test_after_a_failed_call_the_model_gets_the_results_and_goes_on(box, server, protocol, calls, allow):
    server.script = [together(*calls), "On second thought."]
    assert box.run("run", "--allow", allow, "fix the total").out == "On second thought.\n"


def test_the_check_runs_and_its_failure_goes_back(box, server, protocol):
    wrong = call("edit", path="calc.py", old="max", new="min")
    right = call("edit", path="calc.py", old="min", new="sum")
    server.script = [together(wrong, call("done", answer="First.")), together(right, DONE)]
    last = box.events("fix", *ALLOW, "grep -q sum calc.py")[-1]
    assert last["verified"] is True
    assert last["text"] == "I made total add up."
    assert "The check failed" in server.sent(1)


def test_the_advice_on_finishing_comes_only_where_files_can_change(box, server):
    box.run("run", *ALLOW, "a task")
    assert offered(server) == ["read", "search", "edit", "shell", "done"]
    assert "never that tests passed" in server.requests[-1]["messages"][0]["content"]
    box.run("run", "a task")
    assert offered(server) == ["read", "search", "done"] and "never that tests passed" not in server.sent()


def test_a_list_of_tools_is_offered_as_it_is(box, server, bare):
    bare({"tools": ["find", "edit"]})
    box.run("run", *ALLOW, "a task")
    assert offered(server) == ["find", "edit"]


def test_a_pipeline_named_done_stays_the_users(box, server):
    box.config(pipelines=[{"name": "done", "tool": True, "steps": [{"command": "echo ticked off"}]}])
    server.script = [call("done"), "Finished."]
    assert box.run("run", "--allow", "shell", "a task").out == "Finished.\n"
    assert "ticked off" in server.sent()
    assert "never that tests passed" not in server.sent()


@pytest.mark.parametrize(
    "command, result",
    [
        ("(echo out; exit 3) | tail -5", "Error: the command exited with code 3\nout"),
        ("(cd . && false | tail) && echo next", "Error: the command exited with code 1"),
        ("false | cat || echo handled", "handled\n"),
        ("seq 900000 | head -2", "1\n2\n"),
        ("(cd . && seq 900000 | head -1)", "1\n"),
        ("set -euo pipefail; seq 900000 | head -1;", "1\n"),
        ("seq 900000 | head -1 && echo next", f"{CUT_OFF}\n1"),
        ("set -euo pipefail; seq 900000 | head -1; echo next", f"{CUT_OFF}\n1"),
        ("seq 900000 | head -1 || exit; echo next", f"{CUT_OFF}\n1"),
        ("false | head -1 || true; echo next", "next\n"),
        ("(cd . && false | head -1)", "Error: the command exited with code 1"),
        ("false | head -1 && echo next", "Error: the command exited with code 1"),
    ],
)
def test_a_failure_before_a_pipe_counts_but_being_cut_off_does_not(use, command, result):
    assert use("shell", command=command) == result


def test_without_bash_a_pipe_is_never_taken_for_a_success(box, use):
    (box.folder / "bin").mkdir()
    for program in "git", "cat":
        (box.folder / "bin" / program).symlink_to(shutil.which(program))
    box.env["PATH"] = str(box.folder / "bin")
    assert use("shell", command=f"{sys.executable} -c 'exit(1)' | cat").startswith("Error: ")


def test_the_fixed_part_of_a_request_is_under_600_tokens(box, server, bare):
    box.run("run", *ALLOW, "--verify", "true", "a task")
    assert len(json.dumps(server.requests[0])) / 4 < 600
