"""Any turn can be undone, also after a resume or a kill."""

import os
import random
import re
import shutil
import signal
import subprocess
import time

import pytest

from support.calc import ALLOW, edit, shell
from support.sandbox import is_running, read_pids, wait_until
from support.trees import CONTENTS, NAMES, REVERT, random_command, tree
from support.wire import together

COMMIT = "git -c user.name=a -c user.email=a@invalid commit -qam theirs"


def turn(box, server, *work, flags=(), code=(0, 4)):
    server.script = ["x"] * len(server.requests) + [*work, "Done."]
    return box.run("run", *ALLOW, *flags, "a task", code=code)


def undo_all(box):
    while (done := box.run("undo", code=(0, 2, 4))).returncode != 2:
        if done.returncode:  # the user has changed all of that turn's files
            os.unlink(re.search("delete (.*)", done.err)[1])


def killed_turn(box, server, command, flags=()):
    """Kill a run during its command. Return once that has ended, and a person could have typed something."""
    pid_file = box.folder / f"pid{len(server.requests)}"
    pid_file.touch()
    server.script = ["x"] * len(server.requests) + [shell(f"{command}; echo $$ > {pid_file}; sleep 600")]
    with box.spawn("run", *ALLOW, *flags, "a task") as process:
        [pid] = read_pids(pid_file)
        process.kill()
    wait_until(lambda: not is_running(pid))
    time.sleep(0.4)


@pytest.mark.parametrize("seed", range(10))
def test_undo_gives_the_starting_tree_back_and_loses_nothing_of_the_users(box, server, bare, seed):
    chance = random.Random(seed)
    box.commit(files={name: chance.choice(CONTENTS) for name in chance.sample(NAMES, 4)})
    if seed % 3 == 0:
        shutil.rmtree(box.root / ".git")
    subprocess.run(["bash", "-c", random_command(chance, NAMES)], cwd=box.root, capture_output=True)
    start, saves = tree(box.root), []
    for number in range(4):
        flags = ["-n", chance.choice("ab")]
        if chance.random() < 0.3:
            killed_turn(box, server, random_command(chance, NAMES), flags)
        else:
            work = [edit("", f"new {number}\n", chance.choice(NAMES)), shell(random_command(chance, NAMES))]
            turn(box, server, *chance.sample(work, 2), flags=flags)
        if chance.random() < 0.5:
            name = chance.choice([*NAMES, "notes"])
            (box.root / name).unlink(missing_ok=True)
            box.write(name, f"the user's, after turn {number}\n")
            saves.append((name, tree(box.root)[name]))
    undo_all(box)
    assert tree(box.root) == start | dict(saves)


def test_a_days_work_comes_back_after_a_checkout(box, server):
    box.commit(files={"a.py": "old\n"})
    box.write("a.py", "a day's work\r\n")
    box.write("untracked.bin", b"\0\xff")
    before = tree(box.root)
    index = (box.root / ".git/index").read_bytes()
    turn(box, server, edit("", "first\n", "b.py"))
    assert (box.root / ".git/index").read_bytes() == index
    turn(box, server, shell("git checkout -- . && git clean -fdq"))
    assert "Put back a.py, b.py, untracked.bin" in box.run("undo").err
    box.run("undo")
    assert tree(box.root) == before
    assert "nothing to undo" in box.run("undo", code=2).err


def test_a_session_can_be_picked_and_its_model_is_told(box, server):
    turn(box, server, edit("", "1\n", "one.py"), flags=["-n", "one"])
    turn(box, server, edit("", "2\n", "two.py"), flags=["-n", "two"])
    box.run("undo", "-r", "one")
    assert sorted(tree(box.root)) == ["two.py"]
    turn(box, server, flags=["-r", "one"])
    assert "I undid your last changes to one.py" in server.sent()


def test_after_a_kill_the_users_later_work_is_left_and_named(box, server):
    box.commit(files={"a.py": "a\n", "b.py": "b\n"})
    killed_turn(box, server, "echo model | tee a.py b.py")
    box.write("b.py", "mine\n")
    box.write("c.py", "mine too\n")
    assert "b.py is not put back: someone else" in box.run("undo").err
    assert [(box.root / name).read_text() for name in ("a.py", "b.py", "c.py")] == ["a\n", "mine\n", "mine too\n"]


def test_a_run_that_is_still_going_is_not_undone(box, server):
    server.script = [edit("", "new\n", "a.py"), shell("echo $$ > pid; sleep 600")]
    with box.spawn("run", *ALLOW, "a task") as process:
        read_pids(box.root / "pid")
        assert "in use" in box.run("undo", code=2).err
        process.terminate()
    assert (box.root / "a.py").exists()


def test_a_check_ends_when_we_are_killed(box, server):
    with box.spawn("fix", *ALLOW, "echo $$ > pid; sleep 600") as process:
        [pid] = read_pids(box.root / "pid")
        process.kill()
    wait_until(lambda: not is_running(pid), 10)


def test_a_failed_run_says_how_to_undo_it(box, server):
    done = turn(box, server, edit("", "new\n", "a.py"), flags=["-q", "-n", "my try", "--verify", "false"], code=5)
    assert done.err.endswith("To take that back: python octomind.py undo -r 'my try'\n")
    assert "undo" not in turn(box, server, edit("", "new\n", "b.py")).err


def test_a_file_too_large_to_keep_makes_the_undo_fail(box, server):
    os.truncate(box.write("dump.bin"), 40 << 20)
    turn(box, server, shell("rm dump.bin"))
    assert "dump.bin is not put back: it is too large" in box.run("undo", code=4).err


def test_a_revert_names_a_commit(box, server):
    box.commit(files={"a.py": "a\n"})
    server.script = [together(edit("a", "b", "a.py"), shell(COMMIT)), "Done."]
    *events, last = box.events(*REVERT, "false", code=5)
    assert (last["reverted"], last["not_reverted"]) == (["a.py"], ["HEAD"])
    assert any("a commit" in event.get("message", "") for event in events)


def test_sigterm_reverts(box, server):
    box.commit(files={"a.py": "a\n"})
    server.script = [shell(f"echo b > a.py; echo $$ > {box.folder}/pid; sleep 600")]
    (box.folder / "pid").touch()
    with box.spawn(*REVERT, "false") as process:
        read_pids(box.folder / "pid")
        process.terminate()
        process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    assert (box.root / "a.py").read_text() == "a\n"


def test_diff_and_undo_work_after_a_resume(box, server):
    box.commit(files={"a.py": "one\n"})
    turn(box, server, shell("echo two > a.py"))
    terminal = box.terminal("run", "--resume-recent")
    for typed, shown in ("/diff", r"\+two"), ("/undo", "Put back a.py"):
        terminal.expect("> ")
        terminal.sendline(typed)
        terminal.expect(shown)
    assert (box.root / "a.py").read_text() == "one\n"


def test_a_secret_file_comes_back_to_a_folder_that_holds_nothing_else(box, server):
    box.commit(files={".gitignore": ".env\n"})
    box.write("deploy/.env", "A=1\n")
    turn(box, server, shell("git clean -fdxq"))
    box.run("undo")
    assert (box.root / "deploy/.env").read_text() == "A=1\n"


def test_an_old_hard_link_is_kept_and_a_new_one_is_not_written_through(box, server):
    box.commit(files={"a.py": "a\n", "b.py": "b\n", "c.py": "c\n"})
    os.link(box.root / "a.py", box.folder / "link")
    turn(box, server, edit("a", "x", "a.py"), shell("ln -f c.py b.py"))
    box.run("undo")
    assert (box.folder / "link").samefile(box.root / "a.py")
    assert [(box.root / name).read_text() for name in ("a.py", "b.py", "c.py")] == ["a\n", "b\n", "c\n"]


def test_an_undo_that_must_skip_every_file_fails_and_can_be_tried_again(box, server):
    turn(box, server, edit("", "1\n", "one.py"))
    turn(box, server, edit("", "2\n", "two.py"))
    box.write("two.py", "mine\n")
    for _ in range(2):
        assert "two.py is not put back" in box.run("undo", code=4).err
    box.write("two.py", "2\n")
    box.run("undo")
    assert sorted(tree(box.root)) == ["one.py"]


def test_a_file_that_changed_only_while_a_check_ran_is_left_and_named(box, server):
    box.commit(files={"a.py": "a\n", "notes": "old\n"})
    turn(box, server, edit("a", "b", "a.py"), flags=["--verify", "echo saved > notes"])
    assert "only while a check ran: notes" in box.run("undo").err
    assert [(box.root / name).read_text() for name in ("a.py", "notes")] == ["a\n", "saved\n"]


def test_what_a_workflows_command_overwrites_comes_back(box, server):
    box.write("a.txt", "mine\n")
    workflows = [{"name": "w", "steps": [{"command": "tee a.txt"}]}]
    box.config(roles=[{"name": "developer", "workflow": "w"}], workflows=workflows)
    box.run("run", "a task")
    box.run("undo")
    assert (box.root / "a.txt").read_text() == "mine\n"


@pytest.mark.parametrize("command", ["git clean -fdxq", "cp data/deep/db.sqlite3 copy && rm -r data"])
def test_ignored_data_comes_back_and_installed_packages_need_not(box, server, command):
    box.commit(
        files={".gitignore": "data/\nnode_modules/\n", "data/deep/db.sqlite3": "rows", "node_modules/a/a.js": ""}
    )
    turn(box, server, shell(command))
    box.run("undo")
    assert (box.root / "data/deep/db.sqlite3").read_text() == "rows" and not (box.root / "copy").exists()


def test_what_is_too_large_is_named_and_its_copy_stays(box, server):
    box.commit(files={".gitignore": "data/\n"} | {f"data/{number}": "" for number in range(5001)})
    turn(box, server, shell("tar cf copy.tar data && rm -r data"))
    assert "data/ is not put back: it is too large" in box.run("undo", code=4).err
    assert (box.root / "copy.tar").exists()


@pytest.mark.parametrize("folder", ["", "inner/"])
def test_the_index_is_as_it_was(box, server, folder):
    box.commit(files={f"{folder}{name}": name for name in "abc"} | {f"{folder}octomind.toml": ""})
    box.write(f"{folder}c", "staged by the user")
    box.git("add", "-A")
    before = box.git("status", "--short")
    server.script = [shell("git mv a moved; echo more >> b; echo more >> c; git add -A"), "Done."]
    box.run("run", *ALLOW, "a task", cwd=box.root / folder)
    box.run("undo", cwd=box.root / folder)
    assert box.git("status", "--short") == before


def test_no_command_runs_if_the_checkpoint_cannot_hold_the_users_work(box, server):
    box.commit(files={"a.py": "old\n"})
    box.env["XDG_STATE_HOME"] = "/dev/null/state"
    turn(box, server, shell("touch ran"))
    box.write("a.py", "a day's work\n")
    assert "set XDG_STATE_HOME" in turn(box, server, shell("git checkout -- ."), code=4).err
    assert (box.root / "ran").exists() and (box.root / "a.py").read_text() == "a day's work\n"


def test_a_check_ends_even_if_we_are_killed_as_it_starts(box):
    box.run("fix", *ALLOW, "echo $$ > pid; kill -9 $PPID; sleep 600", code=-signal.SIGKILL)
    [pid] = read_pids(box.root / "pid")
    wait_until(lambda: not is_running(pid), 10)


def test_what_was_undone_is_not_taken_for_the_next_runs_work(box, server):
    box.commit(files={"a.py": "old\n", "b.py": "old\n"})
    turn(box, server, edit("old", "new", "a.py"), flags=["--verify", "true"], code=0)
    box.run("undo")
    turn(box, server, edit("old", "new", "b.py"), flags=["--verify", "true", "--protect", "a.py"], code=0)
    assert box.git("status", "--short") == b" M b.py\n"


def test_an_undone_change_of_a_test_is_judged_when_it_is_made_again(box, server):
    box.commit(files={"a.py": "value = 1\n", "tests/test_a.py": "import a\nassert a.value == 1\n"})
    weaken, check = edit("== 1", "> 0", "tests/test_a.py"), ["--verify", "PYTHONPATH=. python tests/test_a.py"]
    turn(box, server, weaken, flags=check, code=0)
    box.run("undo")
    turn(box, server, together(weaken, edit("1", "2", "a.py")), flags=check, code=5)


def test_an_undo_that_finds_the_index_locked_fails_and_can_be_tried_again(box, server):
    box.commit(files={"a.py": "old\n"})
    turn(box, server, shell("git mv a.py b.py"))
    lock = box.write(".git/index.lock")
    assert "index is not put back" in box.run("undo", code=4).err
    lock.unlink()
    box.run("undo")
    assert not box.git("status", "--porcelain")


def test_caches_that_a_commit_took_in_do_not_fail_the_undo(box, server):
    box.commit(files={"a.py": "old\n"})
    box.write("__pycache__/a.pyc", "cached")
    turn(box, server, shell(f"echo new | tee a.py __pycache__/a.pyc; git add -A; {COMMIT}"))
    assert "HEAD is not put back" in box.run("undo").err
    assert (box.root / "a.py").read_text() == "old\n"
