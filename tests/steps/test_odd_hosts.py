"""Parents and systems that withhold what a process usually has."""

import os
import signal
import sys

import pytest

from support.sandbox import PRODUCT, is_running, read_pids, wait_until
from support.wire import call

LARGE_TREE = {f"part{n}.py": f"def filler{n}():\n    pass\n" * 4000 for n in range(12)} | {"login.py": "def login(): 1"}


def ignore_children():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)


def run_after(box, preparation):
    """Run the product in an interpreter that these statements have changed."""
    start = f"import runpy, sys; sys.argv[0] = {str(PRODUCT)!r}; runpy.run_path(sys.argv[0], run_name='__main__')"
    box.command = [sys.executable, "-c", f"{preparation}\n{start}"]


def test_a_failing_check_fails_though_the_parent_ignores_sigchld(box, server):
    box.run("fix", "--allow", "edit", "false", preexec_fn=ignore_children, code=5)


def test_a_large_tree_is_ranked_though_the_parent_ignores_sigchld(box):
    box.commit(files=LARGE_TREE)
    assert box.detect("the login filler", preexec_fn=ignore_children)[0] == "login.py"


@pytest.mark.parametrize(
    "preparation",
    [
        "import os\ndef refuse(): raise PermissionError(1, 'refused')\nos.fork = refuse",
        "import threading\ndef refuse(_): raise RuntimeError('no new thread')\nthreading.Thread.start = refuse",
        "import select\ndel select.poll",
    ],
    ids=["fork", "threads", "poll"],
)
def test_the_context_is_the_same_without(box, preparation):
    box.commit(files=LARGE_TREE)
    expected = box.run("context", "the login filler").out
    run_after(box, preparation)
    assert box.run("context", "the login filler").out == expected


def test_a_worker_that_outlives_a_kill_does_not_hold_the_session(box, server):
    box.commit(files=LARGE_TREE)
    usual = box.command
    stall = f"open({str(box.folder / 'workers')!r}, 'a').write(f'{{os.getpid()}}\\n'); time.sleep(60)"
    run_after(box, f"import marshal, os, time\ndef stall(_): {stall}\nmarshal.dumps = stall")
    killed = box.spawn("run", "-n", "new", "the login filler")
    [worker, *_] = read_pids(box.folder / "workers")
    killed.kill()
    killed.communicate()
    assert is_running(worker)
    box.command = usual
    box.run("run", "-n", "new", "go on")
    for pid in read_pids(box.folder / "workers"):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, read_pids(box.folder / "workers"))))


def test_a_runaway_regex_ends_though_the_run_was_killed(box, server, bare):
    box.write("a.txt", "a" * 60 + "!\n")
    server.script = [call("search", query="(a+)+$", regex=True)]
    workers = box.folder / "workers"
    note_pid = f"lambda: open({str(workers)!r}, 'a').write(f'{{os.getpid()}}\\n')"
    run_after(box, f"import os\nos.register_at_fork(after_in_child={note_pid})")
    killed = box.spawn("run", "a task")
    read_pids(workers)
    killed.kill()
    killed.communicate()
    wait_until(lambda: not any(map(is_running, read_pids(workers))))
