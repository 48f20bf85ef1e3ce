"""Benchmark tasks: load them, check out their trees, or draw them from a repository's history.

usage: tasks.py REPOSITORY > tasks.jsonl
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tarfile
from pathlib import Path

# Kept apart from the product's own file kinds, so that it cannot choose its exam.
SOURCE = re.compile(r"\.(py|go|rs|[jt]sx?|c|cc|cpp|h|java|kt|rb|php|cs|swift|scala|exs?|lua)$")
NOT_SOURCE = re.compile(r"(?i)(^|[/_.-])(tests?|specs?|docs?|examples?|bench\w*|vendor)([/_.-]|$)|tests?\.\w+$")
CHORE = re.compile(r"(?i)\b(typos?|bump|release|version|revert|merge|lint|style|comments?|docs?)\b")


def git(folder, *args):
    command = ["git", "-C", str(folder), "-c", "user.name=bench", "-c", "user.email=bench@invalid"]
    done = subprocess.run([*command, *args], check=True, stdout=subprocess.PIPE)
    return done.stdout.decode(errors="replace")


def load(path):
    lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def origin(task):
    return task.get("repo") or task["release"].split("==")[0]


def check_out(task, clones, trees):
    """Return the task's tree under `trees`, making it on first use. `clones` is only read."""
    name = task.get("commit") or task["release"].replace("==", "-")
    tree = Path(trees, name)
    if tree.exists():
        return tree
    partial = Path(trees, name + ".partial")
    if "commit" in task:
        clone = find(clones, task["repo"], task["repo"].split("/")[-1])
        git(trees, "clone", "-q", "--shared", "--no-checkout", str(clone), partial.name)
        git(partial, "checkout", "-q", "--detach", task["commit"])
        return partial.rename(tree)
    with tarfile.open(find(clones, name + ".tar.gz", name.lower() + ".tar.gz")) as archive:
        archive.extractall(partial, filter="data")
    [unpacked] = partial.iterdir()
    git(unpacked, "init", "-q")
    git(unpacked, "add", "-A")
    git(unpacked, "commit", "-qm", "Import")
    unpacked.rename(tree)
    partial.rmdir()
    return tree


def find(folder, *names):
    """The first of these that is an archive or a repository. `sympy/sympy` may be only a package in a clone."""
    for name in names:
        path = Path(folder, name)
        if path.is_file() or (path / ".git").exists() or (path / "HEAD").is_file():
            return path.resolve()
    sys.exit(f"{folder} holds neither {' nor '.join(names)}; clone or download it there")


def changed_lines(repository, commit, path):
    """The lines before the commit that it changed, or inserted after."""
    patch = git(repository, "diff-tree", "-U0", commit, "--", path)
    hunks = re.findall(r"(?m)^@@ -(\d+)(?:,(\d+))?", patch)
    return [int(start) + i for start, size in hunks for i in range(max(1, int(size or 1)))]


def is_source(path):
    return SOURCE.search(path) and not NOT_SOURCE.search(path)


def candidates(repository, other):
    """Commits that modify one source file, or with `other`, one file that is not source."""
    log = git(
        repository, "log", "-n4000", "--no-merges", "--no-renames", "--name-status",
        "--format=%x00%H %P %s",
    )  # fmt: skip
    for entry in log.split("\0")[1:]:
        head, *changes = filter(None, entry.split("\n"))
        changes = [change for change in changes if other or is_source(change[2:])]
        if len(changes) != 1 or not changes[0].startswith("M\t"):
            continue
        commit, parent, subject = head.split(" ", 2)
        task = re.sub(r"^(\S+: |\[.*?\] )+| *\(#\d+\)$", "", subject)
        path = changes[0][2:]
        wanted = not is_source(path) if other else not CHORE.search(subject)
        if wanted and len(task.split()) >= 5 and Path(path).name not in task:
            yield commit, parent, task, path


def draw(repository, count, other):
    name = Path(repository).absolute().name
    found = list(candidates(repository, other))
    for commit, parent, task, path in random.Random(0).sample(found, min(count, len(found))):
        yield {
            "id": f"{name}@{commit[:10]}",
            "task": task,
            "file": path,
            "repo": name,
            "commit": parent,
            "lines": changed_lines(repository, commit, path),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Draw tasks from a repository's commit subjects.")
    parser.add_argument("repository")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--other", action="store_true", help="tasks on tests, docs and config")
    options = parser.parse_args()
    for drawn in draw(options.repository, options.count, options.other):
        print(json.dumps(drawn))
