"""A pipeline step: print the input, then the TODO and FIXME lines of the detected files."""

import re
import sys
from pathlib import Path

text = sys.stdin.read()
listed = text.rpartition("\n=== Detected Files ===\n")[2].partition("\n\n")[0]

print(text.rstrip("\n"), "\n=== Open Notes ===", sep="\n")
for path in filter(Path.is_file, map(Path, listed.splitlines())):
    for number, line in enumerate(path.read_text("utf-8", "replace").split("\n"), 1):
        if re.search(r"\b(TODO|FIXME)\b", line):
            print(f"{path}:{number}: {line.strip()[:200]}")
