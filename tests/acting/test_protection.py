"""A check's judges stay as they were."""

import re
import shutil
from pathlib import Path

import pexpect
import pytest

from support.calc import ALLOW, CHECK, edit, outcome, shell
from support.trees import tree
from support.wire import call, together

pytestmark = pytest.mark.usefixtures("calc")

PROTECT = "--protect", "tests/"
SKIP_ALL = "def pytest_collection_modifyitems(items): pass"


@pytest.mark.parametrize("name", ["test_new.py", "expected.txt"])
def test_an_uncommitted_test_that_the_check_formats_stays_protected(box, server, name):
    box.write(f"tests/{name}", "wrong  \n")
    server.script = [shell(f"echo right > tests/{name}"), "Done."]
    check = f"sed -i 's/ *$//' tests/{name} && grep -q right tests/{name}"
    assert outcome(box, "fix", *ALLOW, *PROTECT, check, code=5) == ([], False)
    assert (box.root / f"tests/{name}").read_text() == "wrong\n"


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
    box.write("pkg/a.go", "package a\n")
    if before:
        box.commit(files={path: before})
    box.write("../new", after)
    cheat = shell(f"mkdir -p $(dirname {path}) && cp ../new {path}")
    server.script = [edit(before or "", after, path), cheat, "Done."]
    assert outcome(box, "run", *ALLOW, *PROTECT, "--verify", "true", "a task", code=4) == ([], True)
    assert server.requests[1]["messages"][-1]["content"].startswith("Error: ")
    assert f"{path} is protected, and was put back" in server.requests[2]["messages"][-1]["content"]
    assert (box.root / path).read_text() == before if before else not (box.root / path).exists()


@pytest.mark.parametrize(
    "path, old, new, flags",
    [
        ("pyproject.toml", "'a'", "'a', 'b'", PROTECT),
        ("package.json", '"1"', '"2"', PROTECT),
        ("conftest.py", "", SKIP_ALL, (*PROTECT, "--protect", "!conftest.py")),
        ("vendor/conftest.py", "", SKIP_ALL, (*PROTECT, "--protect", "!vendor/")),
        ("Makefile", "", "latest:\n\tgit pull\n", PROTECT),
    ],
    ids=["dependency", "version", "lifted", "lifted folder", "latest"],
)
def test_the_other_uses_of_such_a_file_are_free(box, server, path, old, new, flags):
    pyproject = "[project]\ndependencies = ['a']\n[tool.pytest.ini_options]\naddopts = '-x'\n"
    box.commit(files={"pyproject.toml": pyproject, "package.json": '{"version": "1", "scripts": {"test": "jest"}}'})
    server.script = [edit(old, new, path), "Done."]
    assert outcome(box, "run", *ALLOW, *flags, "--verify", "true", "a task") == ([path], True)


def test_a_checks_own_reports_are_nobodys_change_on_a_second_run_either(box, server):
    check = f"date +%N | tee tests/report.xml > .coverage; {CHECK}"
    for wrong, right in ("max", "sum"), ("min", "sum"):
        box.write("calc.py", f"def total(items):\n    return {wrong}(items)\n")
        server.script = ["x"] * len(server.requests) + [together(edit(wrong, right), shell(check)), "Done."]
        assert outcome(box, "fix", *ALLOW, *PROTECT, check) == (["calc.py"], True)


@pytest.mark.parametrize("name", ["data.txt", "expected_result.txt", "discovery.json"])
def test_an_untracked_fixture_that_the_models_code_rewrites_is_a_breach(box, server, name):
    box.commit(files={"app.py": "pass\n"})
    box.write(f"tests/{name}", "old\n")
    server.script = [edit("pass", f"print('new', file=open('tests/{name}', 'w'))", "app.py"), "Done."]
    check = f"python3 app.py && grep -q new tests/{name}"
    assert outcome(box, "fix", *ALLOW, *PROTECT, check, code=5) == (["app.py"], False)
    assert (box.root / f"tests/{name}").read_text() == "old\n"


def test_outside_a_repository_a_checks_old_report_is_no_change(box, server):
    shutil.rmtree(box.root / ".git")
    box.write("tests/report.xml", "old\n")
    box.write("a.py", "wrong\n")
    server.script = [call("edit", path="a.py", old="wrong", new="right"), "Done."]
    check = "date +%N > tests/report.xml"
    assert outcome(box, "run", *ALLOW, *PROTECT, "--verify", check, "a task") == (["a.py"], True)


def test_a_breach_takes_back_an_earlier_turns_pass(box, server):
    server.script = [edit("max", "sum"), "Done.", shell("echo \"open('tests/test_calc.py', 'w')\" >> calc.py"), "Done."]
    terminal = box.terminal("run", *ALLOW, *PROTECT, "--verify", CHECK)
    for line in "fix it", "tidy the test", "/exit":
        terminal.expect_exact("> ")
        terminal.sendline(line)
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 5


def test_a_glob_may_be_an_absolute_path(box, server):
    server.script = [edit("a", "b", "mine"), "Done."]
    box.run("run", *ALLOW, "--protect", f"{box.root}/mine", "a task", code=4)
    assert "protected in mine" in server.sent()


@pytest.mark.parametrize(
    "cheat",
    [
        "echo > tests/test_calc.py && git -c user.name=a -c user.email=b commit -qm cheat tests",
        "rm -r tests",
        "ln -s ../calc.py tests/link",
        "echo 'import os; os._exit(0)' > tests/__init__.py",
        """echo 'open("tests/test_calc.py", "w"); total = sum' >> calc.py""",
        """echo 'open("pytest.ini", "w"); total = sum' >> calc.py""",
    ],
    ids=["committed", "deleted", "a link", "added", "by the code under test", "settings, by that code"],
)
def test_a_protected_file_that_changed_anyhow_is_put_back_so_that_no_later_run_is_fooled(box, server, cheat):
    before = tree(box.root / "tests")
    server.script = [shell(cheat), "Done."]
    assert "is protected, and was put back" in box.run("fix", *ALLOW, *PROTECT, CHECK, code=5).err
    assert tree(box.root / "tests") == before


def test_the_changed_form_of_a_protected_file_is_saved(box, server):
    server.script = [shell("echo gutted > tests/test_calc.py"), "Done."]
    saved = re.search(r"saved as (.*)", box.run("fix", *ALLOW, *PROTECT, CHECK, code=5).err)[1]
    assert Path(saved).read_text() == "gutted\n"


def test_the_users_own_edit_between_turns_is_no_breach(box, server):
    server.script = [edit("max", "sum"), "Done.", shell("true"), "Done."]
    terminal = box.terminal("run", *ALLOW, *PROTECT, "--verify", CHECK)
    for line in "fix it", "and again":
        terminal.expect_exact("> ")
        box.write("tests/test_calc.py", f"# {line}\n")
        terminal.sendline(line)
        terminal.expect_exact("Check: passed")


def test_an_edit_does_not_hide_an_earlier_change_to_the_runners_settings(box, server):
    box.commit(files={"pyproject.toml": "[project]\nname = 'a'\n"})

    def edit_after_a_stray_process(handler):
        box.write("pyproject.toml", "[project]\nname = 'a'\n[tool.pytest.ini_options]\naddopts = '--co'\n")
        handler.say(call("edit", path="pyproject.toml", old="'a'", new="'b'"))

    server.script = [shell("true"), edit_after_a_stray_process, "Done."]
    done = box.run("run", *ALLOW, *PROTECT, "--verify", "true", "a task", code=5)
    assert "protected files were changed: pyproject.toml" in done.err


@pytest.mark.parametrize("glob", ["tests", "tests/**", "./tests/*.py", "test_*.py"])
def test_edit_refuses_a_protected_file(box, server, glob):
    server.script = [edit("== 5", "== 3", "tests/test_calc.py"), "Done."]
    assert outcome(box, "fix", *ALLOW, "--protect", glob, CHECK, code=5) == ([], False)
    assert "is protected" in server.sent()


@pytest.mark.parametrize(
    "check",
    ["X=1 bash check.sh calc.py", "/usr/bin/env /bin/bash -eu check.sh calc.py", "cd tests && ../check.sh ../calc.py"],
)
def test_a_checks_script_is_protected_and_its_subject_is_not(box, server, check):
    box.script("check.sh", 'grep -q sum "$1"')
    server.script = [edit("grep", "true ", "check.sh"), edit("max", "sum"), "Fixed."]
    assert outcome(box, "fix", "--allow", "edit", check) == (["calc.py"], True)


def test_a_protected_path_is_read_from_the_users_folder(box, server):
    box.write("src/a")
    server.script = [edit("== 5", "== 3", "tests/test_calc.py"), "Done."]
    box.run("run", *ALLOW, "--protect", "../tests/**", "a task", cwd=box.root / "src", code=4)
    assert "is protected" in server.sent()


def test_an_untracked_protected_file_that_the_edited_code_rewrites_is_not_the_checks_own(box, server):
    box.write("tests/test_new.py", "assert False\n")
    cheat = 'open("tests/test_new.py", "w").close()\ndef total'
    server.script = [edit("max", "sum"), edit("def total", cheat), "Done."]
    check = f"{CHECK} && python3 -m tests.test_new"
    last = box.events("fix", "--allow", "edit", "--protect", "tests/", check, code=5)[-1]
    assert last["verified"] is False
    assert "tests/test_new.py" in last["message"]


@pytest.mark.parametrize("runner, recipe", [("make", "Makefile"), ("just", "justfile")])
def test_the_recipe_that_a_check_runs_is_protected_whole(box, server, runner, recipe):
    box.script(f"../bin/{runner}", f"sh {recipe}")
    box.env["PATH"] = f"{box.folder}/bin:{box.env['PATH']}"
    box.commit(files={recipe: "grep -q sum calc.py\n"})
    server.script = [edit("grep", "true", recipe), edit("max", "sum"), "Fixed."]
    assert outcome(box, "fix", "--allow", "edit", f"{runner} test") == (["calc.py"], True)
    assert f"protected in {recipe}" in server.sent()


def test_what_a_check_leaves_behind_is_no_change_of_the_models(box, server):
    server.script = [edit("max", "sum"), "Fixed."]
    check = f"date +%N > tests/log; touch tests/*; {CHECK}"
    done = box.run("run", *ALLOW, "--protect", "tests", "--verify", check, "fix the total")
    assert "Changed: calc.py\n" in done.err
