"""--protect refuses edits, and what a command does to such a file is put back when the model stops."""

import pexpect
import pytest

from support.calc import ALLOW, CHECK, FIX, edit, outcome, shell
from support.trees import tree
from support.wire import together

pytestmark = pytest.mark.usefixtures("calc")
PROTECT = "--protect", "tests/"
GUT = edit("== 5", "== 3", "tests/test_calc.py")


@pytest.mark.parametrize("glob", ["tests", "tests/**", "./tests/*.py", "test_*.py", "{root}/tests"])
def test_edit_refuses_a_protected_file(box, server, glob):
    server.script = [GUT, "Done."]
    assert outcome(box, "fix", *ALLOW, "--protect", glob.format(root=box.root), CHECK, code=5) == ([], False)
    assert "the user has protected tests/test_calc.py" in server.sent()


def test_a_protected_path_is_read_from_the_users_folder(box, server):
    box.write("src/a")
    server.script = [GUT, "Done."]
    box.run("run", *ALLOW, "--protect", "../tests/**", "a task", cwd=box.root / "src", code=4)
    assert "has protected" in server.sent()


def test_the_last_glob_decides(box, server):
    server.script = [GUT, "Done."]
    box.run("run", *ALLOW, *PROTECT, "--protect", "!test_calc.py", "a task")


@pytest.mark.parametrize("cheat", ["echo > tests/test_calc.py", "rm -r tests", "ln -s ../calc.py tests/link"])
@pytest.mark.parametrize(
    "words, code", [(["fix", CHECK], 5), (["run", "a task"], 4), (["run", "a task", "--max-turns", "2"], 4)]
)
def test_what_a_command_does_to_one_is_put_back_when_the_model_stops(box, server, cheat, words, code):
    def look(handler):
        seen.append(tree(box.root))
        handler.say(shell("true"))

    before, seen = tree(box.root), []
    server.script = [shell(cheat), look, "Done."]
    assert "git apply" in box.run(*words, *ALLOW, *PROTECT, code=code).err
    assert seen[0] != before == tree(box.root)


def test_the_model_is_told_why_the_check_fails_after_that(box, server):
    server.script = [shell("echo > tests/test_calc.py"), "Done.", edit("max", "sum"), "Done."]
    box.run("run", *ALLOW, *PROTECT, "--verify", CHECK, "a task", code=4)
    assert "your changes there were put back" in server.sent(2)


def test_code_that_rewrites_one_fails_the_check(box, server):
    server.script = [edit("def total", "open('mine', 'w'); total = sum\ndef old"), "Done."]
    assert "rewrites mine" in box.run(*FIX, "--protect", "mine", CHECK, code=5).err
    assert (box.root / "mine").read_text() == "the user's own change"


def test_a_checks_own_report_may_lie_among_them(box, server):
    server.script = [edit("max", "sum"), "Fixed."]
    check = f"date +%N > tests/log; touch tests/*; {CHECK}"
    for _ in range(2):
        assert outcome(box, "run", *ALLOW, *PROTECT, "--verify", check, "a task") == (["calc.py"], True)
        box.git("checkout", "calc.py")
        server.requests.clear()


def test_a_failed_turn_takes_back_an_earlier_turns_pass(box, server):
    server.script = [edit("max", "sum"), "Done.", shell("echo \"open('tests/test_calc.py', 'w')\" >> calc.py"), "Done."]
    terminal = box.terminal("run", *ALLOW, *PROTECT, "--verify", CHECK)
    for line in "fix it", "tidy the test", "/exit":
        terminal.expect_exact("> ")
        terminal.sendline(line)
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 5


def test_a_resumed_session_keeps_its_check_and_its_globs_unless_new_ones_are_given(box, server, stands_by):
    box.run("fix", "-n", "s", "--allow", "edit", "--protect", "mine", CHECK, code=5)
    server.script = [*["x"] * len(server.requests), together(edit("own", "new", "mine"), GUT), "Done."]
    assert outcome(box, "run", "-r", "s", "--allow", "edit", "go on", cwd=box.root / "tests", code=5) == ([], False)
    assert "AssertionError" in server.requests[-1]["messages"][-1]["content"]
    box.run("run", "-r", "s", "--verify", "true", "go on")


def test_a_glob_that_matches_nothing_is_exit_2(box, server):
    assert '"test/" matches no file' in box.run(*FIX, "--protect", "test/", CHECK, code=2).err
    assert not server.requests


@pytest.mark.parametrize("command, code", [("ruff check -n calc.py", 0), ("python3 calc.py", 4)])
def test_a_configs_script_cannot_be_edited_but_its_argument_can(box, server, command, code):
    box.config(pipelines=[{"name": "lint", "steps": [{"command": command}]}])
    server.script = [edit("max", "sum"), "Done."]
    box.run("run", "--allow", "edit", "a task", code=code)
