"""A role's after_edit, before_command and after_run, and what is checked after edits with no config."""

import json

import pytest

from support.calc import ALLOW, edit, shell
from support.server import fail
from support.wire import call, together

DONE = call("done", answer="Done.")


@pytest.fixture
def scripts(box, calc):
    def configure(**lines):
        pipelines = [
            {"name": key, "steps": [{"command": ["sh", "-c", line]} for line in value.split("\n")]}
            for key, value in lines.items()
        ]
        box.config(roles=[{"name": "developer", "pipeline": "", **{key: key for key in lines}}], pipelines=pipelines)

    return configure


def results(server):
    return [message["content"] for message in server.requests[-1]["messages"] if message["role"] == "tool"]


def test_after_edit_runs_once_between_the_edits_and_the_commands(box, server, scripts):
    scripts(after_edit='xargs sed -i s/sum/SUM/\ncat "$OCTOMIND_CHANGED" >> ../seen')
    server.script = [together(edit("max", "sum"), edit("", "a = sum\n", "b.py"), shell("cat b.py")), "Done."]
    assert "[Pipeline: after_edit]" in box.run("run", *ALLOW, "a task").err
    assert (box.folder / "seen").read_text() == "b.py\ncalc.py\n"
    assert "-    return sum(items)\n+    return SUM(items)" in results(server)[1]
    assert results(server)[2] == "a = SUM\n"
    box.run("undo")
    assert box.git("status", "--short") == b" M mine\n?? octomind.toml\n"


@pytest.mark.parametrize("next_reply, code", [(together(edit("bad", "sum"), DONE), 0), (DONE, 4)])
def test_a_failure_of_after_edit_holds_back_done(box, server, scripts, next_reply, code):
    scripts(after_edit="! xargs grep -n bad")
    server.script = [together(edit("max", "bad"), DONE), next_reply]
    box.run("run", *ALLOW, "a task", code=code)
    assert "2:    return bad(items)" in results(server)[0] and "not done" in results(server)[1]


@pytest.mark.parametrize("flags", [[], ["--verify", "true"]])
@pytest.mark.parametrize(
    "later, code", [(edit("", "a", "b.py"), 4), (shell("ls"), 4), (shell("sed -i s/bad/sum/ *.py"), 0)]
)
def test_such_a_failure_stands_until_that_file_passes(box, server, scripts, flags, later, code):
    scripts(after_edit="! xargs grep -n bad")
    server.script = [edit("max", "bad"), later, DONE]
    box.run("run", *ALLOW, *flags, "a task", code=code)


def test_a_check_gets_the_paths_in_a_file_too(box, server, scripts):
    scripts(verify='true\ngrep -x calc.py "$OCTOMIND_CHANGED"')
    server.script = [edit("max", "sum"), "Done."]
    box.run("run", *ALLOW, "a task")


def test_before_command_refuses_with_its_output(box, server, scripts):
    scripts(before_command="! grep sudo\nif grep -q push; then echo Open a pull request.; exit 1; fi")
    server.script = [together(shell("touch push"), shell("echo fine")), "Done."]
    box.run("run", *ALLOW, "a task", code=(0, 4))
    assert "Open a pull request." in results(server)[0] and results(server)[1] == "fine\n"
    assert not (box.root / "push").exists()


@pytest.mark.parametrize("reply, code", [("Done.", 0), (fail(401, "no"), 3)])
def test_after_run_gets_the_last_event(box, server, scripts, reply, code):
    scripts(after_run="cat >> ../events")
    server.script = [edit("max", "sum"), reply]
    last = box.events("run", *ALLOW, "a task", code=code)[-1]
    assert json.loads((box.folder / "events").read_text()) == last
    assert last["changed"] == ["calc.py"]


@pytest.mark.parametrize("reply, code", [("Done.", 1), (fail(401, "no"), 3)])
def test_a_failure_of_after_run_turns_only_exit_0_into_1(box, server, scripts, reply, code):
    scripts(after_run="echo cannot post; exit 7")
    server.script = [reply]
    assert "cannot post" in box.run("run", "a task", code=code).err
    assert box.events("sessions")[0]["exit_code"] == code


def test_after_run_ends_each_interactive_turn(box, server, scripts):
    scripts(after_run="cat >> ../events")
    terminal = box.terminal("run")
    for text in "one", "two", "/exit":
        terminal.expect_exact("> ")
        terminal.sendline(text)
    terminal.read()
    assert (box.folder / "events").read_text().count("\n") == 2


def test_a_script_that_cannot_start_costs_no_call(box, server):
    pipelines = [{"name": "p", "steps": [{"command": "./gone.sh"}]}]
    box.config(roles=[{"name": "developer", "after_run": "p"}], pipelines=pipelines)
    assert "gone.sh" in box.run("run", "a task", code=2).err
    assert not server.requests


@pytest.mark.parametrize(
    "name, text", [("a.py", "\nx = [1]"), ("a.json", '{\n"x": [1]}'), ("a.toml", "\nx = [1]\ny = 2")]
)
def test_an_edit_that_breaks_the_syntax_has_failed(box, server, bare, name, text):
    box.write(name, text)
    server.script = [
        together(edit("[1]", "[1)", name), shell("touch ran"), DONE),
        together(edit("1)", "2]", name), DONE),
    ]
    box.run("run", *ALLOW, "a task")
    assert "can no longer be parsed" in results(server)[0] and "line 2" in results(server)[0]
    assert not (box.root / "ran").exists()


@pytest.mark.parametrize("text, edits", [("x = 1", [("x = ", "x = ["), ("1", "1]")]), ("print 1", [("1", "2")])])
def test_only_the_end_counts_and_only_for_a_file_that_parsed(box, server, bare, text, edits):
    box.write("a.py", text)
    server.script = [together(*(edit(old, new, "a.py") for old, new in edits), DONE)]
    box.run("run", *ALLOW, "a task")
    assert len(server.requests) == 1


def test_no_command_runs_after_a_failed_edit(box, server, calc):
    server.script = [together(edit("gone", "x"), edit("max", "sum"), shell("touch ran")), "Done."]
    box.run("run", *ALLOW, "a task", code=(0, 4))
    assert "not run" in results(server)[2] and "calls run in order" in server.sent()
    assert not (box.root / "ran").exists()


def test_each_new_task_gets_its_context_once(box, server):
    box.commit(files={"login.py": "def login(user):\n    return user\n", "src/timeout.ts": "const wait = 30\n"})
    for task in "fix the login", "why did you do that?", "now look at @src/timeout.ts", "rename `login`":
        box.run("run", "-n", "s", task)
    texts = [message["content"] for message in server.requests[-1]["messages"] if message["role"] == "user"]
    assert texts[1] == "why did you do that?"
    assert "const wait = 30" in texts[2]
    assert "login.py:1-2" in texts[3]
    assert server.sent().count("def login") == 1


def test_a_refused_command_has_not_run_and_has_not_failed(box, server, scripts):
    scripts(before_command="false")
    server.script = [edit("max", "sum"), shell("git push"), "Done."]
    assert "Ran: no command after the last edit" in box.run("run", *ALLOW, "a task").err


def test_after_edit_also_runs_for_what_a_command_changes(box, server, scripts):
    scripts(after_edit="xargs sed -i s/sum/SUM/")
    server.script = [shell("sed -i s/max/sum/ calc.py"), "Done."]
    box.run("run", *ALLOW, "a task")
    assert "+    return SUM(items)" in results(server)[0]


def test_no_process_gets_the_key_once_the_model_has_acted(box, server, calc):
    step = {"command": ["sh", "-c", 'echo "key=${MOCK_API_KEY:+yes}" >> ../keys; cat']}
    roles = [{"name": "developer", "pipeline": "p", "after_run": "p"}]
    box.config(roles=roles, pipelines=[{"name": "p", "steps": [step]}])
    server.script = [edit("max", "min"), "Done."]
    box.run("run", *ALLOW, "--verify", "false", "a task", code=5)
    assert (box.folder / "keys").read_text().split() == ["key=yes", "key=", "key="]
