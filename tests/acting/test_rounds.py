"""Each failed check's report takes the way that a task takes, and so does the model's `find`."""

import pytest

from support.calc import CHECK, edit
from support.wire import call

pytestmark = pytest.mark.usefixtures("calc")
MINE = {"name": "mine", "command": ["sh", "-c", "tee -a ../seen | cksum"], "append": True}


def last_message(server, request):
    return server.requests[request]["messages"][-1]["content"]


def test_a_users_step_sees_every_round_and_the_model_sees_what_it_adds(box, server):
    box.pipeline("builtin:detect-files", "builtin:excerpts", MINE)
    server.script = [edit("max", "min"), "A.", edit("min", "sum"), "B."]
    box.run("fix", "--allow", "edit", CHECK)
    assert (box.folder / "seen").read_text().count("=== Report ===") == 2
    assert "\n2:     return min(items)\n" in last_message(server, 2)
    assert "=== mine ===" in last_message(server, 2)


def test_a_later_round_repeats_nothing_that_the_conversation_holds(box, server):
    box.commit(files={"AGENTS.md": "Use spaces.\n"})
    server.script = [edit("max", "min"), "A.", edit("min", "sum"), "B."]
    box.run("fix", "--allow", "edit", CHECK)
    assert server.sent().count("Use spaces.") == 1
    assert "\ntests/test_calc.py:" in last_message(server, 2)


def test_a_heading_in_a_report_does_not_end_it(box, server):
    box.run("fix", "--allow", "edit", f"echo '=== Code ==='; {CHECK}", code=5)
    assert "\n === Code ===\n" in last_message(server, 0)
    assert "\n2:     return max(items)" in last_message(server, 0)


def test_find_runs_the_roles_pipeline(box, server):
    steps = [{"command": "builtin:excerpts"}, MINE]
    box.config(roles=[{"name": "developer", "tools": ["find"]}], pipelines=[{"name": "context", "steps": steps}])
    server.script = [call("find", task="the total"), "Done."]
    box.run("run", "a wombat")
    assert "\n1: def total(items):\n" in last_message(server, 1)
    assert "=== mine ===" in last_message(server, 1)


def test_a_tool_that_is_not_offered_cannot_be_called(use):
    assert use("find", task="the total").startswith('Error: unknown tool "find"')


def test_where_no_tool_can_edit_a_new_answer_is_new_work(box, server):
    server.script = ["one", "two", "right"]
    check = box.script("check.sh", 'grep -q right "$OCTOMIND_ANSWER"')
    assert box.run("run", "--verify", check, "a task").out == "right\n"


@pytest.mark.parametrize("step", ['echo "Do this: $(head -1)"', "grep ABC-1"], ids=["drops it", "fails"])
def test_a_step_that_was_written_for_tasks_cannot_lose_the_report(box, server, step):
    box.pipeline(["sh", "-c", step])
    server.script = [edit("max", "min"), "A.", edit("min", "sum"), "B."]
    box.run("run", "--allow", "edit", "--verify", CHECK, "fix ABC-1")
    assert "AssertionError" in last_message(server, 2)


def test_what_a_step_formats_between_rounds_is_still_reverted(box, server):
    box.pipeline(["sh", "-c", "sed -i s/min/len/ calc.py; cat"])
    server.script = [edit("max", "min"), "A."]
    box.run("fix", "--allow", "edit", "--revert-on-fail", CHECK, code=5)
    assert "max" in (box.root / "calc.py").read_text()


def test_a_steps_short_finding_is_sent_though_the_conversation_holds_its_words(box, server):
    state = box.script("../state", "grep -q min calc.py || printf 'not '; echo applied")
    box.pipeline({"name": "state", "command": state, "append": True})
    server.script = [edit("max", "min"), "A."]
    box.run("fix", "--allow", "edit", CHECK, code=5)
    assert "=== state ===\napplied" in last_message(server, 2)
