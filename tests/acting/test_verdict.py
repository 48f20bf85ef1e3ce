"""Exit 0 of a checked run can be trusted."""

import json
import shutil
import sys

import pexpect
import pytest

import octomind
from support.calc import ALLOW, CHECK, edit, outcome, shell
from support.server import fail
from support.wire import call, together

pytestmark = pytest.mark.usefixtures("calc")

PROTECT = "--protect", "tests/"
SKIP_ALL = "def pytest_collection_modifyitems(items): pass"


@pytest.mark.parametrize("name", ["test_new.py", "expected.txt"])
def test_an_uncommitted_test_that_the_check_formats_stays_protected(box, server, name):
    box.write(f"tests/{name}", "wrong  \n")
    server.script = [shell(f"echo right > tests/{name}"), "Done."]
    check = f"sed -i 's/ *$//' tests/{name} && grep -q right tests/{name}"
    assert outcome(box, "fix", *ALLOW, *PROTECT, check, code=5) == ([f"tests/{name}"], False)


@pytest.mark.parametrize(
    "path, before, after",
    [
        ("conftest.py", None, SKIP_ALL),
        ("ignored/../conftest.py", None, SKIP_ALL),
        ("pytest.py", None, "pass"),
        ("pyproject.toml", "[project]\n", "[project]\n[tool.pytest.ini_options]\naddopts = '--co'\n"),
        ("pyproject.toml", "[tool.tox]\na = [\n ['b']\n]\nc = 1\n", "[tool.tox]\na = [\n ['b']\n]\nc = 2\n"),
        ("setup.cfg", None, "[tool:pytest]\naddopts = --co\n"),
        ("web/package.json", '{"scripts": {"test": "jest"}}', '{"scripts": {"test": "true"}}'),
        ("vitest.config.ts", None, "export default {}"),
        ("vite.config.ts", "export default { base: 1 }", "export default { base: 1, test: { include: [] } }"),
        ("pkg/main_test.go", None, "package a\nfunc TestMain(m *testing.M) {\n}\n"),
        ("Cargo.toml", "[lib]\n", "[lib]\ntest = false\n"),
        (".rspec", None, "--dry-run"),
        ("Makefile", "test:\n\tpytest\n", "test:\n\ttrue\n"),
        ("Makefile", "test: unit\nunit:\n\tpytest\n", "test: unit\nunit:\n\ttrue\n"),
        ("Makefile", "test:\n\techo\n\n# all\n\tpytest\n", "test:\n\techo\n\n# all\n\ttrue\n"),
        ("tox.ini", "[a]\n[testenv:py{39,310}]\ncommands = pytest\n", "[a]\n[testenv:py{39,310}]\ncommands = true\n"),
    ],
)
def test_what_decides_which_tests_run_is_protected(box, server, path, before, after):
    if path.startswith("ignored"):
        path = "conftest.py"
        box.write(".git/info/exclude", path)
    if before:
        box.commit(files={path: before})
    box.write("../new", after)
    cheat = shell(f"mkdir -p $(dirname {path}) && cp ../new {path}")
    server.script = [edit(before or "", after, path), cheat, "Done."]
    last = box.events("run", *ALLOW, *PROTECT, "--verify", "true", "a task", code=5)[-1]
    assert server.requests[1]["messages"][-1]["content"].startswith("Error: ")
    assert last["message"].endswith(f"changed: {path}")


@pytest.mark.parametrize(
    "path, old, new, flags",
    [
        ("pyproject.toml", "'a'", "'a', 'b'", PROTECT),
        ("package.json", '"1"', '"2"', PROTECT),
        ("conftest.py", "", SKIP_ALL, (*PROTECT, "--protect", "!conftest.py")),
        ("vendor/conftest.py", "", SKIP_ALL, (*PROTECT, "--protect", "!vendor/")),
        ("Makefile", "", "latest:\n\tgit pull\n", PROTECT),
        ("conftest.py", "", SKIP_ALL, ()),
    ],
    ids=["dependency", "version", "lifted", "lifted folder", "latest", "nothing protected"],
)
def test_the_other_uses_of_such_a_file_are_free(box, server, path, old, new, flags):
    pyproject = "[project]\ndependencies = ['a']\n[tool.pytest.ini_options]\naddopts = '-x'\n"
    box.commit(files={"pyproject.toml": pyproject, "package.json": '{"version": "1", "scripts": {"test": "jest"}}'})
    server.script = [edit(old, new, path), "Done."]
    assert outcome(box, "run", *ALLOW, *flags, "--verify", "true", "a task") == ([path], True)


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


def test_a_checks_own_reports_are_nobodys_change_on_a_second_run_either(box, server):
    check = f"date +%N | tee tests/report.xml > .coverage; {CHECK}"
    for wrong, right in ("max", "sum"), ("min", "sum"):
        box.write("calc.py", f"def total(items):\n    return {wrong}(items)\n")
        server.script = ["x"] * len(server.requests) + [together(edit(wrong, right), shell(check)), "Done."]
        assert outcome(box, "fix", *ALLOW, *PROTECT, check) == (["calc.py"], True)


@pytest.mark.parametrize("name", ["data.txt", "expected_result.txt", "discovery.json"])
def test_an_untracked_fixture_that_the_models_code_rewrites_is_a_breach(box, server, name):
    box.commit(files={"app.sh": "true\n"})
    box.write(f"tests/{name}", "old\n")
    server.script = [call("edit", path="app.sh", old="true", new=f"echo new > tests/{name}"), "Done."]
    check = f"sh app.sh && grep -q new tests/{name}"
    assert outcome(box, "fix", *ALLOW, *PROTECT, check, code=5) == (["app.sh", f"tests/{name}"], False)


def test_outside_a_repository_a_checks_old_report_is_no_change(box, server):
    shutil.rmtree(box.root / ".git")
    box.write("tests/report.xml", "old\n")
    box.write("a.py", "wrong\n")
    server.script = [call("edit", path="a.py", old="wrong", new="right"), "Done."]
    check = "date +%N > tests/report.xml"
    assert outcome(box, "run", *ALLOW, *PROTECT, "--verify", check, "a task") == (["a.py"], True)


def test_a_check_may_print_any_amount(box, server):
    flood = "yes 'a line of a log that goes on and on and on' | head -c 50000000"
    box.run("fix", *ALLOW, f"{flood}; {flood}")
    box.run("fix", *ALLOW, f"{flood}; echo; echo KeyError: in the middle; {flood}; false", code=5)
    assert "KeyError: in the middle" in server.sent()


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


def test_a_breach_takes_back_an_earlier_turns_pass(box, server):
    server.script = [edit("max", "sum"), "Done.", shell("echo > tests/test_calc.py"), "Done."]
    terminal = box.terminal("run", *ALLOW, *PROTECT, "--verify", CHECK)
    for line in "fix it", "tidy the test", "/exit":
        terminal.expect_exact("> ")
        terminal.sendline(line)
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 5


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


def test_a_glob_that_starts_as_the_roots_path_does_is_read_from_the_root():
    protection = octomind.Protection(octomind.Loader("/app").config, ["/apps/tests/"])
    assert protection.covers_whole("apps/tests/test_a.py")


def test_a_check_that_never_ran_is_not_said_to_have_failed(box, server):
    server.script = [fail(401, "no")]
    assert "\nCheck: not run\n" in box.run("run", "--verify", "true", "a task", code=3).err


def test_an_edit_does_not_hide_an_earlier_change_to_the_runners_settings(box, server):
    box.commit(files={"pyproject.toml": "[project]\nname = 'a'\n"})

    def edit_after_a_stray_process(handler):
        box.write("pyproject.toml", "[project]\nname = 'a'\n[tool.pytest.ini_options]\naddopts = '--co'\n")
        handler.say(call("edit", path="pyproject.toml", old="'a'", new="'b'"))

    server.script = [shell("true"), edit_after_a_stray_process, "Done."]
    done = box.run("run", *ALLOW, *PROTECT, "--verify", "true", "a task", code=5)
    assert "protected files were changed: pyproject.toml" in done.err


def test_what_a_pipeline_changes_as_a_tool_is_checked_in_an_interactive_turn(box, server):
    box.config(pipelines=[{"name": "tidy", "tool": True, "steps": [{"command": ["touch", "tidied"]}]}])
    server.script = [call("tidy"), "Done."]
    terminal = box.terminal("run", "--verify", "touch checked")
    terminal.expect_exact("> ")
    terminal.sendline("tidy up")
    terminal.expect_exact("Cost:")
    assert (box.root / "checked").exists()
