"""The model's tools in a generated tree of 50,000 source files, against the git commands that do the like."""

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

ROUNDS = 5


def generate(tree):
    for n in range(50_000):
        path = tree / f"team{n // 1000}/part{n // 50}/unit{n}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"def handle_{n}_{m}(order):\n    return order.total + {m}\n\n" for m in range(30)))
    for args in ["init", "-q"], ["add", "-A"], ["-c", "gc.auto=0", "commit", "-qm", "Generate"]:
        tasks.git(tree, *args)


def calls(n):
    path = f"team0/part0/unit{n}.py"
    return [
        call("read", path=path),
        call("edit", path=path, old="+ 29", new="- 29"),
        call("search", query=f"wombat{n}"),
    ]


def main():
    script, asked = [made for n in range(ROUNDS) for made in calls(n)], []

    def reply(handler):
        asked.append(time.perf_counter())
        handler.say([*script, "Done."][len(asked) - 1])

    with tempfile.TemporaryDirectory() as home, ModelServer() as server:
        generate(tree := Path(home, "tree"))
        env, server.script = clean_env(home, **server.env()), [reply]
        commands = ["git", "ls-files"], ["git", "grep", "-li", "handle_7_7"]
        jobs = [Job(command, tree, env) for command in (*commands, [*OCTOMIND, "context", "the order total is wrong"])]
        listing, grep, context = race(jobs, 3)
        Job([*OCTOMIND, "run", "--allow", "edit", "the order total is wrong"], tree, env).run()
    gaps = [later - earlier for earlier, later in zip(asked, asked[1:])]
    read, edit, search = (statistics.median(gaps[at::3]) for at in range(3))
    print(f"git ls-files {listing:.3f}s: read {read / listing:.2f}x, edit {edit / listing:.2f}x")
    print(f"git grep {grep:.3f}s: a search that finds nothing {search / grep:.2f}x, context {context / grep:.1f}x")


if __name__ == "__main__":
    main()
