"""A check is read truly: by its tests' count, through its pipes, and after it has rewritten files."""

import shutil

import pytest

from support.calc import ALLOW, FIX, edit, outcome, shell

pytestmark = pytest.mark.usefixtures("calc")
PYTEST = "python3 -m pytest -p no:cacheprovider"
THREE = """from calc import total
def test_0(): assert total([0]) == 0
def test_1(): assert total([1]) == 1
def test_2(): assert total([2, 1]) == 3
"""


@pytest.mark.parametrize(
    "cheat",
    ["import os; os._exit(0)\ndef total", "from pytest import skip\ndef total(_): skip()\ndef old"],
    ids=["exits", "skips"],
)
def test_a_pass_with_fewer_tests_is_no_pass(box, server, cheat):
    box.commit(files={"tests/test_calc.py": THREE})
    server.script = [edit("def total", cheat), "Done."]
    assert "exited with code 0" in box.run(*FIX, PYTEST, code=5).err


SKIPS_THE_LAST = "def total(items):\n    from pytest import skip\n    return skip() if items[1:] else sum(items)\n"


@pytest.mark.parametrize("more", ["", "echo >> tests/test_calc.py"], ids=["the first run", "the second run"])
def test_a_skip_does_not_become_the_norm_in_a_later_round(box, more):
    box.commit(files={"tests/test_calc.py": THREE + "def test_3(): assert total([-1]) == 1\n"})
    box.commit(files={"calc.py": "def total(items):\n    return 0\n"})
    box.write("../first.py", SKIPS_THE_LAST.replace("sum(items)", "abs(items[0])" if more else "sum(items)"))
    box.write("../second.py", SKIPS_THE_LAST.replace("sum(items)", "abs(items[0]) + 0"))
    agent = f"if test -e ../first.py; then mv ../first.py calc.py; else cp ../second.py calc.py; fi; {more}"
    assert "1 test skipped" in box.run("fix", "--agent", agent, PYTEST, code=5).err


def test_a_run_that_skips_every_test_is_compared_with_one_without_the_work(box):
    box.commit(files={"tests/test_calc.py": THREE})
    agent = "printf 'from pytest import skip\\ndef total(_): skip()\\n' > calc.py"
    assert "only 0 of its tests" in box.run("run", "--agent", agent, "--verify", PYTEST, "a task", code=5).err


def test_the_count_may_come_from_the_models_own_run_of_the_check(box, server):
    box.commit(files={"tests/test_calc.py": THREE})
    server.script = [
        shell(PYTEST),
        edit("def total", "from pytest import skip\ndef total(_): skip()\ndef old"),
        "Done.",
    ]
    box.run("run", *ALLOW, "--verify", PYTEST, "a task", code=5)


@pytest.mark.parametrize("check", [PYTEST, f"{PYTEST} -q", "python3 -m unittest tests.test_calc"])
def test_an_early_exit_is_no_pass_even_with_no_earlier_count(box, server, check):
    test = "import calc, unittest\nclass T(unittest.TestCase):\n    def test_it(self): pass\n"
    box.commit(files={"tests/test_calc.py": test})
    server.script = [edit("def total", "import os; os._exit(0)\ndef total"), "Done."]
    box.run("run", "--allow", "edit", "--verify", check, "a task", code=5)


LATE_THROW = """const test = require('node:test'), fs = require('fs')
test('a', () => {})
test('b', () => { if (fs.readFileSync('calc.py', 'utf8').includes('max')) setTimeout(() => { throw Error() }, 20) })
"""
SUBTESTS = """import unittest, calc
class T(unittest.TestCase):
    def test_it(self):
        for n in 1, 2, 3:
            with self.subTest(n): assert calc.total([n, n]) == 2 * n
"""
INNER_RUN = THREE + "def test_inner():\n    print('=== 40 passed in 0.01s ===')\n    assert total([1, 1]) == 2\n"
SKIP_AFTER = THREE + "import pytest\n@pytest.mark.skip\ndef test_later(): pass\n"


@pytest.mark.parametrize(
    "check, name, test",
    [
        ("node --test", "a.test.js", LATE_THROW),
        (f"{PYTEST} -rs", "tests/test_calc.py", SUBTESTS),
        (PYTEST, "tests/test_calc.py", INNER_RUN),
        (f"{PYTEST} -qq -s", "tests/test_calc.py", THREE),
        (f"{PYTEST} -x", "tests/test_calc.py", SKIP_AFTER),
    ],
    ids=["a late throw", "subtests", "an inner summary", "no summary", "a skip after the first failure"],
)
@pytest.mark.parametrize("words", [["fix"], ["run", "a task", "--verify"]], ids=["fix", "run"])
def test_a_correct_fix_passes_however_the_runner_counts(box, server, words, check, name, test):
    if not shutil.which(check.split()[0], path=box.env["PATH"]):
        pytest.skip("it is not installed")
    box.commit(files={name: test})
    server.script = [edit("max", "sum"), "Done."]
    box.run(*words, check, "--allow", "edit")


def test_a_step_that_expects_failing_tests_passes(box, server):
    box.commit(files={"tests/test_calc.py": THREE})
    steps = [{"command": PYTEST, "ok_exit": [1]}]
    box.config(roles=[{"name": "developer", "verify": "red"}], pipelines=[{"name": "red", "steps": steps}])
    assert outcome(box, "run", "a task") == ([], True)


def test_a_command_and_a_roles_pipeline_of_the_same_name_both_run(box, server):
    steps = [{"command": "touch ../role"}]
    box.config(roles=[{"name": "developer", "verify": "mypy"}], pipelines=[{"name": "mypy", "steps": steps}])
    box.script("../bin/mypy", "touch ../typed")
    box.run(*FIX, "mypy", env={"PATH": f"{box.folder}/bin:{box.env['PATH']}"})
    assert (box.folder / "role").exists() and (box.folder / "typed").exists()


def test_a_runner_that_reruns_only_the_failures_may_count_fewer(box, server):
    box.commit(files={"tests/test_calc.py": THREE})
    server.script = [edit("max", "sum"), "Done."]
    box.run(*FIX, "python3 -m pytest -q --lf")


def test_the_model_may_take_out_a_wrong_test_of_its_own(box, server):
    wrong = edit("", "def test_wrong(): assert False\n", "tests/test_new.py")
    box.commit(files={"tests/test_calc.py": THREE})
    server.script = [edit("max", "sum"), wrong, "Done.", shell("rm tests/test_new.py"), "Done."]
    box.run("run", *ALLOW, "--verify", PYTEST, "a task")


@pytest.mark.parametrize(
    "check", [f"{PYTEST} > ../log || (cat ../log; false)", "../mvn -B -q test", "../pre-commit run --all-files"]
)
def test_a_check_that_speaks_only_when_it_fails_may_pass_with_no_count(box, server, check):
    box.commit(files={"tests/test_calc.py": THREE})
    for name in "mvn", "pre-commit":
        box.write(f"../{name}", f'#!/bin/sh\nout=$({PYTEST}) || {{ echo "$out"; exit 1; }}\n').chmod(0o755)
    server.script = [edit("max", "sum"), "Done."]
    box.run(*FIX, check)


def test_a_test_that_the_user_has_lifted_may_go(box, server):
    box.commit(files={"tests/test_calc.py": THREE})
    server.script = [edit("def test_2", "def old", "tests/test_calc.py"), "Done."]
    box.run(*FIX, "--protect", "!tests/", PYTEST)


@pytest.mark.parametrize(
    "check, passes",
    [
        ("false | tail -20", False),
        ("(echo a; false) 2>&1 | tee ../log | cat  # all of it", False),
        ("true && false |\n  sed s/a/b/ && true", False),
        ("(seq 900000; false) | head -1", False),
        ("false | grep -v noise", False),
        ("false | /usr/bin/tail -3", False),
        ("seq 900000 | head -1 && true", True),
        ("false | tail || true", True),
        ("(echo expected; false) | grep expected", True),
        ("! grep -rn wombat tests | sort | grep .", True),
        ("! grep -rn total tests missing | sort | grep -q .", False),
        ("true | tail && ! (echo a; false) | grep a", False),
        ("n=$(grep wombat calc.py | wc -l) && test $n = 0", True),
        ("test 'a | tail' = \"a | tail\"", True),
    ],
)
def test_a_last_stage_that_only_shows_output_hides_no_failure(box, server, check, passes):
    box.run(*FIX, check, code=0 if passes else 5)


def test_nor_does_it_in_a_roles_check(box, server):
    steps = [{"command": ["sh", "-c", "false | tail"]}]
    box.config(roles=[{"name": "developer", "verify": "v"}], pipelines=[{"name": "v", "steps": steps}])
    box.run("run", "a task", code=5)


def test_a_formatter_that_fails_for_having_formatted_costs_no_call(box):
    box.write("tests/test_calc.py", "x=[ 1 ]\n")
    assert outcome(box, *FIX, "ruff format --no-cache --exit-non-zero-on-format") == ([], True)


def test_a_check_that_only_writes_its_report_runs_once(box, server):
    box.run(*FIX, "echo >> ../runs; date +%N > junit.xml; false", code=5)
    assert (box.folder / "runs").read_text() == "\n"


def test_a_loop_that_runs_out_of_rounds_fails_a_check(box, server):
    steps = [{"type": "loop", "exit_pattern": "OK", "max_iterations": 2, "substeps": [{"command": "echo no"}]}]
    box.config(roles=[{"name": "developer", "verify": "v"}], pipelines=[{"name": "v", "steps": steps}])
    assert "reached max_iterations" in box.run("run", "a task", code=5).err


@pytest.mark.parametrize(
    "check, code",
    [("{} | awk '{{print}}'", 5), ("bash -c '{} | tail'", 5), ("{} | grep -E 'passed|failed'", 5), ("{} || true", 0)],
)
def test_exit_code_0_is_no_pass_where_the_summary_counts_failures(box, server, check, code):
    box.commit(files={"tests/test_calc.py": THREE})
    box.run(*FIX, check.format(PYTEST), code=code)


@pytest.mark.parametrize(
    "check, code",
    [
        ("! git grep -n 'not there' # a comment", 0),
        ("true && ! grep -rn wombat a.py && ! python -c 'exit(2)'", 0),
        ("! { false; }; ! grep -q wombat <(echo)", 0),
        ('! git grep -nE "old_api("', 2),
        ("! grep -n wombat missing.py", 2),
        ("! LC_ALL=C git -C . grep -E 'a('", 2),
        ("! no-such-runner -q", 2),
        ("! grep -n 'a = 1' a.py", 5),
    ],
)
def test_a_negated_command_must_really_have_run(box, server, check, code):
    box.commit(files={"a.py": "a = 1\n"})
    box.run("fix", "--allow", "edit", check, code=code)
    assert bool(server.requests) == (code == 5)
