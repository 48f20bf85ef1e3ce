#!/usr/bin/env python3
"""Turn the findings of review.py, on stdin, into SARIF, GitHub's annotations or GitLab's code quality report."""

import argparse
import hashlib
import json
import sys
from typing import Any
from urllib.parse import quote

SARIF_LEVELS = {"low": "note", "medium": "warning", "high": "error"}
GITHUB_LEVELS = {"low": "notice", "medium": "warning", "high": "error"}
GITLAB_LEVELS = {"low": "minor", "medium": "major", "high": "critical"}


def sarif(findings: list[Any]) -> str:
    results = []
    for one in findings:
        place = {"artifactLocation": {"uri": quote(one["path"])}, "region": {"startLine": one["line"]}}
        result = {"ruleId": "review", "level": SARIF_LEVELS[one["severity"]], "message": {"text": one["problem"]}}
        results.append(result | {"locations": [{"physicalLocation": place}]})
    run = {"tool": {"driver": {"name": "octomind.py", "rules": [{"id": "review"}]}}, "results": results}
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2)


def escaped(text: str, signs: str) -> str:
    """Keep a model's words from ending one workflow command and starting another."""
    return "".join(f"%{ord(sign):02X}" if sign in f"%\r\n{signs}" else sign for sign in text)


def github(findings: list[Any]) -> str:
    lines = []
    for one in findings:
        place = f"file={escaped(one['path'], ':,')},line={one['line']}"
        lines.append(f"::{GITHUB_LEVELS[one['severity']]} {place}::{escaped(one['problem'], '')}")
    return "\n".join(lines)


def gitlab(findings: list[Any]) -> str:
    issues = [
        {
            "check_name": "review",
            "description": one["problem"],
            "severity": GITLAB_LEVELS[one["severity"]],
            "fingerprint": hashlib.sha256(json.dumps(one).encode()).hexdigest(),
            "location": {"path": one["path"], "lines": {"begin": one["line"]}},
        }
        for one in findings
    ]
    return json.dumps(issues, indent=2)


FORMATS = {"sarif": sarif, "github": github, "gitlab": gitlab}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=FORMATS)
    convert = FORMATS[parser.parse_args().format]
    try:
        print(convert(json.load(sys.stdin.buffer)["findings"]))
    except (ValueError, KeyError, TypeError):
        sys.exit("Error: stdin holds no findings; did review.py fail?")
