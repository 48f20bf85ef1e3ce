"""A review of uncommitted changes to 500 entries of a 50,000-line lock file, against `git diff`."""

import base64
import hashlib
import json
import random
import tempfile
from pathlib import Path

import tasks
from measure import Job, bare_python, cached_start, clean_env, race

PACKAGES = 6250  # of eight lines each
ROUNDS = 9
TASK = "review my uncommitted changes"


def entry(number, patch):
    version = f"1.{number % 20}.{patch}"
    digest = base64.b64encode(hashlib.sha512(f"{number} {version}".encode()).digest()).decode()
    return {
        "version": version,
        "resolved": f"https://packages.invalid/part{number}/-/part{number}-{version}.tgz",
        "integrity": f"sha512-{digest}",
        "dev": True,
        "license": "MIT",
        "optional": False,
    }


def write_lock_file(tree, updated):
    packages = {f"node_modules/part{number}": entry(number, int(number in updated)) for number in range(PACKAGES)}
    (tree / "package-lock.json").write_text(json.dumps({"packages": packages}, indent=2) + "\n")


def commit_project(tree):
    tree.mkdir()
    write_lock_file(tree, updated=set())
    (tree / "cart.js").write_text("function total(items) {\n  return items.length\n}\n")
    for args in ["init", "-q"], ["add", "-A"], ["commit", "-qm", "Generate"]:
        tasks.git(tree, *args)
    (tree / "cart.js").write_text("function total(items) {\n  return items.length + 1\n}\n")


def main():
    with tempfile.TemporaryDirectory() as home:
        with_lock, without_lock = Path(home, "with"), Path(home, "without")
        commit_project(with_lock)
        commit_project(without_lock)
        write_lock_file(with_lock, updated=set(random.Random(0).sample(range(PACKAGES), 500)))
        env = clean_env(home)
        review = [*cached_start(bare_python(home), home), "context", TASK]
        jobs = Job(["git", "diff"], with_lock, env), Job(review, with_lock, env), Job(review, without_lock, env)
        git, ours, plain = race(jobs, ROUNDS)
    print(
        f"git diff {git:.3f}s; the review {ours:.3f}s, {ours / git:.1f}x; without the lock file's changes {plain:.3f}s"
    )


if __name__ == "__main__":
    main()
