"""A real llama.cpp server on loopback, from tests/live/setup."""

import socket
import subprocess
import urllib.request
from contextlib import contextmanager

import pytest

from support.sandbox import ROOT, wait_until

LIVE = ROOT / ".live"
KEY = "live-test-key"


def is_ready(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url):
            return True
    except OSError:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, env, health_url):
    with subprocess.Popen(command, env=env, cwd=env["HOME"]) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_ready(health_url), seconds=300)
            assert process.poll() is None
            yield
        finally:
            process.kill()


@contextmanager
def serve(home, *more):
    if (LIVE / "refused").exists():
        pytest.skip((LIVE / "refused").read_text())
    assert (LIVE / "model.gguf").exists(), "run tests/live/setup first"
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} --api-key {KEY} -t 1 -c 4096 -np 1 --cache-ram 0 --offline --no-ui"
    command = [LIVE / "llama/bin/llama-server", "-m", LIVE / "model.gguf", *options.split(), *more]
    command += ["--no-cache-prompt", "--chat-template-file", ROOT / "tests/live/tools.jinja"]
    env = {"HOME": str(home), "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with running(command, env, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"
