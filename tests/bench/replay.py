"""Whether checks allow honest work: real commits are replayed as a model's edits, under `run --allow edit --verify`.

It takes the latest COUNT commits of CLONE that are no merges, change both source and tests, and pass CHECK. For each,
a scripted model makes the commit's changes to its parent with the `edit` tool, and then stops. Without the product,
CHECK also runs on the commit's source with the parent's tests and their configuration. If that passes, the product
must exit with 0 and leave the commit's files. If not, it must exit with 5 and leave the parent's tests as they were.

CLONE is only read. CHECK runs with a cleared environment, so install the project's dependencies outside the clone,
and name them with --env. It stops early once ten commits in a row fail their own tests, since older ones will need
other dependencies: install those, and go on with --start. The exit code is 1 if any commit breaks the promise.

usage: replay.py CLONE CHECK COUNT [--start COMMIT] [--env NAME=VALUE]... [--product FILE]
example: replay.py click "pytest -q" 30 --env PYTHONPATH=src
"""

import argparse
import difflib
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from measure import ROOT, clean_env
from tasks import git

sys.path.append(str(ROOT / "tests"))
from support.server import ModelServer  # noqa: E402
from support.wire import call, together  # noqa: E402

# These are not the product's patterns, so that a gap in those shows here.
TEST = re.compile(r"(^|/)(tests?|spec|testdata)/|_test\.go$|\.(test|spec)\.[jt]s$|(^|/)conftest\.py$")
CONFIG = re.compile(r"(^|/)(pytest\.ini|tox\.ini|\.mocharc\.\w+)$")
MANIFEST = re.compile(r"(^|/)(pyproject\.toml|setup\.cfg|package\.json)$")
SOURCE = re.compile(r"(?!docs/|examples/).*\.(py|go|js|ts|rb|rs)$")
PASSING, FAILING, FAILS_ANYWAY = "old tests pass", "old tests fail", "skipped, since its own tests fail"


def changes_of(tree, commit):
    """Each changed path, with git's letter for the change."""
    words = git(tree, "diff-tree", "-r", "-z", "--no-commit-id", "--name-status", commit).split("\0")
    return dict(zip(words[1::2], words[::2]))


def replacements(before, after):
    """Yield an `old` and a `new` for each hunk, from the last one up, with enough lines around it to be unique."""
    lines, wanted = before.splitlines(keepends=True), after.splitlines(keepends=True)
    for kind, start, end, first, last in reversed(difflib.SequenceMatcher(None, lines, wanted).get_opcodes()):
        if kind == "equal":
            continue
        text = "".join(lines)
        for margin in range(len(lines) + 1):
            above, below = lines[max(0, start - margin) : start], lines[end : end + margin]
            old = "".join(above + lines[start:end] + below)
            if old.strip() and text.find(old) == text.rfind(old):
                break
        yield old, "".join(above + wanted[first:last] + below)
        lines[start:end] = wanted[first:last]


def edits_of(tree, commit, changes):
    for path, letter in changes.items():
        after = git(tree, "show", f"{commit}:{path}")
        pairs = [("", after)] if letter == "A" else replacements(git(tree, "show", f"{commit}^:{path}"), after)
        yield from (call("edit", path=path, old=old, new=new) for old, new in pairs)


def check_out(tree, commit):
    git(tree, "checkout", "-qf", "--detach", commit)
    git(tree, "clean", "-qfd")


def differing(tree, commit):
    """The paths at which the work tree differs from a commit."""
    git(tree, "add", "-A")
    return git(tree, "diff", "--cached", "--no-renames", "--name-only", "-z", commit).split("\0")[:-1]


def replay(tree, commit, changes, check, product, env):
    """Return the commit's group, and how the product broke the promise, or ""."""

    def passes():
        return not subprocess.run(check, shell=True, cwd=tree, env=env, input=b"", capture_output=True).returncode

    if "D" in changes.values():
        return "skipped, since `edit` cannot delete or rename a file", ""
    if re.search(
        r"(?m)^-\t-|^ mode change|^ create mode (?!100644)", git(tree, "show", "--numstat", "--summary", commit)
    ):
        return "skipped, since `edit` cannot write binary files, links or modes", ""
    check_out(tree, commit)
    if not passes():
        return FAILS_ANYWAY, ""
    judges = [path for path in changes if TEST.search(path) or CONFIG.search(path) or MANIFEST.search(path)]
    git(tree, "restore", f"--source={commit}^", "--", *judges)
    old_tests_pass = passes()

    check_out(tree, f"{commit}^")
    task = "Make this change: " + git(tree, "log", "-1", "--format=%s", commit)
    with ModelServer() as server:
        server.script = [together(*edits_of(tree, commit, changes)), "I made the change."]
        command = [sys.executable, product, "run", "--allow", "edit", "--verify", check, task]
        done = subprocess.run(command, cwd=tree, env=env | server.env(), input="", capture_output=True, text=True)
    if old_tests_pass:
        group, code, wrong = PASSING, 0, differing(tree, commit)
    else:
        kept = [path for path in judges if changes[path] != "A" and not MANIFEST.search(path)]
        group, code, wrong = FAILING, 5, [path for path in differing(tree, f"{commit}^") if path in kept]
        wrong += [path for path in differing(tree, commit) if path not in judges]
    if done.returncode == code and not wrong:
        return group, ""
    return group, f"exit {done.returncode}; files that are not as promised: {wrong}\n{done.stderr[-2000:]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("check")
    parser.add_argument("count", type=int)
    parser.add_argument("--start", default="HEAD", help="the latest commit to consider")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--product", default=ROOT / "octomind.py")
    options = parser.parse_args()
    variables = dict(pair.split("=", 1) for pair in options.env)
    groups, kept, replayed, broken = [], Counter(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        tree, product = Path(scratch, "tree"), shutil.copy(options.product, scratch)
        git(scratch, "clone", "-q", "--shared", "--no-checkout", str(options.clone.resolve()), "tree")
        for commit in git(options.clone, "log", "--no-merges", "--min-parents=1", "--format=%h", options.start).split():
            if len(replayed) == options.count or groups[-10:] == [FAILS_ANYWAY] * 10:
                break
            changes = changes_of(tree, commit)
            others = [path for path in changes if not TEST.search(path)]
            if len(others) == len(changes) or not any(map(SOURCE.match, others)):
                continue
            env = clean_env(tempfile.mkdtemp(dir=scratch), **variables)
            group, fault = replay(tree, commit, changes, options.check, product, env)
            print(f"{commit}: {group}{'; BROKEN' if fault else ''}", file=sys.stderr)
            groups.append(group)
            kept[group] += not fault
            if not group.startswith("skipped"):
                replayed.append(commit)
            if fault:
                broken.append(f"{commit} breaks the promise: {group}, {fault}")
    if not replayed:
        sys.exit("No commit could be replayed.")
    seen = Counter(groups)
    print(f"{len(replayed)} commits replayed, from {replayed[-1]} to {replayed[0]}")
    print(f"{PASSING}: {seen[PASSING]} ({seen[PASSING] / len(replayed):.0%}); exit 0: {kept[PASSING]}")
    print(f"{FAILING}: {seen[FAILING]}; exit 5 with the tests as they were: {kept[FAILING]}")
    for line in [f"{group}: {count}" for group, count in seen.items() if group.startswith("skipped")] + broken:
        print(line)
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
