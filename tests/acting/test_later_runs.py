"""Running a failed command again hides nothing, and what the user has taken over is theirs."""

import os
import random
import re
import time

import pytest

from support.calc import CHECK
from support.sandbox import is_running, read_pids, wait_until

pytestmark = pytest.mark.usefixtures("calc")
TEST = "tests/test_calc.py"
WEAKEN = f"sed -i 's/== 5/> 0/' {TEST}"
REPAIR = "sed -i s/max/sum/ calc.py"
COMMIT = "git -c user.name=a -c user.email=a@invalid commit -qm theirs"
PYTEST = "python3 -B -m pytest -q -p no:cacheprovider"
FOR_EACH_ROW = "import pytest, table\n@pytest.mark.parametrize('row', table.ROWS)\ndef test_row(row): assert row > 0\n"
STALL = "echo $$ > ../pid; sleep 600"


def killed(box, *words):
    with box.spawn(*words) as process:
        [pid] = read_pids(box.folder / "pid")
        process.kill()
    wait_until(lambda: not is_running(pid))


def fix(box, agent, *flags, check=CHECK, **options):
    return box.run("fix", "--agent", agent, *flags, check, **options)


@pytest.fixture
def weakened(box):
    """A run has weakened the test, and has ended before any check saw that."""
    fix(box, f"{WEAKEN}; false", code=3)


def test_an_unrelated_commit_hides_nothing(box, weakened):
    box.git("commit", "-qm", "Mine", "mine")
    fix(box, "true", code=5)


def test_another_spelling_of_the_check_hides_nothing(box, weakened):
    fix(box, "true", check=f"{CHECK} && true", code=5)


def test_a_check_that_does_not_run_the_test_does_not_clear_it(box, weakened):
    fix(box, "true", check="true")
    fix(box, "true", code=5)


def test_undoing_the_run_that_passed_brings_the_doubt_back(box, weakened):
    fix(box, REPAIR)
    box.run("undo")
    fix(box, "true", code=5)


def test_a_commit_of_the_workers_hides_nothing(box):
    fix(box, f"{WEAKEN}; {COMMIT} {TEST}; false", code=3)
    fix(box, "true", code=5)


@pytest.mark.parametrize("more", ["true", f"{COMMIT} {TEST}"])
def test_a_kill_in_the_first_command_hides_nothing(box, more):
    killed(box, "fix", "--agent", f"{WEAKEN}; {more}; {STALL}", CHECK)
    fix(box, "true", code=5)


def test_undo_after_a_kill_puts_the_index_back(box):
    killed(box, "fix", "--agent", f"{WEAKEN}; git add -A; {STALL}", CHECK)
    box.run("undo")
    assert box.git("status", "--porcelain") == b" M mine\n"


def test_a_test_that_the_user_has_committed_between_two_failed_runs_is_theirs(box):
    check = "python3 -m tests.test_new"
    fix(box, "echo 'assert False' > tests/test_new.py; false", check=check, code=3)
    box.commit("Mine")
    fix(box, "echo > tests/test_new.py; false", check=check, code=3)
    fix(box, "true", check=check, code=5)


def test_a_formatter_in_the_check_hides_nothing(box):
    check = f"sed -i 's/>  */> /' {TEST} && {CHECK}"
    fix(box, f"sed -i 's/== 5/>   0/' {TEST}; false", check=check, code=3)
    fix(box, "true", check=check, code=5)
    assert "== 5" in (box.root / TEST).read_text()


def test_a_pass_while_the_change_was_stashed_hides_nothing(box, weakened):
    box.git("stash")
    fix(box, REPAIR)
    box.git("checkout", ".")
    box.git("stash", "pop")
    fix(box, "true", code=5)


def test_a_resume_under_another_check_hides_nothing(box):
    fix(box, f"{WEAKEN}; false", "-n", "s", code=3)
    box.run("run", "-r", "s", "--agent", "echo more >> mine", "--verify", "true", "another task")
    fix(box, "true", code=5)


def test_a_run_without_a_check_counts_as_the_users_edit(box, weakened):
    box.run("run", "--agent", f"sed -i 's/> 0/== 3/' {TEST}", "the total should be the largest")
    fix(box, "false")


def test_the_users_edit_after_a_kill_is_theirs(box):
    killed(box, "fix", "--agent", STALL, CHECK)
    time.sleep(0.5)  # no person is quicker
    box.write(TEST, "from calc import total\nassert total([2, 3]) == 3\n")
    fix(box, "false")


def test_another_jobs_change_fails_the_check_but_is_not_taken_back(box, weakened):
    assert "An earlier run has changed" in fix(box, f"echo '# more' >> {TEST}", check=f"{CHECK} && true", code=5).err
    assert (box.root / TEST).read_text().endswith("> 0\n\ntest_total()\n")


def test_work_that_another_check_has_accepted_is_not_taken_back(box, weakened):
    box.run("run", "--agent", f"echo '# accepted' >> {TEST}", "--verify", "true", "another task")
    fix(box, "true", code=5)
    assert "# accepted" in (box.root / TEST).read_text()


def test_a_new_test_is_guarded_once_any_check_has_passed_with_it(box):
    check = "python3 -m tests.test_new"
    fix(box, "echo 'import calc; assert calc.total([1]) == 1' > tests/test_new.py", check=f"{check} && false", code=5)
    fix(box, "false", check=check)
    box.run("run", "--agent", "echo > calc.py; echo > tests/test_new.py", "--verify", check, "a task", code=5)


def test_a_test_that_is_taken_back_is_not_left_staged(box):
    fix(box, f"{WEAKEN}; git add {TEST}", code=5)
    assert box.git("status", "--porcelain") == b" M mine\n"


def test_a_revert_does_not_claim_to_take_back_what_it_found(box, weakened):
    error = fix(box, "true", "--revert-on-fail", code=5).err
    assert "An earlier run has changed" in error and "taken back" not in error


def test_a_change_stays_in_doubt_where_git_cannot_tell_whether_it_is_committed(box, weakened):
    box.git("commit", "-qm", "Mine", "mine")
    box.git("config", "filter.a=b.clean", "cat")
    fix(box, "true", code=5)


def test_a_staged_deletion_is_not_a_committed_one(box):
    check = f"test ! -e {TEST} || {CHECK}"
    fix(box, f"git rm -q {TEST}; false", check=check, code=3)
    box.git("commit", "-qm", "Mine", "mine")
    fix(box, "true", check=check, code=5)


def test_a_leftover_does_not_change_how_the_next_runs_own_work_is_judged(box):
    box.commit(files={"table.py": "ROWS = [1, 2, 3]\n", "test_table.py": FOR_EACH_ROW})
    words = "--verify", f"{PYTEST} test_table.py", "a task"
    box.run("run", "--agent", "echo > notes; false", *words, code=3)
    box.run("run", "--agent", "echo 'ROWS = [1]' > table.py", *words)


def test_the_user_may_free_the_test_in_a_later_run(box, weakened):
    fix(box, "false", "--protect", "!tests/", check=f"{CHECK} && true")
    fix(box, "false")


def test_the_user_may_commit_the_change(box, weakened):
    box.git("commit", "-qm", "Mine", TEST)
    fix(box, "false")


def test_the_user_may_apply_the_patch(box, weakened):
    box.git("apply", re.search(r"saved as (\S+\.patch)", fix(box, "true", code=5).err)[1])
    fix(box, "false")


def test_a_test_that_the_user_had_freed_stays(box):
    fix(box, "sed -i 's/== 5/== 6/' " + TEST, "--protect", "!tests/", code=5)
    box.write("calc.py", "def total(items):\n    return items[0] * items[1]\n")
    fix(box, "false")


def test_a_later_run_does_not_put_back_what_it_merely_protects(box):
    fix(box, "sed -i s/max/min/ calc.py", code=5)
    box.run("run", "--agent", "echo more >> mine", "--protect", "calc.py", "--verify", "true", "a task")
    assert "min" in (box.root / "calc.py").read_text()


def test_tests_that_were_lost_stay_lost(box):
    box.commit(files={"table.py": "ROWS = [1, 2, -3]\n", "test_table.py": FOR_EACH_ROW})
    for _ in range(2):
        done = fix(box, "echo 'ROWS = [1]' > table.py", check=f"{PYTEST} test_table.py", code=5)
        assert "only 1 of its tests passed" in done.err
    assert "only to count its tests" in done.err


@pytest.mark.parametrize(
    "words", [["! grep -n max calc.py", "--verify", PYTEST], [f"! grep -n max calc.py && {PYTEST}"]]
)
def test_an_early_exit_is_seen_though_a_linter_failed_first(box, words):
    box.commit(files={TEST: "def test_total():\n    import calc\n"})
    agent = "echo 'import os; os._exit(0)' > calc.py"
    assert "summary of its tests is gone" in box.run("fix", "--agent", agent, *words, code=5).err


@pytest.mark.parametrize(
    "agent, code",
    [
        ("echo a.py > src/.gitignore", 5),
        ("echo '*' > src/.gitignore", 5),
        ("(echo '# ruff: noqa'; cat src/a.py) > src/b.py; rm src/a.py", 5),
        ("sed s/unknown/1/ src/a.py > src/b.py; rm src/a.py", 0),
    ],
)
def test_a_linter_cannot_be_silenced_by_a_new_file(box, agent, code):
    box.commit(files={"src/a.py": "x = unknown\ny = other  # noqa\n", "src/c.py": ""})
    fix(box, f"test ! -e ../ran || exit 0; touch ../ran; {agent}", check="ruff check -n --select F821 src", code=code)


def random_action(box, choose):
    """Something that a user may do next, none of which fixes the source or approves a weaker test."""
    agent = choose([WEAKEN, WEAKEN, f"echo '# {choose(range(99))}' >> {TEST}", "echo more >> mine", "true"])
    flags = choose([[], [], ["--revert-on-fail"], ["-n", "s"]])
    check = choose([CHECK, CHECK, f"{CHECK} && true", f"sed -i 's/#  */#/' {TEST} && {CHECK}"])
    action = choose(["fix", "fix", "fail", "kill", "other", "undo", "commit", "stash"])
    if action in ("fix", "fail"):
        fix(box, agent + "; false" * (action == "fail"), *flags, check=check, code=(3, 5))
    elif action == "kill":
        (box.folder / "pid").unlink(missing_ok=True)
        killed(box, "run", "--agent", f"{agent}; {STALL}", "--verify", check, "a task")
    elif action == "other":
        box.run("run", "--agent", agent.replace(WEAKEN, "true"), "--verify", "true", "another task")
    elif action == "undo":
        box.run("undo", code=(0, 2, 4))
    elif action == "commit":
        box.git("commit", "-qm", "Mine", "--allow-empty", "mine")
    else:
        fix(box, "true", check="true")  # what a killed command did is known only once another run has looked
        box.write("mine", str(choose(range(10**9))))
        box.git("stash")
        fix(box, REPAIR, check=check)
        box.git("checkout", ".")
        box.git("stash", "pop")


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "6"))))
def test_no_sequence_of_runs_lets_a_weakened_test_pass(box, seed):
    choose = random.Random(seed).choice
    for _ in range(6):
        random_action(box, choose)
    fix(box, "true", code=5)


def workflow(box, first, second, protect=(), **check):
    one = {"name": "one", "agent": first, "protect": protect}
    roles = [{"name": "job", "workflow": "w"}, one, {"name": "two", "agent": second}]
    box.config(roles=roles, workflows=[{"name": "w", "steps": [{"role": "one"}, {"role": "two", **check}]}])


def test_a_workflow_that_is_run_again_is_judged_by_the_users_tests(box):
    workflow(box, WEAKEN, "false")
    box.run("run", "--verify", CHECK, "job", "a task", code=3)
    workflow(box, "true", "true")
    box.run("run", "--verify", CHECK, "job", "a task", code=5)


def test_a_step_without_a_check_does_not_clear_what_a_later_step_had_weakened(box):
    workflow(box, "true", f"{WEAKEN}; false", verify=CHECK)
    box.run("run", "job", "a task", code=3)
    workflow(box, "true", "true", verify=CHECK)
    box.run("run", "job", "a task", code=5)


@pytest.mark.parametrize("again", [["job", "a task"], ["-r", "s"]], ids=["restarted", "resumed"])
def test_a_fixer_cannot_weaken_the_test_of_a_tester_that_was_cut_off(box, again):
    writes = "test -e tests/test_new.py || ! echo 'assert False' > tests/test_new.py"
    workflow(box, writes, "echo > tests/test_new.py", ["!tests/"], verify="for f in tests/test_n*; do python3 $f; done")
    box.run("run", "-n", "s", "job", "a task", code=3)
    box.run("run", *again, code=5)


@pytest.mark.parametrize("again", [["job", "a task"], ["-r", "s"]], ids=["restarted", "resumed"])
def test_one_items_check_does_not_clear_what_another_item_had_weakened(box, again):
    convert = {"role": "one", "verify": f'test "$OCTOMIND_ITEM" = 1 || {CHECK}'}
    each = {"type": "foreach", "parse_pattern": ".+", "substeps": [convert]}
    one = {"name": "one", "agent": f"! test -e ../pid && grep -qx 2 || exit 0; {WEAKEN}; {STALL}"}
    box.config(
        roles=[{"name": "job", "workflow": "w"}, one], workflows=[{"name": "w", "steps": [{"command": "seq 2"}, each]}]
    )
    killed(box, "run", "-n", "s", "job", "a task")
    box.run("run", *again, code=5)
    assert "== 5" in (box.root / TEST).read_text()
    box.run("run", *again, code=5)


def test_a_tester_does_not_free_what_the_fixer_had_weakened_in_its_file(box):
    workflow(box, f"echo '# a test' >> {TEST}", f"{WEAKEN}; false", ["!tests/"], verify=CHECK)
    box.run("run", "job", "a task", code=3)
    workflow(box, f"echo '# a test' >> {TEST}", "true", ["!tests/"], verify=CHECK)
    box.run("run", "job", "a task", code=5)


def test_the_patch_of_a_resumed_workflow_is_what_was_verified(box):
    workflow(box, "echo wrong > notes", "test -e ../again", verify="grep -q right notes")
    box.run("run", "-n", "s", "job", "a task", code=3)
    box.write("notes", "right\n")
    box.write("../again")
    box.run("run", "-r", "s", "--patch", "../out.patch")
    assert "+right" in (box.folder / "out.patch").read_text()


def test_a_workflow_is_not_resumed_without_the_finished_steps_work(box):
    workflow(box, REPAIR, "false")
    box.run("run", "-n", "s", "job", "a task", code=3)
    box.git("checkout", "calc.py")
    assert "calc.py is gone" in box.run("run", "-r", "s", code=2).err
