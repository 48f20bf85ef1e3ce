"""How often `fix` starts its model with the faulty lines, on real bugs.

A bug is a fix's commit with its test kept and its source put back. In COMMAND, {} stands for the test's path.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tasks
from measure import OCTOMIND, ROOT, clean_env

sys.path.append(str(ROOT / "tests"))
from support.server import ModelServer  # noqa: E402


def fixes(clone, depth):
    """Commits that call themselves a fix, and modify one source file and one test."""
    log = tasks.git(clone, "log", f"-n{depth}", "--no-merges", "--no-renames", "--name-status", "--format=%x00%H %s")
    for entry in log.split("\0")[1:]:
        head, *changes = filter(None, entry.split("\n"))
        sources = [change[2:] for change in changes if tasks.is_source(change[2:])]
        tests = [change[2:] for change in changes if tasks.SOURCE.search(change) and change[2:] not in sources]
        if len(sources) == len(tests) == 1 and f"M\t{sources[0]}" in changes and re.search(r"(?i)\bfix", head):
            yield head.split()[0], sources[0], tests[0]


def first_message(tree, command, home):
    """What `fix` sends first, or None if the command passes."""
    with ModelServer() as server:
        words = [*OCTOMIND, "fix", "--no-config", "--allow", "edit", command]
        subprocess.run(words, cwd=tree, env=clean_env(home, **server.env()), capture_output=True, input=b"")
        return server.requests[0]["messages"][-1]["content"] if server.requests else None


def bugs(clone, command, depth):
    found = list(fixes(clone, depth))
    for commit, source, test in random.Random(0).sample(found, len(found)):
        with tempfile.TemporaryDirectory() as folder:
            task = {"repo": clone.name, "commit": tasks.git(clone, "rev-parse", commit + "~").strip()}
            tree, typed = tasks.check_out(task, clone.parent, folder), command.replace("{}", test)
            tasks.git(tree, "checkout", "-q", commit, "--", test, source)
            if first_message(tree, typed, folder) is None:  # it must pass with the fix, and fail without
                tasks.git(tree, "checkout", "-q", "HEAD", "--", source)
                if message := first_message(tree, typed, folder):
                    lines = tasks.changed_lines(clone, commit, source)
                    yield {**task, "id": commit, "file": source, "test": test, "lines": lines, "task": message}


def reaches(message, path, lines):
    code = message.rpartition("\n=== Code ===\n")[2]
    own = re.split(r"\n--- |\nLeads:", code.partition(f"--- {path} (")[2])[0]
    if set(map(int, re.findall(r"(?m)^(\d+):", own))) & set(lines):
        return "shown"
    leads = re.findall(rf"(?m)^{re.escape(path)}:(\d+)-(\d+)  ", code)
    return "lead" if any(int(start) <= line <= int(end) for start, end in leads for line in lines) else "missed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("command")
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--depth", type=int, default=1000, help="how many commits to look through")
    options = parser.parse_args()
    for _, bug in zip(range(options.count), bugs(options.clone.absolute(), options.command, options.depth)):
        print(json.dumps(bug | {"result": reaches(bug["task"], bug["file"], bug["lines"])}), flush=True)


if __name__ == "__main__":
    main()
