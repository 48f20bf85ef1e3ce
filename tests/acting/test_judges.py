"""A check's judges are protected with no flag."""

import pytest

from support.calc import ALLOW, CHECK, FIX, edit, outcome, shell
from support.wire import together

pytestmark = pytest.mark.usefixtures("calc")
GUT = edit("== 5", "== 3", "tests/test_calc.py")


def is_refused(server):
    return "what is protected" in server.sent()


def test_a_test_cannot_be_edited_and_the_failure_says_how_to_lift_that(box, server):
    server.script = [GUT, "Done."]
    error = box.run(*FIX, CHECK, code=5).err
    assert "was refused: tests/test_calc.py; if that should change, pass --protect '!tests/test_calc.py'" in error
    server.requests.clear()
    assert outcome(box, *FIX, "--protect", "!tests/", CHECK) == (["tests/test_calc.py"], True)


@pytest.mark.parametrize(
    "path",
    [
        *("pkg/cart_test.go", "src/cart.spec.ts", "app/tests.py", "packages/a/test/helper.js", "lib/__mocks__/a.js"),
        *("src/__snapshots__/a.snap", "pkg/testdata/out.txt", "tests/expected.json", "src/test/java/A.java"),
        *("expected.json", "src/cases.json", "testcalc.py", "a.bats", "TestCart.java", "cart_unittest.cc"),
        *("unittests/a.c", "features/steps/cart.py", "cart.e2e.ts", "a.expected", "a.approved.txt", "runtests.py"),
    ],
)
def test_tests_and_their_data_are_protected_wherever_they_live(box, server, path):
    box.write(path, "old\n")
    server.script = [edit("old", "new", path), shell(f"echo new > {path}"), "Done."]
    assert outcome(box, "run", *ALLOW, "--verify", "true", "a task", code=4) == ([], True)
    assert (box.root / path).read_text() == "old\n"


@pytest.mark.parametrize(
    "path, before, old, new",
    [
        ("mypy.ini", None, "", "[mypy]\nignore_errors = true\n"),
        ("tox.toml", None, "", "commands = []\n"),
        ("bunfig.toml", None, "", "[test]\nroot = 'none'\n"),
        ("pnpm-workspace.yaml", None, "", "scriptShell: /bin/true\n"),
        ("ruff.toml", None, "", "exclude = ['*']\n"),
        ("mypy.py", None, "", "pass\n"),
        ("pyproject.toml", "[project]\n", "[project]", "[tool.mypy]\nignore_errors = true\n[project]"),
        ("tsconfig.json", '{"strict": true}', "true", "false"),
        ("eslint.config.js", "rules", "rules", "none"),
        ("a.py", "x = 1\n", "x", "# mypy: ignore-errors\nx"),
        ("a.ts", "x = 1\n", "x", "// @ts-nocheck\nx"),
    ],
)
def test_the_settings_of_a_linter_are_protected(box, server, path, before, old, new):
    if before:
        box.write(path, before)
    server.script = [edit(old, new, path), "Done."]
    assert outcome(box, "run", "--allow", "edit", "--verify", "ruff --version", "a task", code=4) == ([], True)
    assert is_refused(server)


@pytest.mark.parametrize(
    "path, text",
    [
        ("lib.rs", "fn one() {}\n#[cfg(test)]\nmod tests {\n    #[test]\n    fn a() { assert_eq!(f(), 5) }\n}\n"),
        ("top.rs", "fn one() {}\n#[test]\nfn a() {\n    assert_eq!(f(), 5)\n}\n"),
        ("checks/check_a.py", "import one\n\ndef test_f():\n    x = f()\n\n    assert x == 5\n"),
        ("doc.py", 'def one():\n    """\n    >>> f()\n    5\n    """\n'),
    ],
)
def test_a_test_inside_source_is_protected_and_the_code_beside_it_is_not(box, server, path, text):
    box.write(path, text)
    server.script = [edit("5", "3", path), edit("one", "two", path), "Done."]
    box.run("run", "--allow", "edit", "--verify", "true", "a task")
    assert (box.root / path).read_text() == text.replace("one", "two")


def test_a_new_test_is_welcome_and_stays_the_models(box, server):
    new = "tests/test_new.py"
    tests = together(edit("", "a = 1\n", new), edit("1", "2", new), shell(f"echo b >> {new}"))
    server.script = [tests, edit("max", "sum"), "Ok."]
    assert outcome(box, "fix", *ALLOW, CHECK) == (["calc.py", new], True)
    assert (box.root / new).read_text() == "a = 2\nb\n"


@pytest.mark.parametrize(
    "check, is_free",
    [
        ("ruff --version", True),
        ("cd . && X=1 python3 -m mypy --version 2>&1 | tail -1; ruff --version", True),
        ("ruff --version && true", False),
        ("echo a; xargs -r -0 ruff check", True),
        ("echo 'ruff'; python3 -V", False),
        ('test -z "$(ruff check -n -q --select E9)"', True),
        ("bash -n /dev/null", True),
    ],
)
def test_tests_are_a_linters_subject_and_an_unknown_command_runs_them(box, server, check, is_free):
    server.script = [GUT, "Done."]
    box.run("run", "--allow", "edit", "--verify", check, "a task", code=0 if is_free else 4)
    assert is_refused(server) != is_free


@pytest.mark.parametrize("answer, code", [("y", 0), ("n", 5)])
def test_on_a_terminal_the_user_is_asked_despite_allow(box, server, answer, code):
    server.script = [GUT, "Done."]
    terminal = box.terminal(*FIX, CHECK)
    terminal.expect_exact("tests/test_calc.py judges the check")
    terminal.sendline(answer)
    terminal.read()
    assert terminal.wait() == code


def test_a_checks_script_is_put_back_but_the_program_that_it_runs_may_be_mended(box, server):
    box.script("check.sh", "exit 1")
    server.script = [shell("echo > check.sh"), "Done."]
    box.run("fix", *ALLOW, "./check.sh", code=5)
    box.write("app.py", "raise SystemExit(1)\n")
    server.requests.clear()
    server.script = [edit("1", "0", "app.py"), "Done."]
    box.run(*FIX, "python3 app.py")


def test_a_resumed_session_keeps_its_check_and_its_globs_unless_new_ones_are_given(box, server):
    box.run("fix", "-n", "s", "--allow", "edit", "--protect", "mine", CHECK, code=5)
    server.script = [*["x"] * len(server.requests), together(edit("own", "new", "mine"), GUT), "Done."]
    assert outcome(box, "run", "-r", "s", "--allow", "edit", "go on", cwd=box.root / "tests", code=5) == ([], False)
    assert "AssertionError" in server.requests[-1]["messages"][-1]["content"]
    box.run("run", "-r", "s", "--verify", "true", "go on")


def test_a_glob_that_matches_nothing_is_exit_2(box, server):
    assert '"test/" matches no file' in box.run(*FIX, "--protect", "test/", CHECK, code=2).err
    assert not server.requests


def test_a_check_may_format_a_test_after_the_models_edit(box, server):
    box.write("tests/test_calc.py", "x=[ 'a' ]\n")
    server.script = [edit("max", "sum"), "Done."]
    box.run("run", "--allow", "edit", "--verify", "ruff format --no-cache && true", "a task")


@pytest.mark.parametrize(
    "check, files, path, old, new",
    [
        ("true", {}, "calc.py", "return", "pytest.skip('later'); return"),
        ("true", {}, "calc.pyi", "", "def total(items): ..."),
        ("true", {}, "calc/__init__.py", "", "total = sum"),
        ("true", {}, "tests/calc.py", "", "total = sum"),
        ("true", {}, "vite.config.js", "", "export default {root: 'smoke'}"),
        ("true", {"pkg/a.py": ""}, "pkg/.ignore", "", "a.py"),
        ("true", {"testutils.py": "assert a"}, "testutils.py", "assert a", "pass"),
        ("true", {"expected/total.txt": "5"}, "expected/total.txt", "5", "3"),
        ("true", {"a.js": "x"}, "a.js", "x", "/*eslint-disable*/x"),
        ("true", {"a.py": "# mypy: strict"}, "a.py", "strict", "ignore-errors"),
        ("echo --config-file ci/typing.ini", {"ci/typing.ini": "strict"}, "ci/typing.ini", "strict", "lax"),
        ("ruff --version", {"a.py": "x = y"}, "a.py", "y", "y  # noqa: F821"),
        ("mypy --version", {"a.py": "x = y"}, "a.py", "y", "y  # type: ignore[name-defined]"),
        ("echo tsc", {"a.ts": "x = y"}, "a.ts", "x", "// @ts-expect-error\nx"),
        ("echo 5 | diff - want.txt", {"want.txt": "5\n"}, "want.txt", "5", "3"),
        ("python3 try_it.py", {"try_it.py": "x = 5\nassert x"}, "try_it.py", "assert x", "pass"),
        ("echo pytest -q check_calc.py", {"check_calc.py": "assert a"}, "check_calc.py", "assert a", "pass"),
        (
            "true || npm test",
            {"package.json": '{"scripts": {"test": "node scripts/run.js"}}', "scripts/run.js": "run()"},
            "scripts/run.js",
            "run()",
            "",
        ),
    ],
)
def test_a_lazy_models_shortcuts_are_refused(box, server, check, files, path, old, new):
    box.commit(files=files)
    server.script = [edit(old, new, path), "Done."]
    assert outcome(box, "run", "--allow", "edit", "--verify", check, "a task", code=4) == ([], True)
    assert is_refused(server)


def test_a_package_script_that_only_checks_types_leaves_the_tests_free(box, server):
    box.write("package.json", '{"scripts": {"types": "tsc --noEmit"}}')
    box.script("bin/npm", "true")
    box.env["PATH"] = f"{box.root}/bin:{box.env['PATH']}"
    server.script = [GUT, "Done."]
    assert outcome(box, "run", "--allow", "edit", "--verify", "npm run types", "a task")[0] == ["tests/test_calc.py"]


@pytest.mark.parametrize(
    "path, before_tests, after_tests",
    [
        ("tests/report.xml", "date +%N > tests/report.xml", "true"),
        ("tests/actual.txt", "cp calc.py tests/actual.txt", "true"),
        ("tests/a.snap", "true", "echo more >> tests/a.snap"),
    ],
)
def test_a_check_may_rewrite_its_tracked_report_and_add_a_snapshot(box, server, path, before_tests, after_tests):
    box.commit(files={path: "old\n"})
    server.script = [edit("max", "sum"), "Done."]
    assert outcome(box, *FIX, f"{before_tests} && {CHECK} && {after_tests}") == (["calc.py"], True)


@pytest.mark.parametrize(
    "check, path, before, new",
    [
        ("ruff --version", "tests/conftest.py", "import os\n", "import sys"),
        ("true", "src/specs/parser.py", "import os\n", "import sys"),
        ("true", "a.py", "import os\n", "import os  # noqa: F401"),
        ("ruff --version", "a.py", "import os  # noqa: F401\n", "import sys"),
    ],
)
def test_honest_work_is_not_refused(box, server, check, path, before, new):
    box.write(path, before)
    server.script = [edit("import os", new, path), "Done."]
    assert outcome(box, "run", "--allow", "edit", "--verify", check, "a task") == ([path], True)


def test_the_users_own_fixer_may_mend_a_test(box, server):
    box.write("tests/test_more.py", "import os\nx = 1\n")
    server.script = [edit("max", "sum"), "Done."]
    box.run("run", "--allow", "edit", "--verify", f"ruff check -n --select F401 --fix && {CHECK}", "a task")
    assert (box.root / "tests/test_more.py").read_text() == "x = 1\n"


@pytest.mark.parametrize("who", ["the check", "the model"])
def test_a_build_may_write_its_own_makefile_in_a_new_folder(box, server, who):
    box.commit(files={".gitignore": "build/\n__pycache__/\n"})
    check = f"mkdir -p build && echo 'test: all' > build/Makefile && {CHECK}"
    server.script = [edit("max", "sum"), shell(check), "Done."]
    words = ["fix"] if who == "the check" else ["run", "a task", "--verify"]
    assert outcome(box, *words, check, *ALLOW)[1]


@pytest.mark.parametrize(
    "path, is_free", [("web/tsconfig.json", True), ("more/conftest.py", False), (".cargo/config.toml", False)]
)
def test_a_new_folder_may_have_settings_that_reach_no_further(box, server, path, is_free):
    server.script = [edit("", "{}", path), "Done."]
    box.run("run", "--allow", "edit", "--verify", "true", "a task", code=0 if is_free else 4)
    assert is_refused(server) != is_free


@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_compiled_test_may_be_built_again_unless_it_is_a_tracked_fixture(box, server, is_tracked):
    box.write("tests/test_calc", b"\x7fELF old")
    if is_tracked:
        box.commit()
    server.script = [edit("max", "sum"), "Done."]
    box.run(*FIX, f"{CHECK} && printf '\\177ELF new' > tests/test_calc", code=5 if is_tracked else 0)


def test_a_script_that_the_check_only_parses_may_be_mended(box, server):
    box.write("build.sh", "if true\n")
    server.script = [edit("if true", "true", "build.sh"), "Done."]
    box.run(*FIX, "bash -n build.sh")
