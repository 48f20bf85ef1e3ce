"""What the first checkpoint of a tree adds to a run, against `git status`.

usage: checkpoint.py REPOSITORY
"""

import statistics
import sys
import tempfile
from pathlib import Path

from measure import ROOT, Job, clean_env, race

# One process for each, so that nothing is cached. The collector is set as the command line sets it.
FIRST_LOOK = """
import gc, time, octomind as o
gc.set_threshold(100_000)
config = o.read_config(".", discover=False).config
ledger = o.Ledger(config, "bench", o.Protection(config), o.Scope(print))
start = time.perf_counter()
with ledger.acting(o.MODEL):
    print(time.perf_counter() - start)
"""


def main(repository):
    with tempfile.TemporaryDirectory() as home:
        env = clean_env(home, PYTHONPATH=str(ROOT), PYTHONSAFEPATH="1")
        job = Job([sys.executable, "-c", FIRST_LOOK], repository, env)
        seconds = statistics.median(float(job.run().stdout) for _ in range(9))
        [status] = race([Job(["git", "status", "--porcelain"], repository, env)], 9)
        copied = sum(path.stat().st_size for path in Path(home).rglob("contents/*"))
    print(f"{seconds:.2f}s = {seconds / status:.1f}x git status ({status:.3f}s), {copied:,} bytes copied")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
