"""A scripted task of 600 calls with large results: the size of its requests, and the time that each takes.

usage: long_task.py [OTHER_OCTOMIND_PY]    (such as an earlier release, to compare with)
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import OCTOMIND, ROOT, Job, clean_env

sys.path.append(str(ROOT / "tests"))
from support.server import ModelServer  # noqa: E402
from support.wire import call  # noqa: E402

CALLS = 600


def measure(command):
    sizes, waits, answered = [], [], [time.perf_counter()]

    def reply(handler):
        waits.append(time.perf_counter() - answered[0])
        sizes.append(int(handler.headers["Content-Length"]) // 4)
        server.requests[-1] = None  # they add up to gigabytes
        handler.say(call("read", path=f"f{len(sizes)}.py") if len(sizes) < CALLS else "Done.")
        answered[0] = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder, ModelServer() as server:
        for n in range(CALLS):
            Path(folder, f"f{n}.py").write_text(f"value = compute(file_{n}, 'some words')\n" * 500)
        Path(folder, "octomind.toml").write_text(
            f'max_turns = {CALLS}\nroles = [{{name = "developer", pipeline = ""}}]'
        )
        server.script = [reply]
        Job([*command, "run", "read them all"], folder, clean_env(folder, **server.env())).run()
    tenth, last = (statistics.median(waits[end - 3 : end]) * 1000 for end in (11, CALLS))
    return {
        "largest request": max(sizes),
        "tokens in all": sum(sizes),
        "tenth, ms": round(tenth),
        "last, ms": round(last),
    }


if __name__ == "__main__":
    for product in [OCTOMIND, *([sys.executable, Path(path).resolve()] for path in sys.argv[1:])]:
        print(product[1], json.dumps(measure(product)))
