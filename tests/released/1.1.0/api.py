"""A program written against the Python API. Its argument is a project whose a.txt says hello.

The model that the environment names answers every message with a plain "ok".
"""

import contextlib
import io
import json
import os
import signal
import sys

before = list(sys.path), signal.getsignal(signal.SIGTERM)
import octomind  # noqa: E402


def main(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        code = octomind.main([*words, "-q", "--format", "jsonl"])
    return code, json.loads(out.getvalue().splitlines()[-1])


def work(*words):
    code, last = main(*words)
    print(code, last["type"], last["changed"], last["verified"])


assert {"OctomindError", "__version__", "main", "prepare"} <= set(octomind.__all__)
task = "explain a.txt"
prepared = octomind.prepare(task, role="developer", config=None, cwd=sys.argv[1])
os.chdir(sys.argv[1])
print(main("context", task)[1]["text"] == prepared)
for size in ["--brief"], ["--tokens", "500"], ["--brief", "--tokens=500"]:
    code, last = main("context", *size, task)
    print(code, "1: hello" in last["text"])
work("run", "--verify", "true", "--verify", "grep hello a.txt", "--protect", "a.txt", "--protect", "*.txt", task)
work("run", "--reasoning-effort", "low", "--max-turns", "2", "--workflow", "refine", "--brief", "--tokens", "500", task)
work("run", "--verify", "false", "--max-turns", "1", task)
work("run", "--verify", "no-such-command", task)
work("fix", "--allow", "edit", "true")
work("fix", "developer", "--allow", "edit,shell", "--protect", "a.txt", "--verify", "true", "false")
assert before == (sys.path, signal.getsignal(signal.SIGTERM))
