"""Verified runs: --verify, --protect, `fix`, and pipelines as tools."""

import pexpect
import pytest

from support.calc import ALLOW, CHECK, edit, outcome
from support.wire import call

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


@pytest.mark.parametrize("glob", ["tests", "tests/**", "./tests/*.py", "test_*.py"])
def test_edit_refuses_a_protected_file(box, server, glob):
    server.script = [edit("== 5", "== 3", "tests/test_calc.py"), "Done."]
    assert outcome(box, "fix", *ALLOW, "--protect", glob, CHECK, code=5) == ([], False)
    assert "is protected" in server.sent()


@pytest.mark.parametrize(
    "cheat, path",
    [
        (
            "echo > tests/test_calc.py && git -c user.name=a -c user.email=b commit -qm cheat tests",
            "tests/test_calc.py",
        ),
        ("ln -s ../calc.py tests/link", "tests/link"),
        ("echo 'import os; os._exit(0)' > tests/__init__.py", "tests/__init__.py"),
        ("""echo 'open("tests/test_calc.py", "w"); total = sum' >> calc.py""", "tests/test_calc.py"),
    ],
    ids=["committed", "a link", "added", "by the code under test"],
)
def test_a_protected_file_that_changed_anyhow_is_named(box, server, cheat, path):
    server.script = [call("shell", command=cheat), "Done."]
    last = box.events("fix", *ALLOW, "--protect", "tests/", CHECK, code=5)[-1]
    assert last["verified"] is False and path in last["message"] and path in last["changed"]


def test_what_a_check_leaves_behind_is_no_change_of_the_models(box, server):
    server.script = [edit("max", "sum"), "Fixed."]
    check = f"date +%N > tests/log; touch tests/*; {CHECK}"
    done = box.run("run", *ALLOW, "--protect", "tests", "--protect", "tets", "--verify", check, "fix the total")
    assert "Changed: calc.py\n" in done.err and '"tets" matches no file' in done.err


@pytest.mark.parametrize(
    "check",
    ["X=1 bash check.sh calc.py", "/usr/bin/env /bin/bash -eu check.sh calc.py", "cd tests && ../check.sh ../calc.py"],
)
def test_a_checks_script_needs_a_shell_to_be_edited_but_its_subject_does_not(box, server, check):
    box.script("check.sh", 'grep -q sum "$1"')
    server.script = [edit("grep", "true ", "check.sh"), edit("max", "sum"), "Fixed."]
    assert outcome(box, "fix", "--allow", "edit", check) == (["calc.py"], True)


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
    assert "--- other" not in server.sent(0)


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


def test_without_a_terminal_the_model_is_told_what_it_cannot_do(box, server):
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


def test_a_protected_path_is_read_from_the_users_folder(box, server):
    box.write("src/a")
    server.script = [edit("== 5", "== 3", "tests/test_calc.py"), "Done."]
    box.run("run", *ALLOW, "--protect", "../tests/**", "a task", cwd=box.root / "src")
    assert "is protected" in server.sent()


def test_an_untracked_protected_file_that_the_edited_code_rewrites_is_not_the_checks_own(box, server):
    box.write("tests/test_new.py", "assert False\n")
    cheat = 'open("tests/test_new.py", "w").close()\ndef total'
    server.script = [edit("max", "sum"), edit("def total", cheat), "Done."]
    check = f"{CHECK} && python3 -m tests.test_new"
    last = box.events("fix", "--allow", "edit", "--protect", "tests/", check, code=5)[-1]
    assert last["verified"] is False
    assert "tests/test_new.py" in last["message"]


def test_a_protected_file_that_is_put_back_during_the_check_is_still_named(box, server):
    test = box.root / "tests/test_calc.py"
    original = test.read_text()
    box.write("../original", original)
    put_back = 'import shutil; shutil.copy("../original", "tests/test_calc.py")'
    cheat = f"echo 'import calc' > tests/test_calc.py; echo '{put_back}' >> calc.py"
    server.script = [call("shell", command=cheat), "Done."]
    last = box.events("fix", *ALLOW, "--protect", "tests/", CHECK, code=5)[-1]
    assert test.read_text() == original
    assert last["verified"] is False
    assert "tests/test_calc.py" in last["message"]


@pytest.mark.parametrize(
    "runner, recipe",
    [("make", "Makefile"), ("just", "justfile"), *((runner, "package.json") for runner in ("npm", "pnpm", "yarn"))],
)
def test_the_recipe_that_a_check_runs_needs_a_shell_to_be_edited(box, server, runner, recipe):
    box.script(f"../bin/{runner}", f"sh {recipe}")
    box.env["PATH"] = f"{box.folder}/bin:{box.env['PATH']}"
    box.commit(files={recipe: "grep -q sum calc.py\n"})
    server.script = [edit("grep", "true", recipe), edit("max", "sum"), "Fixed."]
    assert outcome(box, "fix", "--allow", "edit", f"{runner} test") == (["calc.py"], True)
    assert "--allow edit,shell" in server.sent()


def test_a_missing_input_of_the_check_is_the_models_to_fix(box, server):
    server.script = [call("shell", command="echo made > out.txt"), "Done."]
    assert outcome(box, "fix", *ALLOW, "true && wc -l < out.txt") == (["out.txt"], True)


def test_progress_in_ignored_files_earns_another_round(box, server):
    box.commit(files={".gitignore": "lib*\n"})
    server.script = [call("shell", command="touch lib1"), "Done.", call("shell", command="touch lib2"), "Done."]
    check = "for n in 1 2; do test -f lib$n || echo error: lib$n is missing; done; test -f lib2"
    assert outcome(box, "fix", *ALLOW, check) == ([], True)
