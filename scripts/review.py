#!/usr/bin/env python3
"""Review a branch, print the findings as JSON, and exit 1 if one is severe enough.

Run it in the folder that holds octomind.py, with OCTOMIND_MODEL and the key set. Other flags go to `octomind.py run`.
A review that could not be finished is exit 2 or above.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

SEVERITIES = ["low", "medium", "high"]
FINDING = {
    "path": {"type": "string"},
    "line": {"type": "integer"},
    "severity": {"enum": SEVERITIES},
    "problem": {"type": "string"},
}
TASK = """Find the defects that this patch brings in, not matters of style. Say what goes wrong, and when.
A finding's line counts in the new file, and must lie in the patch. No findings is a fine answer.
Severity is high for wrong results, lost data or a security hole, medium for a fault in a rare case, and otherwise low.
"""
LOCK_FILE = r"(?:\.|\b(?:package|pnpm|conda)-)lock(?:b|\.(?:json|ya?ml|toml|hcl))?$|\bgo\.sum$"
MINIFIED = r"[.-]min\.(?:js|css)$|\.(?:js|css)\.map$"


class Hunk(NamedTuple):
    path: str
    old_start: int
    new_start: int
    lines: list[str]

    def count(self, sign: str) -> int:
        return sum(line[0] in (sign, " ") for line in self.lines)

    def text(self) -> str:
        ranges = f"-{self.old_start},{self.count('-')} +{self.new_start},{self.count('+')}"
        return "\n".join([f"--- a/{self.path}", f"+++ b/{self.path}", f"@@ {ranges} @@", *self.lines, ""])


def octomind(*words: str, stdin: str) -> str:
    command = [sys.executable, "octomind.py", *words, "--no-config"]
    done = subprocess.run(command, input=stdin.encode(), stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(max(2, done.returncode))
    return done.stdout.decode(errors="replace")


def base_from_ci() -> str:
    if commit := os.environ.get("CI_MERGE_REQUEST_DIFF_BASE_SHA"):
        return commit
    if branch := os.environ.get("GITHUB_BASE_REF") or os.environ.get("CI_DEFAULT_BRANCH"):
        return f"origin/{branch}"
    default = subprocess.run(["git", "symbolic-ref", "-q", "--short", "refs/remotes/origin/HEAD"], capture_output=True)
    return default.stdout.decode().strip() or "origin/main"


def diff_lines(base: str, skipped: list[str]) -> list[str]:
    """The branch's diff, masked. The step fails if it would lack any text that is not skipped."""
    pattern = "|".join([LOCK_FILE, MINIFIED, *("^" + fnmatch.translate(glob) for glob in skipped)])
    output = octomind("step", "diff", "--base", base, "--whole", "--skip", pattern, stdin="Review")
    return output.partition("\n=== Diff ===\n")[2].removesuffix("\n").split("\n")


def hunks_in(lines: list[str], size: int) -> Iterator[Hunk]:
    """Yield a diff's hunks, and a long one in pieces of about `size` characters."""
    path = ""
    rest = iter(lines)
    for line in rest:
        if line.startswith("+++ b/"):
            path = line.removeprefix("+++ b/")
        elif head := re.match(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", line):
            old, old_left, new, new_left = map(int, head.groups("1"))
            while old_left or new_left:
                hunk = Hunk(path, old, new, [])
                room = size
                while room > 0 and (old_left or new_left):
                    hunk.lines.append(next(rest))
                    room -= len(hunk.lines[-1]) + 1
                    old_left -= hunk.lines[-1][0] != "+"
                    new_left -= hunk.lines[-1][0] != "-"
                old += hunk.count("-")
                new += hunk.count("+")
                yield hunk


def parts_of(lines: list[str], size: int) -> list[list[Hunk]]:
    parts: list[list[Hunk]] = []
    room = 0
    for hunk in hunks_in(lines, size):
        if len(hunk.text()) > room:
            parts.append([])
            room = size
        parts[-1].append(hunk)
        room -= len(hunk.text())
    return parts


def object_of(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def review(part: list[Hunk], flags: list[str]) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        schema = Path(folder, "schema.json")
        schema.write_text(json.dumps(object_of({"findings": {"type": "array", "items": object_of(FINDING)}})))
        hunks = Path(folder, "hunks.json")
        hunks.write_text(json.dumps(part))
        check = shlex.join([sys.executable, os.path.abspath(__file__), "--check", str(hunks)])
        task = f"{TASK}\n=== Diff ===\n" + "".join(hunk.text() for hunk in part)
        answer = octomind("run", "--schema", str(schema), "--verify", check, *flags, stdin=task)
    return list(json.loads(answer)["findings"])


def check_answer(hunks: Path) -> None:
    """The check of one part: a finding outside its diff goes back to the model."""
    places = set()
    for hunk in map(Hunk._make, json.loads(hunks.read_text())):
        first = max(1, hunk.new_start)
        places |= {(hunk.path, line) for line in range(first, first + max(1, hunk.count("+")))}
    findings = json.loads(Path(os.environ["OCTOMIND_ANSWER"]).read_bytes())["findings"]
    if wrong := [f"{one['path']}:{one['line']}" for one in findings if (one["path"], one["line"]) not in places]:
        sys.exit("These lines are not in the patch: " + ", ".join(wrong))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--base", default=base_from_ci(), help="by default from GitHub's or GitLab's variables")
    parser.add_argument("--fail-on", choices=[*SEVERITIES, "never"], default="high")
    parser.add_argument("--part-tokens", type=int, default=30_000, help="how much of the diff one request holds")
    parser.add_argument("--skip", action="append", default=[], metavar="GLOB", help="files that you review yourself")
    parser.add_argument("--check", type=Path, help=argparse.SUPPRESS)
    options, flags = parser.parse_known_args()
    if options.check:
        check_answer(options.check)
        return
    parts = parts_of(diff_lines(options.base, options.skip), 4 * max(100, options.part_tokens))
    findings = [finding for part in parts for finding in review(part, flags)]
    print(json.dumps({"findings": findings}, indent=2))
    failing = SEVERITIES[[*SEVERITIES, "never"].index(options.fail_on) :]
    if count := sum(finding["severity"] in failing for finding in findings):
        sys.exit(f"Findings of severity {options.fail_on} or above: {count}")


if __name__ == "__main__":
    main()
