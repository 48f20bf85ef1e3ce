"""Start-up, cost per step and growth with size. Needs Python 3.11 or later.

usage: startup.py [PATH_OF_LLM]    (`pip install llm` in a venv of its own)
"""

import json
import sys
import tempfile
from pathlib import Path

from measure import ROOT, Job, bare_python, cached_start, clean_env, race

sys.path.append(str(ROOT / "tests"))
from support.server import ModelServer, frame  # noqa: E402

ROLE = 'roles = [{name = "developer", pipeline = "p"}]'
BASH_LOOP = 'text=task; for ((i = 0; i < $0; i++)); do text=$(cat <<<"$text"); done'


class Bench:
    def __init__(self, folder, server):
        self.folder, self.server, self.python = folder, server, bare_python(folder)
        self.env = clean_env(folder, LLM_USER_PATH=str(folder), **server.env())

    def job(self, *command, stdin=b""):
        return Job(command, self.folder, self.env, stdin)

    def octomind(self, command, cats, task=b"a task"):
        config = self.folder / f"{cats}.toml"
        steps = ", ".join(['{command = "cat"}'] * cats)
        config.write_text(f'{ROLE}\npipelines = [{{name = "p", steps = [{steps}]}}]')
        return self.job(self.python, ROOT / "octomind.py", command, "--config", config, stdin=task)

    def start_up(self, llm):
        model = {"model_id": "mock", "model_name": "m", "api_base": self.server.url + "/v1"}
        (self.folder / "extra-openai-models.yaml").write_text(json.dumps([model]))
        jobs = [self.job(self.python, "-c", "pass"), self.octomind("context", 2), self.octomind("run", 2)]
        jobs.append(self.job(*cached_start(self.python, self.folder), *jobs[1].command[2:], stdin=b"a task"))
        bare, context, run, cached, *rival = race(jobs + ([self.job(llm, "-m", "mock", "a task")] if llm else []), 25)
        print(f"bare interpreter: {bare * 1000:.1f} ms")
        print(f"context, two steps: {context / bare:.1f}x, {jobs[1].megabytes():.0f} MB; cached {cached / bare:.1f}x")
        print(
            f"run, two steps and a call: {run / bare:.1f}x",
            *(f"({seconds / run:.1f}x faster than llm)" for seconds in rival),
        )

    def per_step(self):
        jobs = [self.octomind("context", 201), self.octomind("context", 1)]
        many, one, loop, single = race(jobs + [self.job("bash", "-c", BASH_LOOP, n) for n in (201, 1)], 15)
        print(f"200 cat steps: {(many - one) * 5:.2f} ms each, {(many - one) / (loop - single):.2f}x a bash loop")

    def growth(self, name, small, large):
        tenth, whole = race([small, large], 5)
        memory = large.megabytes() / small.megabytes()
        print(f"{name}: {whole:.2f}s; {whole / tenth:.1f}x the time and {memory:.1f}x the memory of a tenth")


def as_many_events_as_asked(handler):
    *words, end = (frame(event) for event in handler.events("a word ")[1:])
    count = handler.body["messages"][-1]["content"]
    handler.begin()
    handler.chunk(words[0] * (int(count) if count.isdigit() else 1) + b"".join(words[1:]) + end)
    handler.chunk(b"")


def main(llm=None):
    with tempfile.TemporaryDirectory() as folder, ModelServer() as server:
        server.script = [as_many_events_as_asked]
        bench = Bench(Path(folder), server)
        bench.start_up(llm)
        bench.per_step()
        bench.growth(
            "20 MB task", *(bench.octomind("context", 2, b"some words of text.\n" * n) for n in (10**5, 10**6))
        )
        bench.growth("100,000 events", *(bench.octomind("run", 2, b"%d" % n) for n in (10**4, 10**5)))


if __name__ == "__main__":
    main(*sys.argv[1:])
