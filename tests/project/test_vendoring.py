"""The file copied alone, and the project installed."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import pythons
from support.host import Host
from support.sandbox import PRODUCT, ROOT, Sandbox
from support.server import ModelServer
from support.wire import call

WHEELS = Path(sys.prefix, "wheels")  # tests/run downloads them, so that no test needs an index
SHADOWS = "email", "random", "json", "http/__init__", "re", "signal", "typing", "queue", "tomllib"


def vendor(box):
    for name in SHADOWS:
        box.write(f"{name}.py", "raise SystemExit('a module of the user was imported')")
    box.write("login.py", "def login():\n    pass\n")
    shutil.copy(PRODUCT, box.root)


def does_the_main_job(box, server, **options):
    server.script = ["x"] * len(server.requests) + [call("search", query="def login"), "The answer."]
    done = box.run("run", "developer", "fix the login bug", **options)
    assert done.out == "The answer.\n" and "\ndef login():" in server.sent() and "login.py:1:" in server.sent()
    return done


@pytest.mark.parametrize("minor, python", pythons.find().items())
def test_copied_alone_with_no_packages_git_or_bash(box, server, minor, python):
    vendor(box)
    box.command, box.env["PATH"] = [python, "-S", "-W", "error", "octomind.py"], "/nowhere"
    assert "Warning" not in does_the_main_job(box, server).err
    if minor < 11:
        assert "pip install tomli" in box.run("init", code=2).err and not (box.root / "octomind.toml").exists()
        box.write("octomind.toml")
        assert "pip install tomli" in box.run("context", "a task", code=2).err
    else:
        box.run("init")
        does_the_main_job(box, server)


ORDINARY_USER = {"user": 65534, "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}


@pytest.fixture
def open_box():
    """A sandbox that an ordinary user can enter, unlike pytest's folders."""
    with tempfile.TemporaryDirectory() as folder:
        box = Sandbox(Path(folder).resolve())
        vendor(box)
        # Root's own interpreter may be out of another user's reach.
        box.command = ["/usr/bin/python3" if ORDINARY_USER else sys.executable, "octomind.py"]
        box.folder.chmod(0o755)
        yield box


def test_as_an_ordinary_user_in_a_read_only_tree(open_box):
    open_box.write("login_locked.py", "def login(): pass", 0o000)
    for path in open_box.folder, open_box.root, open_box.home:
        path.chmod(0o555)
    with ModelServer() as server:
        open_box.env |= server.env() | {"PATH": "/nowhere"}
        assert "not saved" in does_the_main_job(open_box, server, **ORDINARY_USER).err
        assert "login_locked.py (Permission denied)" in server.sent()


@pytest.mark.parametrize("check", [[], ["--verify", "true"]])
def test_a_write_to_a_protected_file_that_cannot_be_read_is_seen(open_box, check):
    open_box.home.chmod(0o777)
    open_box.write("tests/expected", "one\n", 0o222)
    with ModelServer() as server:
        open_box.env |= server.env() | {"PATH": "/usr/bin:/bin"}
        server.script = [call("shell", command="echo two >> tests/expected"), "Done."]
        flags = "--allow", "shell", "--protect", "tests/", *check
        done = open_box.run("run", *flags, "a task", code=5, **ORDINARY_USER)
    assert "tests/expected has changed, and cannot be put back" in done.err


@pytest.mark.parametrize("source, extras", [("wheel", ""), ("wheel", "[requests]"), ("git", ""), ("git", "[requests]")])
def test_installed(box, server, source, extras):
    checkout, venv = box.folder / "checkout", box.folder / "venv"
    checkout.mkdir()
    for name in "octomind.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, checkout)
    for args in ["init", "-q"], ["add", "-A"], ["commit", "-qm", "Copy"]:
        box.git(*args, cwd=checkout)

    def python(*args):
        env = box.env | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS), "PIP_CONFIG_FILE": os.devnull}
        subprocess.run([sys.executable, "-m", *map(str, args)], env=env, cwd=box.folder, check=True)

    url = f"git+file://localhost{checkout}"
    if source == "wheel":
        python("pip", "wheel", "-q", "--no-deps", checkout)
        url = next(box.folder.glob("*.whl")).as_uri()
    python("venv", "--without-pip", venv)
    python("pip", "--python", venv / "bin/python", "install", "-q", f"octomind-py{extras} @ {url}")
    shutil.rmtree(checkout)
    box.write("login.py", "def login():\n    pass\n")
    box.command = [str(venv / "bin/octomind")]
    box.run("init")
    does_the_main_job(box, server, env={"OCTOMIND_HTTP": "requests" if extras else ""})
    assert "login.py" in box.run("context", "fix the login bug").out
    server.script += [call("edit", path="login.py", old="pass", new="return 1"), "Fixed."]
    assert "Check: passed" in box.run("fix", "--allow", "edit", "grep -q return login.py").err
    with Host(box) as host:
        assert "2:     return 1" in host.text("find", task="login")
    if not extras:
        assert "pip install requests" in box.run("run", "a task", env={"OCTOMIND_HTTP": "requests"}, code=2).err


def test_windows_is_refused_with_the_remedy(box):
    pretend = "import os, sys, octomind; os.name = 'nt'; sys.exit(octomind.main())"
    box.command = [sys.executable, "-c", pretend]
    assert "WSL" in box.run("context", "a task", env={"PYTHONPATH": str(PRODUCT.parent)}, code=2).err


def test_a_pipeline_imports_no_http_or_tls(box):
    box.commit(files={"login.py": ""})
    box.run("init")
    box.command.insert(1, "-Ximporttime")
    imported = {line.rpartition("| ")[2].strip() for line in box.run("context", "fix the login bug").err.splitlines()}
    assert "subprocess" in imported
    assert not imported & {"http", "ssl", "socket", "urllib.request", "requests", "json", "argparse"}
