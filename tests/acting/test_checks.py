"""Verified runs: --verify, `fix`, and pipelines as tools."""

import json
import sys

import pexpect
import pytest

from support.calc import ALLOW, CHECK, edit, outcome, shell
from support.server import fail
from support.wire import call, together

pytestmark = pytest.mark.usefixtures("calc")


def test_fixed_at_once(box, server):
    server.script = [edit("max", "sum"), "Fixed."]
    done = box.run("run", *ALLOW, "--verify", CHECK, "--verify", "[[ a{b,c} ]] && cd .", "fix the total")
    assert len(server.requests) == 2 and "\nChanged: calc.py\nCheck: passed\nCost: " in done.err


def test_fixed_in_round_two(box, server):
    server.script = [edit("max", "min"), "Fixed.", edit("min", "sum"), "Now it is."]
    assert outcome(box, "run", *ALLOW, "--verify", CHECK, "fix the total") == (["calc.py"], True)
    assert "AssertionError" in server.sent(2) and "AssertionError" not in server.sent(1)


def test_never_fixed_is_exit_5_and_can_be_resumed(box, server):
    box.config(max_fix_rounds=2)
    server.script = [
        edit("max", "min"),
        "A.",
        edit("min", "len"),
        "B.",
        edit("len", "any"),
        "C.",
        edit("any", "sum"),
        "D.",
    ]
    done = box.run("run", "-n", "s", *ALLOW, "--verify", CHECK, "fix the total", code=5)
    assert len(server.requests) == 6 and "max_fix_rounds (2)" in done.err and "AssertionError" in done.err
    last = box.events("run", "-r", "s", *ALLOW, "--verify", CHECK, "try sum")[-1]
    assert (last["session"], last["verified"]) == ("s", True)


@pytest.mark.parametrize("then", [[], [call("shell", command="touch calc.py")]], ids=["idle", "busy"])
def test_a_model_that_gives_up_is_not_asked_again(box, server, then):
    server.script = ["Done.", *then, "I could not fix this."]
    assert outcome(box, "run", *ALLOW, "--verify", CHECK, "fix the total", code=5) == ([], False)
    assert len(server.requests) == 2 + len(then)


@pytest.mark.parametrize("git", [True, False])
def test_changed_holds_what_the_shell_did_and_not_what_the_user_had(box, server, git):
    if not git:
        (box.root / ".git").rename(box.folder / "away")
    server.script = [call("shell", command="mv calc.py b.py; touch mine tests/*; echo A=1 > .env"), "Done."]
    assert outcome(box, "run", *ALLOW, "a task") == ([".env", "b.py", "calc.py"], None)


@pytest.mark.parametrize(
    "check, calls",
    [
        ("no-such-command -x", 0),
        ("true && ./gone.sh", 1),
        ("if then", 1),
        ("./gone.sh", 0),
        ("usr/bin/env", 0),
        ("env A=1 gone", 1),
        ("source gone && ls", 1),
    ],
)
def test_a_check_that_cannot_start_is_exit_2_and_not_the_models_to_fix(box, server, check, calls):
    assert "cannot start" in box.run("run", "--verify", check, "a task", code=2).err
    assert "cannot start" in box.run("fix", *ALLOW, check, code=2).err and len(server.requests) == calls


def test_a_check_that_times_out_has_failed_and_so_has_a_script_with_a_typo(box, server):
    box.config(shell_timeout_seconds=1)
    assert "timed out after 1s" in box.run("fix", *ALLOW, "sleep 300", code=5).err
    assert "ehco: command not found" in box.run("fix", *ALLOW, box.script("s", "ehco"), code=5).err


def test_fix_needs_no_model_if_the_command_passes_and_runs_nothing_if_it_could_not_edit(box):
    assert box.events("fix", "--allow", "edit", "true")[-1] == {
        **{"v": 1, "type": "result", "text": ""},
        **{"session": None, "changed": [], "verified": True},
    }
    assert "--allow edit" in box.run("fix", "touch ran", code=2).err and not (box.root / "ran").exists()
    assert "no model is set" in box.run("fix", "--allow", "edit", "false", code=2).err


def test_fix_starts_with_the_report_and_the_code_under_test(box, server):
    box.commit(
        files={f"other{n}.py": "def check():\n    raise AssertionError('most recent call')\n" for n in range(12)}
    )
    server.script = [edit("max", "sum"), "Fixed."]
    assert box.run("fix", "developer", "--allow", "edit", CHECK).out == "Fixed.\n"
    assert "--- calc.py (whole) ---\n1: def total(items):\n2:     return max(items)" in server.sent(0)
    assert "--- other" not in server.sent(0).partition("--- calc.py")[0]


def test_max_turns_on_the_command_line(box, server):
    server.script = [call("read", path="calc.py")]
    assert outcome(box, "fix", *ALLOW, "--max-turns", "2", CHECK, code=4) == ([], False) and len(server.requests) == 2


def test_a_pipeline_is_a_check_and_a_tool(box, server):
    steps = [{"command": ["sh", "-c", f"cat >> ../inputs; seq 99999 >&2; {CHECK}"]}]
    box.config(roles=[{"name": "developer", "verify": "t"}], pipelines=[{"name": "t", "tool": True, "steps": steps}])
    server.script = [call("t", input="$(touch x) "), edit("max", "sum"), call("t"), "Fixed."]
    done = box.run("run", "--allow", "edit", "fix the total")
    failed, _, passed = (message["content"] for message in server.requests[-1]["messages"] if message["role"] == "tool")
    assert "AssertionError" in failed and len(failed) < 12_000 and passed == "(passed, with no output)"
    assert (box.folder / "inputs").read_text() == "$(touch x) calc.py\n" and "400 in + 40 out tokens |" in done.err


def test_without_a_terminal_the_model_is_told_what_it_cannot_do(box, server, stands_by):
    box.run("run", "-n", "s", "a task")
    box.run("run", "-n", "s", "--allow", "edit", "go on")
    offered = [{tool["function"]["name"] for tool in body["tools"]} & {"edit", "shell"} for body in server.requests]
    assert offered == [set(), {"edit"}] and ["cannot edit" in server.sent(n) for n in (0, 1)] == [True, False]


def test_an_interactive_turn_is_checked_only_if_it_acted(box, server):
    server.script = ["An answer.", edit("max", "sum"), "Fixed."]
    terminal = box.terminal("run", *ALLOW, "--verify", "echo >> ../checks")
    for text in "a question", "fix it", "another question":
        terminal.expect_exact("> ")
        terminal.sendline(text)
        terminal.expect_exact("Cost:")
    terminal.sendline("/exit")
    terminal.expect(pexpect.EOF)
    assert (box.folder / "checks").read_text() == "\n"


def test_a_check_may_rewrite_its_own_log_and_a_pipeline_tool_may_do_the_fixing(box, server):
    box.config(pipelines=[{"name": "fmt", "tool": True, "steps": [{"command": "sed -i s/max/sum/ calc.py"}]}])
    box.write("tests/log", "from last time")
    server.script = [call("fmt"), ""]
    words = "fix", "--allow", "edit", "--protect", "../tests", f"date +%N > log; cd ..; {CHECK}"
    assert outcome(box, *words, cwd=box.root / "tests") == (["calc.py"], True)


def test_a_missing_input_of_the_check_is_the_models_to_fix(box, server):
    server.script = [call("shell", command="echo made > out.txt"), "Done."]
    assert outcome(box, "fix", *ALLOW, "true && wc -l < out.txt") == (["out.txt"], True)


def test_progress_in_ignored_files_earns_another_round(box, server):
    box.commit(files={".gitignore": "lib*\n"})
    server.script = [call("shell", command="touch lib1"), "Done.", call("shell", command="touch lib2"), "Done."]
    check = "for n in 1 2; do test -f lib$n || echo error: lib$n is missing; done; test -f lib2"
    assert outcome(box, "fix", *ALLOW, check) == ([], True)


@pytest.mark.parametrize("spoil", [edit("sum", "max"), shell("sed -i s/sum/max/ calc.py")], ids=["edit", "shell"])
def test_bytecode_of_the_same_size_and_second_is_not_taken_for_the_new_code(box, server, spoil):
    del box.env["PYTHONDONTWRITEBYTECODE"]
    next_second = f"{sys.executable} -c 'import time; time.sleep(1 - time.time() % 1)'"
    server.script = [
        together(shell(next_second), edit("max", "sum"), shell(f"{sys.executable} -Sc 'import calc'"), spoil),
        "Done.",
    ]
    box.run("run", *ALLOW, "--verify", CHECK, "a task", code=5)


def test_a_check_that_passes_may_say_that_something_is_missing(box):
    box.run("fix", *ALLOW, "true; ./optional.sh; true")


def test_a_moved_folder_is_changed_under_both_names(box, server):
    box.commit(files={"src/auth/a.py": "a"})
    server.script = [shell("sleep 2.1"), shell("git mv src/auth src/entry"), "Done."]
    assert outcome(box, "run", *ALLOW, "a task")[0] == ["src/auth/a.py", "src/entry/a.py"]


def test_a_check_may_print_any_amount(box, server):
    flood = "yes 'a line of a log that goes on and on and on' | head -c 50000000"
    box.run("fix", *ALLOW, f"{flood}; {flood}")
    box.run("fix", *ALLOW, f"echo KeyError: first; {flood}; echo; echo 3 failed; false", code=5)
    assert "\nKeyError: first\n" in server.sent()
    assert "\n3 failed" in server.sent()


def test_a_script_that_sources_a_missing_file_is_the_models_to_mend(box, server):
    server.script = [edit("", "true\n", "lib.sh"), "Done."]
    assert outcome(box, "fix", *ALLOW, box.script("check.sh", ". ./lib.sh")) == (["lib.sh"], True)


@pytest.mark.parametrize("check, code", [("false", 5), (CHECK, 0)])
def test_an_interactive_session_exits_as_its_last_check_did(box, server, check, code):
    server.script = [edit("max", "sum"), "Done."]
    terminal = box.terminal("run", *ALLOW, "--verify", check)
    for line in "fix it", "/exit":
        terminal.expect_exact("> ")
        terminal.sendline(line)
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == code


@pytest.mark.parametrize(
    "command, calls", [(["./gone.sh"], 0), (["bash", "gone.sh"], 1)], ids=["its program", "its script"]
)
def test_a_checks_pipeline_that_cannot_start_is_never_sent_to_the_model(box, server, command, calls):
    pipelines = [{"name": "tests", "steps": [{"command": command}]}]
    box.config(roles=[{"name": "developer", "verify": "tests"}], pipelines=pipelines)
    assert "cannot start" in box.run("run", *ALLOW, "a task", code=2).err
    assert len(server.requests) == calls


def test_the_model_is_told_in_which_folder_a_check_ran(box, server):
    box.run("fix", *ALLOW, "false", cwd=box.root / "tests", code=5)
    assert "`false` in tests/" in server.sent(0)


def test_fix_is_told_what_the_user_meant(box, server):
    box.write("calc.py", "def total(items, tax):\n    return max(items)\n")
    box.run("fix", *ALLOW, "--note", "-", CHECK, stdin="tax is required now", code=5)
    first = server.requests[0]["messages"][-1]["content"]
    assert "The user adds:\ntax is required now\n" in first
    assert "do not undo them.\n--- a/calc.py" in first
    assert "\n-def total(items):\n+def total(items, tax):\n" in first


def test_without_a_note_fix_leaves_stdin_alone(box, server):
    box.run("fix", *ALLOW, CHECK, stdin="the next package", code=5)
    assert "the next package" not in json.dumps(server.requests)


def test_a_check_that_never_ran_is_not_said_to_have_failed(box, server):
    server.script = [fail(401, "no")]
    assert "\nCheck: not run\n" in box.run("run", "--verify", "true", "a task", code=3).err


def test_what_a_pipeline_changes_as_a_tool_is_checked_in_an_interactive_turn(box, server):
    box.config(pipelines=[{"name": "tidy", "tool": True, "steps": [{"command": ["touch", "tidied"]}]}])
    server.script = [call("tidy"), "Done."]
    terminal = box.terminal("run", "--verify", "touch checked")
    terminal.expect_exact("> ")
    terminal.sendline("tidy up")
    terminal.expect_exact("Cost:")
    assert (box.root / "checked").exists()
