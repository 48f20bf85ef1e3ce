"""What `fix` sends, and how long it takes, for a long list of ruff's errors.

The scripted model applies ruff's own fix to each cited error whose lines it can see, and then calls `done`. Tokens
are a request's characters divided by four. The tree is copied first, and PATHS are checked in the copy.

usage: queue_cost.py TREE RULE PATHS... [--delay SECONDS] [--product FILE] [-- FLAGS OF FIX]
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import tasks
from measure import LAUNCHER, ROOT, clean_env

sys.path.append(str(ROOT / "tests"))
from support.server import ModelServer, size  # noqa: E402
from support.wire import call, together  # noqa: E402

# It prints the product's own peak memory, without that of ruff.
MEASURED = """
import atexit, resource, runpy, sys
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, file=sys.stderr))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Fixer:
    def __init__(self, tree, rule, delay):
        self.tree, self.rule, self.delay = tree, rule, delay
        self.lock, self.seconds = threading.Lock(), 0

    def __call__(self, handler):
        with self.lock:
            start = time.perf_counter()
            message = next(one["content"] for one in reversed(handler.body["messages"]) if one["role"] == "user")
            has_failed = handler.body["messages"][-1]["role"] == "tool"
            edits = [] if has_failed else self.edits(message)
            spent = time.perf_counter() - start
            self.seconds += spent
        time.sleep(max(0, self.delay - spent))
        handler.say(together(*edits, call("done", answer="I fixed those.")))

    def edits(self, message):
        excerpts = dict(re.findall(r"(?ms)^--- (\S+) \(.*?\) ---\n(.*?)(?=^--- |^=== |\Z)", message))
        cited = set(re.findall(r"(\S+\.py):(\d+):\d+", message))
        paths = sorted({path for path, _ in cited} & excerpts.keys())
        command = ["ruff", "check", "-n", "--isolated", "--select", self.rule, "--unsafe-fixes", "--output-format=json"]
        found = (
            json.loads(subprocess.run([*command, *paths], cwd=self.tree, capture_output=True).stdout) if paths else []
        )
        edits = []
        for path in paths:
            text = (self.tree / path).read_text()
            shown = set(map(int, re.findall(r"(?m)^(\d+):", excerpts[path])))
            errors = [one for one in found if one["filename"].endswith("/" + path) and one["fix"]]
            for error in reversed(errors):
                changes = error["fix"]["edits"]
                rows = range(changes[0]["location"]["row"], changes[-1]["end_location"]["row"] + 1)
                if (path, str(error["location"]["row"])) in cited and shown >= set(rows):
                    old, new, text = replacement(text, changes)
                    edits.append(call("edit", path=path, old=old, new=new))
        return edits


def replacement(text, changes):
    """The lines that ruff's changes touch, with enough before them to be unique; their new form; and the new text."""
    starts = [0, *(found.end() for found in re.finditer("\n", text)), len(text)]
    fixed = text
    for change in reversed(changes):
        start, end = (
            starts[change[key]["row"] - 1] + change[key]["column"] - 1 for key in ("location", "end_location")
        )
        fixed = fixed[:start] + change["content"] + fixed[end:]
    row, end = changes[0]["location"]["row"] - 1, starts[changes[-1]["end_location"]["row"]]
    while row and text.count(text[starts[row] : end]) > 1:
        row -= 1
    return text[starts[row] : end], fixed[starts[row] : end + len(fixed) - len(text)], fixed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("rule")
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--delay", type=float, default=0, help="seconds that each reply takes")
    parser.add_argument("--product", default=ROOT / "octomind.py")
    words = [*sys.argv[1:], "--"]
    options, flags = parser.parse_args(words[: words.index("--")]), words[words.index("--") + 1 : -1]
    with tempfile.TemporaryDirectory() as scratch, ModelServer() as server:
        tree = shutil.copytree(
            options.tree, Path(scratch, "tree"), symlinks=True, ignore=shutil.ignore_patterns(".git")
        )
        for args in ["init", "-q"], ["add", "-A"], ["-c", "gc.auto=0", "commit", "-qm", "Copy"]:
            tasks.git(tree, *args)
        check = ["ruff", "check", "-n", "--isolated", "--select", options.rule, *options.paths]

        def count():
            return len(
                json.loads(subprocess.run([*check, "--output-format=json"], cwd=tree, capture_output=True).stdout)
            )

        before = count()
        time.sleep(2)  # a checkpoint copies the files that are newer than that
        server.script = [fixer := Fixer(tree, options.rule, options.delay)]
        command = [
            sys.executable,
            "-c",
            MEASURED,
            str(options.product),
            "fix",
            "--allow",
            "edit",
            *flags,
            shlex.join(check),
        ]
        start = time.perf_counter()
        env = clean_env(scratch, **server.env())
        done = subprocess.run([sys.executable, "-S", "-c", LAUNCHER, *command], cwd=tree, env=env, capture_output=True)
        seconds, fixed, error = time.perf_counter() - start, before - count(), done.stderr.decode()
    tokens, calls = sum(map(size, server.requests)), len(server.requests)
    checks = sum(map(float, re.findall(r"command \.+ ([\d.]+)s", error)))
    print(f"{fixed:,} of {before:,} errors fixed in {calls} calls; {tokens:,} tokens, {tokens / fixed:.0f} for each")
    print(f"{seconds:.1f}s, {checks:.1f}s of them in the check; {float(error.split()[-2]):.0f} MB")
    if not options.delay:
        print(f"{(seconds - checks - fixer.seconds) / calls:.2f}s of our own for each call")


if __name__ == "__main__":
    main()
