"""A command that nobody approved gets no credentials, and cannot reach outside the project."""

import ctypes
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.calc import ALLOW, shell
from support.server import KEY

pytestmark = pytest.mark.usefixtures("stands_by")

HAS_LANDLOCK = sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, 0, 1) > 0
needs_landlock = pytest.mark.skipif(not HAS_LANDLOCK, reason="this kernel has no Landlock")
SECRETS = {"DB_PASSWORD": "Sunshine2024!", "DATABASE_URL": "postgres://app:Tr0ub4dor3x@db/app", "PLAIN": "a setting"}


def names_in(path):
    return {line.partition("=")[0] for line in path.read_text().splitlines()} & {*SECRETS, "MOCK_API_KEY"}


@pytest.mark.parametrize(
    "flags, role, handed_on",
    [([], {}, set()), (["--pass-env", "DB_PASSWORD"], {"pass_env": ["MOCK_API_KEY"]}, {"DB_PASSWORD", "MOCK_API_KEY"})],
)
def test_the_shell_gets_no_credential_and_a_check_all_but_the_models_key(box, server, bare, flags, role, handed_on):
    bare(role)
    server.script = [shell("env > shell.env.txt"), "Done."]
    box.run("fix", *ALLOW, *flags, "env >> check.env.txt; test -e shell.env.txt", env=SECRETS)
    assert names_in(box.root / "shell.env.txt") == {"PLAIN", "DATABASE_URL", *handed_on}
    assert names_in(box.root / "check.env.txt") == {*SECRETS, *handed_on}


def test_a_users_step_gets_the_key(box, server):
    box.pipeline(["sh", "-c", "env > step.txt; cat"])
    box.run("run", "a task")
    assert KEY in (box.root / "step.txt").read_text()


@pytest.fixture
def home(box):
    (box.home / ".aws").mkdir()
    (box.home / ".aws/credentials").write_text("very private\n")
    (box.home / "notes").write_text("my notes\n")
    return box.home


@needs_landlock
@pytest.mark.parametrize(
    "command", ["rm ~/notes", ": > ~/notes", "mv ~/notes .", "touch ~/new", "cat ~/.aws/credentials"]
)
def test_a_refusal_tells_the_model_and_the_user_why(box, server, home, command):
    server.script = [shell(command), "Done."]
    assert "--no-sandbox" in box.run("run", *ALLOW, "a task", code=(0, 4)).err
    assert "commands are confined" in server.sent()
    assert "very private" not in server.sent()
    assert (home / "notes").read_text() == "my notes\n"
    assert not (home / "new").exists()


@needs_landlock
def test_the_project_temporary_folders_and_other_files_stay_in_reach(use, home):
    work = 'mkdir a b && date > a/c && mv a/c b && date > "$(mktemp)" && date > /dev/null && ls ~ && cat ~/notes'
    assert use("shell", command=work).endswith("my notes\n")


@pytest.mark.parametrize("flags, code", [(["--no-sandbox"], 0), (["--verify", "rm -f ~/notes"], 0)])
def test_the_flag_lifts_it_and_a_check_is_free(box, server, home, flags, code):
    server.script = [shell("rm ~/notes"), "Done."]
    box.run("run", *ALLOW, *flags, "a task", code=code)
    assert not (home / "notes").exists()


def test_a_command_that_the_user_approves_is_free(box, server, home):
    server.script = [shell("rm ~/notes"), "Done."]
    terminal = box.terminal("run", "a task")
    terminal.expect(r"\[y/N\] ")
    terminal.sendline("y")
    terminal.read()
    assert not (home / "notes").exists()


def test_without_landlock_the_last_line_says_so(box, server):
    box.write("hide/ctypes.py", "raise ImportError\n")
    server.script = [shell("true"), "Done."]
    done = box.run("run", "-q", *ALLOW, "a task", env={"PYTHONPATH": str(box.root / "hide")})
    assert done.err.endswith("commands were not confined: this system lacks Landlock 2 or later\n")


PYTEST = {"test_a.py": "def test_a(tmp_path): (tmp_path / 'a').touch()\n"}
TOOLCHAINS = {
    "pytest -q": PYTEST,
    "uv run --offline python -c 'print(1)'": {"pyproject.toml": "[project]\nname = 'a'\nversion = '1'\n"},
    "npm test": {"package.json": '{"scripts": {"test": "node --test"}}', "a.test.js": "require('node:test')('a')"},
    "go test ./...": {"go.mod": "module a\n", "a_test.go": 'package a\nimport "testing"\nfunc TestA(*testing.T) {}'},
    "cargo test --offline": {
        "Cargo.toml": "[package]\nname = 'a'\nversion = '1.0.0'",
        "src/lib.rs": "#[test] fn a() {}",
    },
    "git -c user.name=a -c user.email=a@invalid commit --allow-empty -m a": {},
}


@needs_landlock
@pytest.mark.parametrize("command", TOOLCHAINS, ids=lambda command: command.split()[0])
def test_real_toolchains_work_in_a_worktree_from_an_empty_home(box, server, command):
    program = shutil.which(command.split()[0])
    if not program:
        pytest.skip("it is not installed")
    box.env["PATH"] += f":{os.path.dirname(program)}"
    box.env["RUSTUP_HOME"] = str(Path(program).parents[2] / ".rustup")
    box.commit(files=TOOLCHAINS[command])
    box.git("worktree", "add", box.home / "work")
    (box.home / "main").mkdir()
    box.root = box.root.rename(box.home / "main")  # out of the temporary folder's reach
    box.git("worktree", "repair")
    server.script = [shell(command), "Done."]
    [result] = [
        event
        for event in box.events("run", *ALLOW, "a task", cwd=box.home / "work")
        if "ok" in event and "text" in event
    ]
    assert result["ok"] and "confined" not in result["text"], result["text"]


@needs_landlock
def test_a_throwaway_home_does_not_bar_the_temporary_folder_around_it(box, use):
    assert use("shell", command="echo made > ../new && cat ../new") == "made\n"


def test_a_url_keeps_all_but_its_password_and_a_failure_says_how_to_hand_that_on(box, server, bare):
    server.script = [shell("echo $DATABASE_URL > url; false"), "Done."]
    box.run("run", *ALLOW, "a task", env={"DATABASE_URL": "postgres://shop:Zq8vK2mXw9Lp@db:5432/live"})
    assert (box.root / "url").read_text() == "postgres://shop:withheld@db:5432/live\n"
    assert "--pass-env DATABASE_URL" in server.sent()


def test_the_active_venv_and_mavens_wrapper_can_be_written(box, server, home):
    box.write("../home/venv/pyvenv.cfg")
    box.script("../bin/java", "")
    server.script = [shell("touch $VIRTUAL_ENV/new ~/.m2/wrapper/new ~/other"), "Done."]
    box.run("run", *ALLOW, "a task", env={"VIRTUAL_ENV": f"{home}/venv", "PATH": f"{box.env['PATH']}:{box.folder}/bin"})
    assert [(home / name).exists() for name in ("venv/new", ".m2/wrapper/new", "other")] == [True, True, False]
