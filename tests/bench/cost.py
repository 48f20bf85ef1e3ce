"""The expected cost of a fix, from the main model's first request, with the default pipeline and with none.

If that request of S tokens shows each changed line and the two on either side, the fix costs S, in one call. Otherwise
the model looks once, and all is sent again: 2S + 1,400 if the request names the file, else 2S + 1,900.

usage: cost.py CLONES TREES TASKS...
"""

import json
import re
import sys
import tempfile
from multiprocessing import Pool
from pathlib import Path
from statistics import mean

import tasks
from measure import OCTOMIND, ROOT, Job, clean_env

sys.path.append(str(ROOT / "tests"))
from support.server import ModelServer, size  # noqa: E402

LOOK, SEARCH = 1400, 1900
MARGIN = 2


def first_request(task, tree):
    """Its tokens without the project's rules, its tokens with the task alone, and what is added to the task."""
    with tempfile.TemporaryDirectory() as home, ModelServer() as server:
        server.stands_by = True
        command = [*OCTOMIND, "run", "--no-config", "--allow", "edit,shell"]
        Job(command, tree, clean_env(home, **server.env()), task.encode()).run()
    request = server.requests[0]
    message = request["messages"][-1]
    sent = message["content"] = re.sub(r"(?s)(\n=== Project ===\n.*?)\n--- .*", r"\1", message["content"])
    tokens = size(request)
    alone, *added = re.split(r"\n+(?==== (?:Detected Files|Code) ===\n)", sent, maxsplit=1)
    message["content"] = alone
    return tokens, size(request), "".join(added)


def shown_lines(added, path):
    excerpt = re.search(rf"(?ms)^--- {re.escape(path)} [^\n]*---$(.*?)(?=^--- [^\n]* ---$|^=== |\Z)", added)
    text = excerpt[1] if excerpt else ""
    numbers = set(map(int, re.findall(r"(?m)^(\d+):", text)))
    for first, last, is_folded in re.findall(r"(?m)^\[lines (\d+)-?(\d*)(:?)", text):
        lines = set(range(int(first), int(last or first) + 1))
        numbers = numbers - lines if is_folded else numbers | lines
    return numbers


def costs(task, tree):
    """The cost with the pipeline and without, the calls, and the tokens that the pipeline adds."""
    tokens, alone, added = first_request(task["task"], tree)
    lines = (tree / task["file"]).read_text("utf-8", "replace").split("\n")
    around = {number + offset for number in task["lines"] for offset in range(-MARGIN, MARGIN + 1)}
    needed = {number for number in around if 0 < number <= len(lines) and lines[number - 1].strip()}
    shown = shown_lines(added, task["file"])
    if shown and needed <= shown:
        return tokens, 2 * alone + SEARCH, 1, tokens - alone
    look = LOOK if task["file"] in task["task"] + added else SEARCH
    return 2 * tokens + look, 2 * alone + SEARCH, 2, tokens - alone


def main(clones, trees, *sets):
    print(f"The fixed part of a request has {first_request('a task', ROOT)[1]} tokens")
    for path in sets:
        cases = [(task, tasks.check_out(task, clones, trees)) for task in tasks.load(path) if task.get("lines")]
        with Pool() as pool:
            ours, bare, calls, added = map(mean, zip(*pool.starmap(costs, cases, 1)))
        figures = {"tasks": len(cases), "cost": round(ours / bare, 3), "calls": round(calls, 3), "added": round(added)}
        print(Path(path).stem, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[3:] else sys.exit(__doc__)
