"""Runs in one tree keep to their own changes, whatever else happens meanwhile."""

import random
import subprocess
import sys
import threading

import pytest

from support.calc import ALLOW, edit, shell
from support.sandbox import PRODUCT, is_running, read_pids, wait_until
from support.server import ModelServer
from support.trees import CONTENTS, NAMES, random_command, tree


def after(event, reply, then=None):
    def answer(handler):
        if then:
            then.set()
        assert event.wait(60)
        handler.say(reply)

    return answer


def test_a_revert_spares_what_the_other_run_did_during_its_command(box, server, bare):
    box.commit(files={"a": "old\n", "b": "old\n"})
    (box.folder / "pid").touch()
    server.script = [shell("echo $$ > ../pid; sleep 1; echo new > a"), "Done."]
    with ModelServer() as second, box.spawn("fix", *ALLOW, "--no-sandbox", "--revert-on-fail", "false") as first:
        read_pids(box.folder / "pid")
        second.script = [edit("old", "new", "b"), "Done."]
        box.run("run", *ALLOW, "a task", env=second.env())
        first.communicate()
    assert [(box.root / name).read_text() for name in "ab"] == ["old\n", "new\n"]


@pytest.mark.parametrize("first_edits", [[], [edit("0", "1", "a")]], ids=["B, A", "A, B, A"])
def test_the_latest_change_is_undone_first(box, server, bare, first_edits):
    box.commit(files={"a": "0 x y\n"})
    waiting, go = threading.Event(), threading.Event()
    server.script = [*first_edits, after(go, edit("y", "Y", "a"), waiting), "Done."]
    with ModelServer() as second, box.spawn("run", *ALLOW, "a task") as first:
        assert waiting.wait(60)
        second.script = [edit("x", "X", "a"), "Done."]
        box.run("run", *ALLOW, "a task", env=second.env())
        go.set()
        first.communicate()
    states = ["1 X y\n", "1 x y\n", "0 x y\n"] if first_edits else ["0 X y\n", "0 x y\n"]
    for state in states:
        box.run("undo")
        assert (box.root / "a").read_text() == state


def test_a_run_that_a_step_starts_does_not_wait_for_the_lock(box, server):
    inner = [sys.executable, str(PRODUCT), "run", "--no-config", "--allow", "edit"]
    box.pipeline(inner)
    server.script = [edit("", "new\n", "a"), "Inner.", "Outer."]
    assert box.run("run", "a task").out == "Outer.\n"


@pytest.mark.parametrize("seed", range(8))
def test_two_runs_with_saves_and_kills_lose_nothing(box, bare, seed):
    """Each run changes its own files and its test. The user saves during checks, and may kill a second run."""
    chance = random.Random(seed)
    names = {run: [f"{run}/{name}" for name in NAMES] for run in "ab"}
    files = {name: chance.choice(CONTENTS) for name in chance.sample(names["a"] + names["b"], 6)}
    box.commit(files=files | {f"tests/test_{run}.py": "old\n" for run in "ab"})
    expected = tree(box.root)
    with ModelServer() as first, ModelServer() as second:
        runs = {}
        for run, server in ("a", first), ("b", second):
            work = [shell(random_command(chance, names[run])) for _ in range(3)]
            server.script = [*work, edit("old", "new", f"tests/test_{run}.py"), "Done."]
            pause = f"echo $$ > ../pid{run}; until [ -e ../go{run} ]; do sleep 0.02; done"
            check = f"if grep -q old tests/test_{run}.py; then {pause}; fi"
            runs[run] = box.spawn(
                "run", *ALLOW, "--verify", check, "a task", env=server.env(), stderr=subprocess.DEVNULL
            )
        while runs:
            wait_until(lambda: any((box.folder / f"pid{run}").exists() for run in runs))
            run = next(run for run in runs if (box.folder / f"pid{run}").exists())
            [pid] = read_pids(box.folder / f"pid{run}")
            saved = chance.choice([f"notes_{run}", f"tests/test_{run}.py"])
            box.write(saved, "the user's\n")
            expected[saved] = tree(box.root)[saved]
            if chance.random() < 0.5:
                runs[run].kill()
                wait_until(lambda pid=pid: not is_running(pid))
            (box.folder / f"go{run}").touch()
            runs.pop(run).communicate()
    for _ in range(2):
        box.run("undo", code=(0, 2, 4))
    assert tree(box.root) == expected
