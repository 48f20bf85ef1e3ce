"""Each command and tool on a generated input of a usual size, and on one ten times as large.

A case sets its project up and returns the run to time. A ratio above 10 means a cost that grows faster than the job.

usage: scaling.py [CASE...]
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tasks
from measure import ROOT, cached_start, clean_env

sys.path.append(str(ROOT / "tests"))
from support.server import ModelServer  # noqa: E402
from support.wire import call, together  # noqa: E402

TASK = "the invoice for a late shipment is wrong"
WORDS = ["invoice", "shipment", "ledger", "tariff", "parcel", "refund", "quota"]
REWRITE = "git ls-files -z {} | xargs -0 sed -i s/amount/total/"
CASES = {}


def case(usual, unit):
    return lambda function: CASES.setdefault(function.__name__, (function, usual, unit))


def source(number, functions=12):
    word = WORDS[number % len(WORDS)]
    return "".join(f"def {word}_{number}_{n}(amount):\n    return amount * {n}\n\n\n" for n in range(functions))


def log(lines):
    return "".join(f"{WORDS[n % 7]} {n}: {'ValueError: bad' if n % 997 == 0 else 'step done'}\n" for n in range(lines))


class Project:
    def __init__(self, folder, server):
        self.home, self.root, self.server = Path(folder), Path(folder, "project"), server
        self.root.mkdir()
        self.env = clean_env(folder, **server.env())
        self.start = cached_start(sys.executable, folder)
        self.run("--version")  # which caches the bytecode

    def commit(self, count=5, name="src/unit", **more):
        files = {f"{name}{n // 50}/{WORDS[n % 7]}_{n}.py": source(n) for n in range(count)}
        for path, text in (files | more).items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_text(text)
        for args in ["init", "-q"], ["add", "-A"], ["-c", "gc.auto=0", "commit", "-qm", "Generate"]:
            tasks.git(self.root, *args)
        time.sleep(2)  # a checkpoint copies the files that are newer than that
        return self

    def shell(self, line):
        subprocess.run(line, shell=True, cwd=self.root, check=True)
        return self

    def run(self, *words, stdin="", code=0):
        start = time.perf_counter()
        options = {"cwd": self.root, "env": self.env, "input": stdin, "text": True, "capture_output": True}
        done = subprocess.run([*self.start, *words], **options)
        if done.returncode != code:
            sys.exit(f"{words} exited with {done.returncode}:\n{done.stderr[-2000:]}")
        return time.perf_counter() - start

    def calls(self, *calls):
        self.server.script = [*calls, call("done", answer="Done.", as_intended=True)]
        return self.run("run", "--allow", "edit,shell", "--max-turns", "9999", "--config", self.bare(), TASK)

    def bare(self):
        (self.home / "bare.toml").write_text('roles = [{ name = "developer", pipeline = "" }]')
        return self.home / "bare.toml"

    def with_copies(self, pattern, count):
        [saved] = self.home.glob(f".local/state/octomind/*/{pattern}")
        for n in range(count):
            shutil.copy(saved, saved.with_name(f"{n + 1}-copy{saved.suffix}"))
        return self

    def with_turns(self, count):
        self.commit(20).run("run", "--agent", REWRITE.format("src"), "--verify", "true", TASK)
        return self.with_copies("turns/*.json", count)


@case(1000, "files")
def context(project, size):
    return project.commit(size).run("context", TASK)


@case(5000, "lines of task")
def context_for_a_log(project, size):
    return project.commit().run("context", stdin=log(size))


@case(100, "changed files")
def review(project, size):
    return project.commit(size).shell(REWRITE.format("src")).run("context", "review my changes")


@case(100, "changed files")
def whole_diff(project, size):
    return project.commit(size).shell(REWRITE.format("src")).run("step", "diff", "--whole", stdin=TASK)


@case(20_000, "lines")
def condense(project, size):
    return project.run("step", "condense", stdin=log(size))


@case(100, "roles")
def check(project, size):
    roles = "".join(f'[[roles]]\nname = "r{n}"\n' for n in range(size))
    return project.commit(**{"octomind.toml": roles}).run("check")


@case(100, "items")
def foreach_command(project, size):
    step = '{ type = "foreach", parse_pattern = ".+", substeps = [{ command = "cat" }] }'
    config = f'pipelines = [{{ name = "context", steps = [{step}] }}]'
    return project.commit(**{"octomind.toml": config}).run("context", stdin=log(size))


@case(20, "items")
def foreach_role(project, size):
    each = '{ type = "foreach", parse_pattern = ".+", substeps = [{ role = "one", verify = "true" }] }'
    config = f"""roles = [{{ name = "all", workflow = "w" }}, {{ name = "one", agent = "echo $$ >> notes" }}]
    workflows = [{{ name = "w", steps = [{{ command = "seq {size}" }}, {each}] }}]"""
    return project.commit(**{"octomind.toml": config}).run("run", "all", TASK)


@case(1000, "files")
def hook(project, size):
    return project.commit(size).run("hook", stdin=json.dumps({"prompt": TASK, "session_id": "s"}))


@case(1000, "files")
def mcp(project, size):
    request = {"id": 1, "method": "tools/call", "params": {"name": "find", "arguments": {"task": TASK}}}
    project.commit(size)
    start = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*project.start, "mcp"], cwd=project.root, env=project.env, **pipes) as server:
        print(json.dumps(request), file=server.stdin, flush=True)
        assert "=== Code ===" in server.stdout.readline()
    return time.perf_counter() - start


@case(100, "sessions")
def sessions(project, size):
    project.commit(20).calls(*[call("read", path="src/unit0/invoice_0.py", start=n + 1) for n in range(10)])
    return project.with_copies("*.jsonl", size).run("sessions")


@case(100, "earlier calls")
def resume(project, size):
    project.commit(big=source(0, 3000)).calls(
        *[call("read", path="big", start=n + 1, end=n + 200) for n in range(size)]
    )
    project.server.script = ["Done."]
    return project.run("run", "--resume-recent", "why?")


@case(100, "earlier turns")
def verify_after_many_turns(project, size):
    return project.with_turns(size).run("fix", "--agent", "true", "true")


@case(100, "earlier turns")
def undo_after_many_turns(project, size):
    return project.with_turns(size).run("undo")


@case(300, "changed files")
def verify_and_patch(project, size):
    flags = "--verify", "true", "--patch", "../changes.patch"
    return project.commit(size).run("run", "--agent", REWRITE.format("src"), *flags, TASK)


@case(300, "changed files")
def revert(project, size):
    flags = "--verify", "false", "--revert-on-fail"
    return project.commit(size).run("run", "--agent", REWRITE.format("src"), *flags, TASK, code=5)


@case(100, "changed tests")
def second_run(project, size):
    return project.commit(size, "tests/unit").run("run", "--agent", REWRITE.format("tests"), "--verify", "true", TASK)


@case(20_000, "lines of report")
def failed_check(project, size):
    project.commit(report=log(size))
    return project.run("fix", "--agent", "touch fixed", "test -e fixed || ! cat report")


@case(1000, "items")
def schema(project, size):
    shape = {"type": "array", "uniqueItems": True, "items": {"type": "object", "required": ["n"]}}
    project.commit(schema=json.dumps(shape), answer=json.dumps([{"n": n} for n in range(size)]))
    return project.run("run", "--agent", "cat answer", "--schema", "schema", TASK)


@case(10_000, "lines")
def read(project, size):
    return project.commit(**{"big.py": source(0, size // 4)}).calls(call("read", path="big.py", start=-100))


@case(1000, "files")
def read_a_definition(project, size):
    return project.commit(size).calls(call("read", name="invoice_700_3"))


@case(1000, "files")
def search(project, size):
    return project.commit(size).calls(call("search", query="wombat"), call("search", query="amount"))


@case(1000, "files")
def search_a_regex(project, size):
    return project.commit(size).calls(call("search", query=r"wombat\d", regex=True))


@case(5000, "lines")
def edit(project, size):
    project.commit(**{"big.py": source(0, size // 4)})
    missed = call("edit", path="big.py", old="def invoice_0_7(amont):", new="")
    return project.calls(missed, call("edit", path="big.py", old="invoice_0_7(", new="bill("))


@case(1000, "places")
def edit_all(project, size):
    project.commit(**{"big.py": source(0, size // 2)})
    return project.calls(call("edit", path="big.py", old="amount", new="total", all=True))


@case(50, "edits in one reply")
def many_edits(project, size):
    paths = [f"src/unit{n // 50}/{WORDS[n % 7]}_{n}.py" for n in range(size)]
    return project.commit(size).calls(together(*(call("edit", path=path, old="* 11", new="* 12") for path in paths)))


@case(20_000, "lines of output")
def shell(project, size):
    return project.commit(report=log(size)).calls(call("shell", command="tac report | rev | rev"))


@case(1000, "files")
def ten_commands(project, size):
    return project.commit(size).calls(*(call("shell", command=f"echo {n}") for n in range(10)))


def main(names):
    for name in names or CASES:
        function, usual, unit = CASES[name]
        seconds = []
        for size in usual, 10 * usual:
            with tempfile.TemporaryDirectory() as folder, ModelServer() as server:
                seconds.append(function(Project(folder, server), size))
        small, large = seconds
        print(
            f"{name:24}{usual:>7,} {unit:19}{small:5.2f}s, ten times: {large:5.2f}s = {large / small:.1f}x", flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1:])
