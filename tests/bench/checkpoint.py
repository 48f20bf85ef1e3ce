"""What the first checkpoint of a tree adds to a run, against `git status`; and `undo`, against the run that it undoes.

usage: checkpoint.py REPOSITORY
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import tasks
from measure import OCTOMIND, ROOT, Job, clean_env, race

sys.path.append(str(ROOT / "tests"))
from support.server import ModelServer  # noqa: E402
from support.wire import call  # noqa: E402

# One process for each, so that nothing is cached. The collector is set as the command line sets it.
FIRST_LOOK = """
import gc, time, octomind as o
gc.set_threshold(100_000)
config = o.read_config(".", discover=False).config
scope = o.Scope(print)
ledger = o.Ledger(config, "bench", scope)
start = time.perf_counter()
with ledger.watching(o.MODEL, scope):
    print(time.perf_counter() - start)
"""


def time_undo(files):
    with tempfile.TemporaryDirectory() as home, ModelServer() as server:
        tree = Path(home, "tree")
        for n in range(files):
            path = tree / f"part{n // 100}/unit{n}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"value = {n}\n" * 50)
        for args in ["init", "-q"], ["add", "-A"], ["-c", "gc.auto=0", "commit", "-qm", "Generate"]:
            tasks.git(tree, *args)
        time.sleep(2)  # a checkpoint copies the files that are newer than that
        server.script = [call("shell", command="git ls-files -z | xargs -0 sed -i s/value/number/"), "Done."]
        env = clean_env(home, **server.env())
        run, _ = Job([*OCTOMIND, "run", "--allow", "shell", "rename it"], tree, env).timed()
        undo, _ = Job([*OCTOMIND, "undo"], tree, env).timed()
    print(f"{files:,} files: the run {run:.1f}s, undo {undo:.1f}s = {undo / run:.2f}x")


def main(repository):
    with tempfile.TemporaryDirectory() as home:
        env = clean_env(home, PYTHONPATH=str(ROOT), PYTHONSAFEPATH="1")
        job = Job([sys.executable, "-c", FIRST_LOOK], repository, env)
        seconds = statistics.median(float(job.run().stdout) for _ in range(9))
        [status] = race([Job(["git", "status", "--porcelain"], repository, env)], 9)
        copied = sum(path.stat().st_size for path in Path(home).rglob("contents/*"))
    print(f"{seconds:.2f}s = {seconds / status:.1f}x git status ({status:.3f}s), {copied:,} bytes copied")
    for files in 3000, 30_000:
        time_undo(files)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
