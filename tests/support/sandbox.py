"""A throwaway project and home folder in which octomind.py runs as a real process."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pexpect
import tomli_w

ROOT = Path(__file__).resolve().parents[2]
PRODUCT = ROOT / "octomind.py"
PATIENCE = 60  # a guard against hangs, not a measure of speed


class Sandbox:
    def __init__(self, folder, product=PRODUCT):
        self.folder, self.root, self.home = folder, folder / "project", folder / "home"
        self.root.mkdir()
        self.home.mkdir()
        self.env = {"PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin", "HOME": str(self.home)}
        self.env |= {"LANG": "C.UTF-8", "GIT_CONFIG_NOSYSTEM": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        self.env["OCTOMIND_TRUST"] = "1"
        self.command = [sys.executable, str(product)]
        self.terminals = []
        self.patience = PATIENCE

    def write(self, name, content="", mode=0o644):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(mode)
        return path

    def script(self, name, body):
        self.write(name, f"#!/usr/bin/env bash\n{body}\n", 0o755)
        return f"./{name}"

    def config(self, **document):
        self.write("octomind.toml", tomli_w.dumps(document))

    def pipeline(self, *steps, **settings):
        """Give the role `developer` these steps: tables, or bare commands."""
        steps = [step if isinstance(step, dict) else {"command": step} for step in steps]
        roles = [{"name": "developer", "pipeline": "p"}]
        self.config(roles=roles, pipelines=[{"name": "p", "steps": steps}], **settings)

    def git(self, *args, cwd=None):
        identity = ["-c", "user.name=test", "-c", "user.email=test@invalid", "-c", "protocol.file.allow=always"]
        # Not the one of --git: projects are set up with options that an old one lacks.
        command = [shutil.which("git"), *identity, "-c", "init.defaultBranch=main", *map(str, args)]
        return subprocess.run(command, cwd=cwd or self.root, env=self.env, check=True, capture_output=True).stdout

    def commit(self, subject="Start", files=None):
        for name, content in (files or {}).items():
            self.write(name, content)
        self.git("init", "-q")
        self.git("add", "-A")
        self.git("commit", "-qm", subject, "--allow-empty")

    def spawn(self, *args, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.root}
        return subprocess.Popen([*self.command, *args], env=self.env | (env or {}), **pipes | options)

    def run(self, *args, stdin=b"", code=0, **options):
        """Run to the end and check the exit code. The result has `out` and `err` as text."""
        process = self.spawn(*args, stdin=subprocess.PIPE, **options)
        process.raw, stderr = process.communicate(stdin if isinstance(stdin, bytes) else stdin.encode(), self.patience)
        process.out, process.err = process.raw.decode(errors="surrogateescape"), stderr.decode()
        assert 'octomind.py", line' not in process.err, process.err
        assert process.returncode in (code if isinstance(code, tuple) else (code,)), process.err
        return process

    def events(self, *args, **options):
        return [json.loads(line) for line in self.run(*args, "--format", "jsonl", **options).out.splitlines()]

    def detect(self, task, *flags, **options):
        output = self.run("step", "detect-files", *flags, stdin=task, **options).out
        return output.rpartition("=== Detected Files ===\n")[2].splitlines()

    def terminal(self, *args, env=None):
        env = self.env | {"TERM": "xterm"} | (env or {})
        program, *words = [*self.command, *args]
        options = {"encoding": "utf-8", "timeout": PATIENCE, "dimensions": (40, 200)}
        self.terminals.append(pexpect.spawn(program, words, cwd=self.root, env=env, **options))
        return self.terminals[-1]

    def end_leftovers(self):
        """Close the terminals, then kill and name whatever still runs in this folder (on Linux)."""
        for terminal in self.terminals:
            terminal.close(force=True)
        left = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "cwd").readlink().is_relative_to(self.folder) and int(process.name) != os.getpid():
                    left.append((process / "cmdline").read_bytes())
                    os.kill(int(process.name), signal.SIGKILL)
        return left

    def sessions(self):
        return sorted(self.home.glob(".local/state/octomind/*/*.jsonl"))


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def read_pids(path, count=1):
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= count)
    return [int(pid) for pid in path.read_text().split()]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


def memory_cap():
    """For preexec_fn: half a gigabyte of data, where the system enforces it."""
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))


def section(output, name):
    return re.split(r"\n\n=== ", output.rpartition(f"\n=== {name} ===\n")[2])[0]
