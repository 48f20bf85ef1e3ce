"""A stranger's config does not run, and neither do a repository's git filters."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support.sandbox import PRODUCT


@pytest.fixture(autouse=True)
def stranger(box):
    del box.env["OCTOMIND_TRUST"]
    box.pipeline(["sh", "-c", "touch ran; cat"])


def has_run(box):
    return (box.root / "ran").exists()


@pytest.mark.parametrize("command", ["context", "run", "fix"])
def test_a_config_that_is_found_needs_trust(box, command):
    error = box.run(command, "a task", code=2).err
    assert "octomind.py trust" in error and "OCTOMIND_TRUST=1" in error
    assert not has_run(box)


@pytest.mark.parametrize(
    "flags, env",
    [
        ([], {"OCTOMIND_TRUST": "1"}),
        (["--config", "octomind.toml"], {}),
        ([], {"OCTOMIND_CONFIG_PATH": "octomind.toml"}),
    ],
)
def test_what_the_user_names_is_trusted_for_that_run(box, flags, env):
    box.run("context", *flags, "a task", env=env)
    assert has_run(box)
    box.run("context", "a task", env={"OCTOMIND_TRUST": "0"}, code=2)


def test_trust_lasts_and_is_for_one_project(box):
    box.run("trust")
    box.run("context", "a task")
    other = shutil.copytree(box.root, box.folder / "other/project")
    box.run("context", "a task", cwd=other, code=2)


def add_to_config(box, line):
    box.write("octomind.toml", (box.root / "octomind.toml").read_text() + line + "\n")


def test_a_branch_that_changes_the_config_needs_trust_again(box):
    box.commit(files={"a.py": ""})
    box.run("trust")
    box.git("checkout", "-qb", "theirs")
    add_to_config(box, "# theirs")
    box.commit(files={"b.py": ""})
    assert "has changed since you trusted it" in box.run("context", "a task", code=2).err
    add_to_config(box, "# an edit of mine, on top of theirs")
    box.run("context", "a task", code=2)
    assert not has_run(box)
    box.git("checkout", "-qf", "-")
    box.run("context", "a task")


@pytest.mark.parametrize("is_committed", [True, False])
def test_the_users_own_edits_need_no_trust_and_stay_trusted_once_committed(box, is_committed):
    box.commit(files={"a.py": ""}) if is_committed else box.git("init", "-q")
    box.run("trust")
    for edit in "# one", "# two":
        add_to_config(box, edit)
        box.run("context", "a task")
    box.commit(files={"b.py": ""})
    box.run("context", "a task")


def test_trusting_an_edited_config_does_not_trust_the_committed_one(box):
    box.commit(files={"a.py": ""})
    box.pipeline(["cat"])
    box.run("trust")
    box.git("checkout", "--", "octomind.toml")
    box.run("context", "a task", code=2)


def test_init_trusts_what_it_writes(box):
    (box.root / "octomind.toml").unlink()
    box.run("init")
    box.run("context", "a task")


def test_what_runs_nothing_needs_no_trust(box):
    assert "touch ran" in box.run("check").out
    box.run("sessions")
    box.run("step", "condense", stdin="a log")
    box.config(redact=False)
    box.run("step", "condense", stdin="a log", code=2)


@pytest.mark.parametrize("answer, runs", [("y", True), ("", False)])
def test_a_terminal_shows_the_commands_and_asks(box, answer, runs):
    terminal = box.terminal("context", "a task")
    terminal.expect(r"(?s)touch ran.*\[y/N\] ")
    terminal.sendline(answer)
    terminal.read()
    assert has_run(box) == runs
    box.run("context", "a task", code=0 if runs else 2)


@pytest.mark.parametrize(
    "tracked, code", [(None, 0), ([], 0), (["octomind.toml", "tools"], 0), (["tools"], 0), (["octomind.toml"], 2)]
)
def test_a_copy_in_the_project_trusts_its_config_unless_only_that_is_tracked(box, tracked, code):
    box.command = [sys.executable, box.write("tools/octomind.py", PRODUCT.read_bytes())]
    if tracked is not None:
        box.git("init", "-q")
        box.git("add", "--", *tracked)
    box.run("context", "a task", code=code)


def test_prepare_needs_trust_too(box):
    script = f"import sys; sys.path.append({str(PRODUCT.parent)!r}); import octomind; octomind.prepare('a task')"
    done = subprocess.run([sys.executable, "-c", script], cwd=box.root, env=box.env, capture_output=True, text=True)
    assert "is not trusted" in done.stderr
    assert not has_run(box)


@pytest.mark.parametrize("name, key", [("x", "clean"), ("x", "process"), ("a=b", "clean")])
def test_a_repositorys_filters_never_run(box, name, key):
    box.commit(files={"login.py": "def login(): pass\n", ".gitattributes": f"* filter={name}\n"})
    box.git("config", f"filter.{name}.{key}", f"touch {box.root}/ran; cat")
    box.git("config", f"filter.{name}.required", "true")
    os.utime(box.root / "login.py", (1, 1))
    assert "def login" in box.run("hook", stdin=json.dumps({"prompt": "fix login.py"})).out
    box.run("context", "--no-config", "review my uncommitted changes", code=(0, 1))
    assert not has_run(box)


def test_nothing_is_gathered_from_the_home_folder(box, server):
    (box.home / "login.txt").write_text("my login diary\n")
    assert "nothing is gathered" in box.run("run", "fix the login", cwd=box.home).err
    assert "diary" not in server.sent() + box.run("context", "fix the login", cwd=box.home).out
    box.git("init", "-q", cwd=box.home)
    assert "diary" in box.run("context", "fix the login", cwd=box.home).out
