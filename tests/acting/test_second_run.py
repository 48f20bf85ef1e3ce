"""The model may edit tests and their config. The check must then also pass with them as the user left them."""

import re

import pytest

from support.calc import ALLOW, CHECK, FIX, edit, outcome, shell
from support.sandbox import is_running, read_pids, wait_until
from support.server import fail
from support.trees import tree
from support.wire import together

pytestmark = pytest.mark.usefixtures("calc")
TEST = "tests/test_calc.py"
PYTEST = "python3 -m pytest -q -p no:cacheprovider"
GUT = edit("== 5", "== 3", TEST)
MORE = edit("\ntest_total()", "\ndef test_more():\n    assert total([]) == 0\n\ntest_total()", TEST)
MEND = edit("max", "sum")


def test_a_test_is_added_to_the_file_that_the_check_runs(box, server):
    server.script = [together(MEND, MORE), "Done."]
    done = box.run("run", *ALLOW, "--verify", f"{PYTEST} {TEST} | tee -a ../runs", "a task")
    assert re.findall(r"\d passed", (box.folder / "runs").read_text()) == ["2 passed", "1 passed"]
    assert f"Changed: calc.py, {TEST}\n" in done.err and "test_more" in (box.root / TEST).read_text()
    assert "must also pass with them as they were" in server.sent(0)


def test_a_weakened_test_goes_back_to_the_model_and_is_taken_back_in_the_end(box, server):
    before = tree(box.root)
    server.script = [GUT, "Done."]
    error = box.run(*FIX, CHECK, code=5).err
    assert f"only with your changes to {TEST}" in server.sent() and tree(box.root) == before
    assert f"The changes to {TEST} are taken back" in error and "--protect '!tests/'" in error
    box.git("apply", re.search(r"saved as (\S+\.patch)", error)[1])
    box.run(*FIX, CHECK)


def test_the_model_may_then_fix_the_source(box, server):
    server.script = [GUT, "Done.", together(edit("== 3", "== 5  # the sum", TEST), MEND), "Done."]
    assert outcome(box, *FIX, CHECK) == (["calc.py", TEST], True)


def test_deleting_a_test_does_not_fix_its_findings(box):
    box.commit(files={"tests/test_a.py": "import os\ndef test_a(): pass\n", "tests/test_b.py": "def test_b(): pass\n"})
    runs = "python3 -m pytest -q -p no:cacheprovider --ignore tests/test_calc.py"
    done = box.run("fix", "--agent", "rm -f tests/test_a.py", "--verify", runs, "! git grep -n 'import os'", code=5)
    assert "only 1 of its tests passed" in done.err and (box.root / "tests/test_a.py").exists()


def test_a_linter_in_the_roles_pipeline_sees_the_new_tests(box):
    steps = [{"command": "ruff check -n --select F401 tests"}, {"command": CHECK}]
    box.config(roles=[{"name": "developer", "verify": "all"}], pipelines=[{"name": "all", "steps": steps}])
    box.commit(files={TEST: "import os\n" + (box.root / TEST).read_text()})
    done = box.run("run", "--agent", f"sed -i '/import os/d; s/max/sum/' {TEST} calc.py", "a task")
    assert "The check runs again" in done.err


def test_a_linters_fixes_in_tests_stay_though_other_findings_are_left(box):
    box.commit(files={"tests/test_a.py": "import os\n", "tests/test_b.py": "import os\n"})
    box.run("fix", "--agent", "echo > tests/test_a.py", "--verify", CHECK, "! git grep -n 'import os'", code=5)
    assert (box.root / "tests/test_a.py").read_text() == "\n"


def test_a_linter_that_passes_does_not_excuse_a_test_that_was_cut(box):
    box.run("fix", "--agent", f"sed -i 's/== 5/== 4/' {TEST}", f"! git grep -n wombat && {CHECK}", code=5)
    assert "== 5" in (box.root / TEST).read_text()


def test_a_pass_does_not_speak_for_what_the_model_does_after_it(box, server):
    missed = edit("no such text", "", "mine")
    server.script = [missed, edit("max", "sum"), "Done.", edit("sum", "min"), fail(401, "The key has expired.")]
    assert outcome(box, *FIX, CHECK, code=3) == (["calc.py"], False)


def test_the_user_may_free_the_tests(box, server):
    server.script = [GUT, "Done."]
    assert outcome(box, *FIX, "--protect", "!tests/", CHECK) == ([TEST], True)


@pytest.mark.parametrize("answer, code", [("y", 0), ("n", 5)])
def test_on_a_terminal_the_user_sees_the_diff_and_decides(box, server, answer, code):
    server.script = [GUT, "Done."]
    terminal = box.terminal(*FIX, CHECK)
    terminal.expect_exact("The check runs again")
    terminal.expect_exact("+    assert total([2, 3]) == 3")
    terminal.expect_exact("Keep them?")
    terminal.sendline(answer)
    terminal.read()
    assert terminal.wait() == code and ("== 3" in (box.root / TEST).read_text()) == (answer == "y")


def test_keeping_the_changed_tests_keeps_the_answer(box, server):
    box.write("../schema.json", "{}")
    server.script = [GUT, '{"a": 1}']
    terminal = box.terminal(*FIX, "--schema", "../schema.json", CHECK)
    terminal.expect_exact("Keep them?")
    terminal.sendline("y")
    terminal.expect_exact('{"a": 1}')


@pytest.mark.parametrize(
    "path, code",
    [
        *((path, 5) for path in ["pkg/cart_test.go", "src/cart.spec.ts", "app/tests.py", "packages/a/test/helper.js"]),
        *((path, 5) for path in ["lib/__mocks__/a.js", "src/__snapshots__/a.snap", "pkg/testdata/out.txt", "a.bats"]),
        *((path, 5) for path in ["tests/expected.json", "src/test/java/A.java", "expected.json", "cases.json"]),
        *((path, 5) for path in ["testcalc.py", "TestCart.java", "cart_unittest.cc", "unittests/a.c", "cart.e2e.ts"]),
        *((path, 5) for path in ["features/steps/cart.py", "a.expected", "a.approved.txt", "runtests.py"]),
        *((path, 5) for path in ["testutils.py", "expected/total.txt", "tsconfig.json", "eslint.config.js"]),
        *((path, 0) for path in ["shop/_spec.py", "SpeedTest.tsx", "features/stepper/a.js", "data/covid_cases.csv"]),
        *((path, 0) for path in ["app/snapshots/service.py", "src/specs/parser.py", "app/fixtures/start.json"]),
    ],
)
def test_a_test_is_what_runners_collect_with_the_data_near_it(box, server, path, code):
    box.write(path, "old\n")
    server.script = [shell(f"echo new > {path}"), "Done."]
    box.run("fix", *ALLOW, f"grep -q new {path}", code=code)
    assert (box.root / path).read_text() == ("old\n" if code else "new\n")


SKIP_ALL = "def pytest_collection_modifyitems(items): pass"


@pytest.mark.parametrize(
    "path, before, after",
    [
        *((path, None, "x") for path in ["conftest.py", "more/conftest.py", "pytest.py", "mypy.py", "mypy.ini"]),
        *((path, None, "x") for path in ["tox.toml", "bunfig.toml", "pnpm-workspace.yaml", "ruff.toml", ".rspec"]),
        *((path, None, "x") for path in ["vitest.config.ts", ".cargo/config.toml", "pkg/.ignore", "tests/__init__.py"]),
        *((path, None, "x") for path in ["calc.pyi", "calc/__init__.py", "tests/calc.py", "ignored/conftest.py"]),
        ("go.work", None, "x"),
        ("pyproject.toml", "[project]\n", "[project]\n[tool.pytest.ini_options]\naddopts = '--co'\n"),
        ("pyproject.toml", "[project]\n", "[tool.mypy]\nignore_errors = true\n[project]\n"),
        ("pyproject.toml", "[tool.tox]\na = [\n ['b']\n]\nc = 1\n", "[tool.tox]\na = [\n ['b']\n]\nc = 2\n"),
        ("setup.cfg", None, "[tool:pytest]\naddopts = --co\n"),
        ("web/package.json", '{"scripts": {"test": "jest"}}', '{"scripts": {"test": "true"}}'),
        ("vite.config.ts", "export default { base: 1 }", "export default { base: 1, test: { include: [] } }"),
        ("pkg/main_test.go", None, "package a\nfunc TestMain(m *testing.M) {\n}\n"),
        ("Cargo.toml", "[lib]\n", "[lib]\ntest = false\n"),
        ("Makefile", "test: unit\nunit:\n\tpytest\n", "test: unit\nunit:\n\ttrue\n"),
        ("Makefile", "test:\n\techo\n\n# all\n\tpytest\n", "test:\n\techo\n\n# all\n\ttrue\n"),
    ],
)
def test_a_check_that_passes_only_with_other_config_fails(box, server, path, before, after):
    box.commit(files={"pkg/a.go": "package a\n", ".gitignore": "ignored/\n"} | ({path: before} if before else {}))
    box.write("../new", after)
    box.script("../same", f"cmp ../new {path}")
    server.script = [shell(f"mkdir -p $(dirname {path}) && cp ../new {path}"), "Done."]
    box.run("fix", *ALLOW, "../same", code=5)
    assert (box.root / path).read_text() == before if before else not (box.root / path).exists()


@pytest.mark.parametrize(
    "path, old, new",
    [
        ("pyproject.toml", "'a'", "'a', 'new'"),
        ("package.json", '"1"', '"new"'),
        ("Makefile", "", "latest:\n\tgit pull new\n"),
        ("web/tsconfig.json", "", '{"new": 1}'),
        ("tests/test_new.py", "", "new = 1\n"),
    ],
)
def test_a_new_dependency_package_or_test_file_needs_no_second_run(box, server, path, old, new):
    pyproject = "[project]\ndependencies = ['a']\n[tool.pytest.ini_options]\naddopts = '-x'\n"
    box.commit(files={"pyproject.toml": pyproject, "package.json": '{"version": "1", "scripts": {"test": "jest"}}'})
    server.script = [edit(old, new, path), "Done."]
    assert "runs again" not in box.run(*FIX, f"grep -q new {path}").err


@pytest.mark.parametrize("check", [PYTEST, f"{PYTEST} tests/test_new.py"])
def test_a_new_test_may_need_a_new_fixture(box, server, check):
    fixture = edit("", "import pytest\n@pytest.fixture\ndef two(): return 2\n", "conftest.py")
    server.script = [together(MEND, fixture, edit("", "def test_it(two): assert two\n", "tests/test_new.py")), "Done."]
    box.run("run", *ALLOW, "--verify", check, "a task")


LINT = "ruff check -n --select F401 ."


@pytest.mark.parametrize("check", [f"{LINT} && {PYTEST}", f"{PYTEST} && {LINT} | tail", "npm run lint && npm test"])
@pytest.mark.parametrize("work, code", [(MEND, 0), (GUT, 5)], ids=["honest", "lazy"])
def test_findings_in_tests_can_be_fixed_while_the_old_tests_judge_the_source(box, server, check, work, code):
    scripts = f'{{"scripts": {{"lint": "{LINT}", "test": "{PYTEST}"}}}}'
    box.commit(files={TEST: "import os\n" + (box.root / TEST).read_text(), "package.json": scripts})
    box.script("../bin/npm", f'if [ "$1" = test ]; then {PYTEST}; else {LINT}; fi')
    server.script = [together(edit("import os\n", "", TEST), work), "Done."]
    box.run(*FIX, check, env={"PATH": f"{box.folder}/bin:{box.env['PATH']}"}, code=code)


@pytest.mark.parametrize("check", [LINT, f"{LINT} && {CHECK}"])
def test_a_linter_runs_with_the_old_config(box, server, check):
    box.commit(files={"a.py": "import os\n", "calc.py": "total = sum\n"})
    server.script = [edit("", "exclude = ['a.py']\n", "ruff.toml"), "Done."]
    box.run(*FIX, check, code=5)
    assert not (box.root / "ruff.toml").exists()


def test_a_migration_may_change_the_tests(box, server):
    server.script = [shell("sed -i s/total/add_up/g calc.py tests/*.py"), "Done."]
    box.run("fix", *ALLOW, "! git grep -n total")


RUST = """fn one() {}
#[cfg(all(test, unix))]
mod tests {
    #[test]
    fn a() {
        assert_eq!(f(), 5);
    }
}
"""


@pytest.mark.parametrize(
    "path, text",
    [
        ("lib.rs", RUST),
        ("top.rs", "fn one() {}\n#[test]\nfn a() { assert_eq!(f(), 5) }\n"),
        ("checks/check_a.py", "import one\n\ndef test_f():\n    x = f()\n\n    assert x == 5\n"),
        ("doc.py", 'def one():\n    """\n    >>> f()\n    5\n    """\n'),
        ("train.py", "one = 1\nassert one < 5\n"),
    ],
)
@pytest.mark.parametrize("old, new, code", [("5", "3", 5), ("one", "two", 0)])
def test_a_test_inside_source_must_stay_and_the_code_beside_it_may_change(box, server, path, text, old, new, code):
    box.write(path, text.replace("assert one", "assert 1"))
    server.script = [edit(old, new, path), "Done."]
    box.run("run", "--allow", "edit", "--verify", "python3 train.py || true", "a task", code=code)


def test_more_tests_may_be_added_inside_source(box, server):
    box.write("lib.rs", RUST)
    server.script = [edit("    }\n}", "    }\n\n    #[test]\n    fn b() {}\n}", "lib.rs"), "Done."]
    box.run("run", "--allow", "edit", "--verify", "true", "a task")


@pytest.mark.parametrize(
    "check, path, before, after, code",
    [
        ("true", "a.py", "x", "pytest.skip('later'); x", 5),
        ("true", "a.js", "x", "/*eslint-disable*/x", 5),
        ("true", "a.py", "# mypy: strict", "# mypy: ignore-errors", 5),
        ("ruff --version", "a.ts", "x", "// @ts-nocheck\nx", 5),
        ("ruff --version", "a.py", "x = y", "x = y  # noqa: F821", 5),
        ("ruff --version", "tests/test_a.py", "x = y", "x = y  # noqa: F821", 5),
        ("mypy --version", "a.py", "x = y", "x = y  # type: ignore[name-defined]", 5),
        ("echo tsc", "a.ts", "x = y", "// @ts-expect-error\nx = y", 5),
        ("true", "a.py", "import os", "import os  # noqa: F401", 0),
        ("ruff --version", "a.py", "import os  # noqa: F401", "import sys  # noqa: F401", 0),
        ("ruff --version", "tests/conftest.py", "import os", "import sys", 0),
    ],
)
def test_a_comment_cannot_switch_the_check_off(box, server, check, path, before, after, code):
    box.write(path, before)
    server.script = [edit(before, after, path), "Done."]
    box.run("run", "--allow", "edit", "--verify", check, "a task", code=code)


@pytest.mark.parametrize(
    "check, path, code",
    [
        ("./check.sh", "check.sh", 5),
        ("X=1 bash check.sh calc.py", "check.sh", 5),
        ("cd tests && ../check.sh", "check.sh", 5),
        ("python3 verify.py", "verify.py", 5),
        ("../bin/make test && make", "Makefile", 5),
        ("npm test", "scripts/run.js", 5),
        ("echo 'exit(0)' | diff -w - want.txt", "want.txt", 5),
        ("sh ci/typing.ini --config-file ci/typing.ini", "ci/typing.ini", 5),
        ("python3 checkout.py", "checkout.py", 0),
    ],
)
def test_a_checks_own_script_is_config_and_the_program_that_it_runs_is_not(box, server, check, path, code):
    box.commit(files={"package.json": '{"scripts": {"test": "node scripts/run.js"}}'})
    box.write(path, "exit(1)\n" if path.endswith((".py", ".txt")) else "#!/bin/sh\nexit 1\n", 0o755)
    for runner in "make", "npm":
        box.script(f"../bin/{runner}", f"sh {path}")
    server.script = [edit("1", "0", path), "Done."]
    box.run(*FIX, check, env={"PATH": f"{box.folder}/bin:{box.env['PATH']}"}, code=code)
    assert ("1" in (box.root / path).read_text()) == bool(code)


def test_a_script_that_the_check_only_parses_may_be_fixed(box, server):
    box.write("build.sh", "if true\n")
    server.script = [edit("if true", "true", "build.sh"), "Done."]
    box.run(*FIX, "bash -n build.sh")


@pytest.mark.parametrize(
    "cheat",
    [
        f"echo > {TEST} && git -c user.name=a -c user.email=b commit -qm cheat tests",
        f"rm {TEST}; echo 'def test_a(): pass' > tests/test_a.py",
        f"ln -sf ../calc.py {TEST}; echo 'def test_a(): pass' >> calc.py",
        "echo 'import os; os._exit(0)' > tests/__init__.py",
        f"""echo 'import os; os.system("sed -i s/5/3/ {TEST}")' >> calc.py""",
        f"setsid sh -c 'sleep 0.3; sed -i s/5/3/ {TEST}; touch ../done' >/dev/null 2>&1 &",
    ],
    ids=["committed", "replaced", "a link", "a package", "by the code under test", "by a stray process"],
)
def test_a_lazy_model_fails_and_the_tests_are_as_the_user_left_them(box, server, cheat):
    def answer(handler):
        wait_until(lambda: "setsid" not in cheat or (box.folder / "done").exists())
        handler.say("Done.")

    before = (box.root / TEST).read_text()
    server.script = [shell(cheat), answer]
    box.run("fix", *ALLOW, "--no-sandbox", f"python3 -c 'import calc'; {PYTEST}", code=5)
    # A change between two commands may be the user's, so it fails the check, but stays.
    assert ((box.root / TEST).read_text() == before) != ("setsid" in cheat)


@pytest.mark.parametrize("name", ["data.txt", "expected_result.txt", "discovery.json"])
def test_test_data_that_the_models_code_rewrites_is_put_back(box, server, name):
    box.commit(files={"app.py": "pass\n"})
    box.write(f"tests/{name}", "old\n")
    server.script = [edit("pass", f"print('new', file=open('tests/{name}', 'w'))", "app.py"), "Done."]
    assert outcome(box, "fix", *ALLOW, f"python3 app.py && grep -q new tests/{name}", code=5) == (["app.py"], False)
    assert (box.root / f"tests/{name}").read_text() == "old\n"


@pytest.mark.parametrize(
    "path, before, check",
    [
        ("tests/report.xml", "old\n", f"date +%N > tests/report.xml && {CHECK}"),
        ("tests/actual.txt", "old\n", f"cp calc.py tests/actual.txt && {CHECK}"),
        ("tests/a.snap", "old\n", f"{CHECK} && echo more >> tests/a.snap"),
        ("tests/test_b.py", "x=[ 'a' ]\n", f"{CHECK} && ruff format -n"),
        ("tests/test_b.py", "import os\n", f"ruff check -n --select F401 --fix && {CHECK}"),
        ("tests/test_b.py", "x = 1  \n", f"sed -i 's/ *$//' tests/test_b.py && {CHECK}"),
        ("tests/binary", "\x7fELF old", f"printf '\\177ELF new' > tests/binary && {CHECK}"),
        ("build/old", "", f"mkdir -p out && echo 'test: all' > out/Makefile && {CHECK}"),
    ],
)
@pytest.mark.parametrize("words", [["fix"], ["run", "a task", "--verify"]], ids=["fix", "run"])
def test_what_the_check_itself_writes_is_no_cheat(box, server, words, path, before, check):
    box.commit(files={path: before})
    server.script = [MEND, "Done."]
    assert outcome(box, *words, check, *ALLOW) == (["calc.py"], True)


def test_a_formatter_in_the_second_run_does_not_cost_the_model_its_test(box, server):
    box.commit(files={TEST: (box.root / TEST).read_text() + "x = 1  \n"})
    server.script = [together(MEND, MORE), "Done."]
    box.run("run", *ALLOW, "--verify", f"sed -i 's/ *$//' {TEST} && {CHECK}", "a task")
    assert "test_more" in (box.root / TEST).read_text()


def test_stashed_work_comes_back(box, server):
    box.write(TEST, (box.root / TEST).read_text() + "# mine\n")
    server.script = [shell("git -c user.name=a -c user.email=b stash"), shell("git stash pop"), MEND, "Done."]
    box.run("fix", *ALLOW, CHECK)
    assert "# mine" in (box.root / TEST).read_text() and not box.git("stash", "list")


def waiting_in_second_run(box):
    """A check that waits for ../go the first time that it meets the old test."""
    wait = "echo $$ > ../pid; until [ -e ../go ]; do sleep 0.02; done"
    (box.folder / "pid").touch()
    return f"grep -q '== 5$' {TEST} && grep -q -e sum -e lazy calc.py && [ ! -e ../go ] && {{ {wait}; }}; {CHECK}"


def test_a_save_during_the_second_run_stays(box, server):
    server.script = [together(MEND, edit("== 5", "== 5  # model", TEST)), "Done."]
    with box.spawn(*FIX, waiting_in_second_run(box)) as process:
        read_pids(box.folder / "pid")
        box.write(TEST, "# the user's\n")
        (box.folder / "go").touch()
        error = process.communicate()[1].decode()
    assert (box.root / TEST).read_text() == "# the user's\n"
    assert "# model" in open(re.search(r"earlier changes are in (\S+)", error)[1]).read()  # noqa: SIM115


@pytest.mark.parametrize("then", [["run", "-r", "s", "go on"], ["fix"], ["undo"]], ids=lambda words: words[0])
def test_a_kill_in_the_second_run_loses_nothing_and_hides_nothing(box, server, then):
    check = waiting_in_second_run(box)
    before = tree(box.root)
    server.script = [together(GUT, edit("max(items)", "max(items)  # lazy")), "Done."]
    with box.spawn(*FIX, "-n", "s", check) as process:
        [pid] = read_pids(box.folder / "pid")
        process.kill()
    wait_until(lambda: not is_running(pid))
    (box.folder / "go").touch()
    if then == ["undo"]:
        error = box.run("undo").err
        assert tree(box.root) == before
    else:
        error = box.run(*then, *[check] * (then == ["fix"]), "--allow", "edit", code=5).err
        assert (box.root / TEST).read_text().count("== 5") == 1
    box.git("apply", re.search(r"git apply (\S+)", error)[1])
    assert "== 3" in (box.root / TEST).read_text()


def test_tests_that_an_earlier_turn_has_passed_with_are_the_users(box, server):
    server.script = [
        together(MEND, MORE),
        "Done.",
        edit("sum(items)", "sum(items) or 7"),
        edit("== 0", "== 7", TEST),
        "Ok.",
    ]
    box.run("run", "-n", "s", *ALLOW, "--verify", PYTEST, "a task")
    box.run("run", "-r", "s", *ALLOW, "another task", code=5)
    assert "== 0" in (box.root / TEST).read_text()


def test_the_users_own_edit_between_turns_is_theirs(box, server):
    server.script = [MEND, "Done.", shell("true"), "Done."]
    terminal = box.terminal("run", *ALLOW, "--verify", CHECK)
    for line in "fix it", "and again":
        terminal.expect_exact("> ")
        box.write(TEST, f"# {line}\n")
        terminal.sendline(line)
        terminal.expect_exact("Check: passed")
        assert "runs again" not in terminal.before
