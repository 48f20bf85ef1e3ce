"""A workflow with roles among its steps is the whole job."""

import json
import re
import shlex

import pytest

from support.calc import CHECK, edit
from support.sandbox import wait_until
from support.server import fail
from support.trees import tree
from support.wire import call, together

pytestmark = pytest.mark.usefixtures("calc")
RUN = "run", "--allow", "edit", "issue"
TASK = "the total is wrong"
TEST = "tests/test_calc.py"
TESTER = {"role": "tester", "task": "Write one failing test.", "verify": f"! {CHECK}"}
FIXER = {"role": "developer", "verify": CHECK}


def done(answer, *calls):
    return together(*calls, call("done", answer=answer))


WRITES_TEST = done("I wrote a test.", edit("== 5", "== 5 and total([]) == 0", TEST))
FIXES = done("I used sum.", edit("max", "sum"))


def workflow(box, *steps, roles=(), **more):
    tester = {"name": "tester", "protect": ["calc.py", "!tests/"], "model": "mock:small"}
    reviewer = {"name": "reviewer", "tools": ["read"], "system": "Review it."}
    roles = [{"name": "issue", "workflow": "ship"}, tester, reviewer, *roles]
    box.config(roles=roles, workflows=[{"name": "ship", "steps": list(steps)}], **more)


def first_message(server, request):
    return server.requests[request]["messages"][1]["content"]


def test_each_role_starts_afresh_and_the_whole_is_one_run(box, server):
    workflow(box, TESTER, FIXER, {"command": "tee ../last"})
    before = tree(box.root)
    server.script = [WRITES_TEST, FIXES]
    result = box.run(*RUN, TASK)
    assert result.out == "I used sum.\n" and [body["model"] for body in server.requests] == ["small", "m"]
    assert first_message(server, 0).startswith(f"Write one failing test.\n\n{TASK}\n")
    assert first_message(server, 1).startswith(f"{TASK}\n\n=== Answer of tester ===\nI wrote a test.\n")
    assert (
        first_message(server, 1).count("=== Code ===") == 1 and "=== Code ===" not in (box.folder / "last").read_text()
    )
    assert re.search(r"Step 2/3: developer \.+ [\d.]+s ✓", result.err) and "\n  tester: 1 call, 100 in" in result.err
    assert [(one["calls"], one["verified"]) for one in box.events("sessions")] == [(2, True)]
    box.run("undo")
    assert tree(box.root) == before


def test_the_next_role_is_shown_a_test_that_the_last_one_added(box, server):
    workflow(box, {"role": "tester"}, FIXER)
    server.script = [done("Written.", edit("", "def test_wombat():\n    pass\n", "tests/test_new.py")), FIXES]
    box.run(*RUN, TASK)
    assert "def test_wombat" in first_message(server, 1)


def test_the_command_that_resumes_has_the_config_that_was_named(box, server):
    workflow(box, TESTER, FIXER)
    (box.root / "octomind.toml").rename(box.root / "my flow.toml")
    server.script = [WRITES_TEST, fail(401, "no"), FIXES]
    error = box.run(*RUN, "--config", "my flow.toml", TASK, code=3).err
    box.run(*shlex.split(re.search("To go on: python octomind.py (.*)", error)[1]))
    assert len(server.requests) == 3


def test_the_users_task_weighs_more_than_the_steps_in_finding_the_code(box, server, stands_by):
    box.commit(files={"reviewer.py": "def objected_reviewer():\n    return 'whatever a reviewer objected to'\n"})
    workflow(box, {"role": "developer", "task": "Fix whatever a reviewer has objected to."})
    box.run(*RUN, "total of items")
    assert "return max(items)" in first_message(server, 0)


def test_check_shows_the_plan(box):
    workflow(box, TESTER, FIXER)
    assert f"1. tester: role tester, verified by `! {CHECK}`: Write one failing test.\n" in box.run("check").out


def test_the_fixer_cannot_weaken_the_testers_test(box, server):
    workflow(box, TESTER, FIXER, {"command": "touch ../committed"})
    server.script = [WRITES_TEST, done("Fixed.", edit("== 5 and total([]) == 0", "== 3", TEST)), "No."]
    assert 'step "developer"' in box.run(*RUN, TASK, code=5).err
    assert "total([]) == 0" in (box.root / TEST).read_text() and not (box.folder / "committed").exists()


@pytest.mark.parametrize(
    "flags, told", [([], "not allowed without"), (["--allow", "edit", "--protect", TEST], "protected")]
)
def test_a_step_gets_no_more_than_the_run(box, server, flags, told):
    workflow(box, TESTER)
    server.script = [WRITES_TEST, "No."]
    box.run("run", *flags, "issue", TASK, code=4)
    assert told in server.sent()


def test_the_runs_check_judges_the_end(box, server):
    workflow(box, FIXER)
    server.script = [FIXES]
    assert box.events(*RUN, "--verify", "false", TASK, code=5)[-1]["verified"] is False
    assert len(server.requests) == 1


def test_a_reviewer_sends_the_work_back_and_only_its_latest_answer_counts(box, server):
    loop = {"type": "loop", "exit_pattern": "APPROVED", "substeps": [FIXER, {"role": "reviewer"}]}
    workflow(box, loop)
    server.script = [FIXES, "Name it better.", done("Renamed.", edit("sum(items)", "sum(list(items))")), "APPROVED"]
    assert box.run(*RUN, f"{TASK}, and must get APPROVED").out == "APPROVED\n"
    assert "=== Answer of reviewer ===\nName it better." in first_message(server, 2)


@pytest.mark.parametrize("chosen, code", [({}, 1), ({"on_exhausted": "warn"}, 0)])
def test_work_that_no_reviewer_has_approved_goes_no_further(box, server, chosen, code):
    loop = {"type": "loop", "exit_pattern": "APPROVED", "max_iterations": 1, "substeps": [FIXER, {"role": "reviewer"}]}
    workflow(box, loop | chosen, {"command": "tee ../shipped"})
    server.script = [FIXES, "It is wrong."]
    assert box.events(*RUN, TASK, code=code)[-1]["verified"] is (code == 0)
    assert (box.folder / "shipped").exists() == (code == 0)


def test_a_role_may_stand_in_a_branch_or_a_lane(box, server):
    branch = {"type": "conditional", "role": "reviewer", "condition_pattern": "BUG", "on_match": [FIXER]}
    workflow(box, branch, {"type": "parallel", "parallel_layers": ["reviewer", "reviewer"]}, {"command": "tee ../last"})
    server.script = ["BUG", FIXES, "Fine."]
    box.run(*RUN, TASK)
    last = (box.folder / "last").read_text()
    assert (last.count(TASK), last.count("I used sum."), last.count("Fine.")) == (1, 1, 2)


def test_a_role_has_its_schema_and_its_scripts(box, server):
    role = {"name": "triage", "schema": {"type": "object"}, "tools": False, "after_run": "note"}
    workflow(box, {"role": "triage"}, roles=[role], pipelines=[{"name": "note", "steps": [{"command": "tee ../note"}]}])
    server.script = ["not JSON", '```json\n{"a": 1}\n```']
    assert box.run(*RUN, TASK).out == '{"a": 1}\n' == json.loads((box.folder / "note").read_text())["text"] + "\n"


@pytest.mark.parametrize(
    "step, words",
    [
        ({"role": "issue"}, "runs the role itself"),
        ({"role": "testr"}, 'did you mean "tester"'),
        ({"command": "true", "task": "a"}, "only a step with a role"),
        ({"role": "tester", "layer": "task_refiner"}, "one command, layer or role"),
    ],
)
def test_a_mistake_is_a_config_error(box, step, words):
    workflow(box, step)
    assert words in box.run("check", code=2).err


def items(box, jobs):
    box.commit(files={f"old/{name} 1.txt": "old\n" for name in "abc"})
    check = f': {"long " * 200}; grep -q new "$OCTOMIND_ITEM" || ! echo "{"noise " * 99}\nthe cause{" is this" * 20}"'
    convert = {"role": "developer", "task": "Convert it.", "verify": check}
    each = {"type": "foreach", "parse_pattern": "^old/.*", "jobs": jobs, "substeps": [convert]}
    workflow(box, {"command": "git ls-files old"}, each)


def converter(bad=""):
    def reply(handler):
        path = re.search(r"old/. 1\.txt", handler.body["messages"][1]["content"])[0]
        is_first = len(handler.body["messages"]) == 2
        handler.say(done("Ok.", edit("old", "bad" if path == bad else "new", path)) if is_first else "No.")

    return reply


def contents(box):
    return [(box.root / f"old/{name} 1.txt").read_text().strip() for name in "abc"]


@pytest.mark.parametrize("jobs", [1, 3])
def test_an_item_that_fails_is_taken_back_and_a_resume_does_only_that(box, server, jobs):
    items(box, jobs)
    server.script = [converter("old/b 1.txt")]
    error = box.run(*RUN, "-n", "s", TASK, code=5).err
    assert ": the cause is" in error.partition("1 item of step")[2]
    assert "\n  old/b 1.txt: " in error.replace("    ", "")
    assert re.search(r"Step 2/2: .* ✗", error) and "run --allow edit -r s" in error
    assert contents(box) == ["new", "old", "new"] and TASK in first_message(server, 0)
    server.requests.clear()
    server.script = [converter()]
    box.run("run", "--allow", "edit", "-r", "s")
    assert contents(box) == ["new"] * 3 and len(server.requests) == 1
    box.run("undo")
    assert contents(box) == ["old"] * 3


def test_a_refused_key_stops_all_items(box, server):
    items(box, 1)
    server.script = [fail(401, "no")]
    box.run(*RUN, TASK, code=3)
    assert len(server.requests) == 1


def killed_in_the_fixer(box, server):
    workflow(box, TESTER, FIXER)
    gut = edit("== 5 and total([]) == 0", "== 3", TEST)
    server.script = [WRITES_TEST, gut, lambda handler: handler.server.closing.wait()]
    with box.spawn(*RUN, "-n", "s", TASK) as process:
        wait_until(lambda: len(server.requests) == 3)
        process.kill()
    server.requests.clear()


def test_a_killed_workflow_resumes_at_its_step_and_still_knows_the_testers_test(box, server):
    killed_in_the_fixer(box, server)
    server.script = ["Done."]
    box.run("run", "--allow", "edit", "-r", "s", code=5)
    assert "Answer of tester" in first_message(server, 0) and "total([]) == 0" in (box.root / TEST).read_text()
    server.script = [FIXES]
    assert box.run("run", "--allow", "edit", "-r", "s").out == "I used sum.\n"


def test_a_workflow_that_has_changed_is_not_resumed(box, server):
    killed_in_the_fixer(box, server)
    workflow(box, FIXER)
    assert "has changed" in box.run("run", "--allow", "edit", "-r", "s", code=2).err


def test_one_budget_covers_all_steps(box, server):
    workflow(box, TESTER, FIXER)
    server.script = [WRITES_TEST, FIXES]
    assert "max_session_tokens" in box.run(*RUN, "--max-session-tokens", "50", TASK, code=4).err
    assert len(server.requests) == 1


def test_layers_and_commands_work_beside_roles(box, server):
    each = {"type": "foreach", "parse_pattern": "^- (.*)", "substeps": [{"command": "rev"}]}
    workflow(box, {"layer": "plan"}, each, FIXER, layers=[{"name": "plan", "system_prompt": "Plan it."}])
    server.script = ["- mus esu", FIXES]
    box.run(*RUN, TASK)
    assert "return max(items)" in first_message(server, 0)
    assert first_message(server, 1).startswith(f"{TASK}\n\nuse sum")


def test_a_steps_after_run_can_stop_the_workflow(box, server):
    gate = {"name": "gate", "steps": [{"command": "grep -q never"}]}
    workflow(box, {"role": "gated"}, FIXER, roles=[{"name": "gated", "after_run": "gate"}], pipelines=[gate])
    server.script = [FIXES]
    assert 'step "gated": after_run' in box.run(*RUN, TASK, code=1).err and len(server.requests) == 1
