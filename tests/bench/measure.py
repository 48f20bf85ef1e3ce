"""Time and memory of whole processes, for the benchmarks."""

import json
import os
import shlex
import subprocess
import sys
import time
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
OCTOMIND = [sys.executable, str(ROOT / "octomind.py")]
# A child's peak starts at its parent's size, so a small launcher stands in between.
LAUNCHER = """
import os, sys
usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)[2]
print("\\n", usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024), file=sys.stderr)
"""


def clean_env(home, **extra):
    return {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", "OCTOMIND_TRUST": "1", **extra}


def bare_python(folder):
    """An interpreter with no packages, whose start no .pth file slows."""
    venv.create(Path(folder, "empty"), symlinks=True)
    return Path(folder, "empty/bin/python")


def cached_start(python, home):
    """The words with which the examples for hooks start the product, from cached bytecode."""
    settings = json.loads((ROOT / "examples/agents/hook-settings.json").read_text())
    command = settings["hooks"]["UserPromptSubmit"][0]["hooks"][0]["command"]
    command = command.replace("${XDG_CACHE_HOME:-$HOME/.cache}", str(home)).replace("$CLAUDE_PROJECT_DIR", str(ROOT))
    words = shlex.split(command)
    return [python, *words[1 : words.index("hook")]]


class Job(NamedTuple):
    command: list
    cwd: Path
    env: dict
    stdin: bytes = b""

    def run(self, launcher=()):
        command = [*launcher, *map(str, self.command)]
        done = subprocess.run(command, cwd=self.cwd, env=self.env, input=self.stdin, capture_output=True)
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr.decode()}")
        return done

    def timed(self):
        start = time.perf_counter()
        output = self.run().stdout
        return time.perf_counter() - start, output

    def megabytes(self):
        return float(self.run([sys.executable, "-S", "-c", LAUNCHER]).stderr.split()[-1])


def race(jobs, rounds):
    """Each job's median seconds. They take turns, so that a busy moment slows them all."""
    laps = [[job.timed()[0] for job in jobs] for _ in range(rounds + 1)][1:]  # the first warms caches
    return [sorted(times)[rounds // 2] for times in zip(*laps)]
