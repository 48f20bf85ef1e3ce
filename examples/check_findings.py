"""Fail unless each finding of the answer names a line that exists."""

import json
import os
import sys
from pathlib import Path


def has_line(path: Path, line: int) -> bool:
    is_inside = path.resolve().is_relative_to(Path.cwd().resolve())
    return is_inside and path.is_file() and 1 <= line <= len(path.read_bytes().splitlines())


findings = json.loads(Path(os.environ["OCTOMIND_ANSWER"]).read_bytes())["findings"]
wrong = [f"{one['path']}:{one['line']}" for one in findings if not has_line(Path(one["path"]), one["line"])]
if wrong:
    sys.exit("These lines do not exist: " + ", ".join(wrong))
