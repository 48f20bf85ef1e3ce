"""What a turn has changed, who changed it, and what is kept of the files as they were."""

import os
import random
import shutil
import stat
import subprocess
import time

import pytest

from support.calc import ALLOW, edit, outcome, shell
from support.sandbox import memory_cap
from support.trees import CONTENTS, NAMES, REVERT, random_command, tree
from support.wire import together

pytestmark = pytest.mark.usefixtures("stands_by")

LONG_AGO = 1_600_000_000


def kept(box):
    return [path for path in box.home.glob(".local/state/octomind/*/contents/*") if path.name != ".gitignore"]


def meanwhile(box, command, reply):
    """A reply, before which the user runs a command."""

    def answer(handler):
        subprocess.run(["bash", "-c", command], cwd=box.root, capture_output=True)
        handler.say(reply)

    return answer


@pytest.mark.parametrize("seed", range(12))
def test_a_revert_and_its_patch_agree_with_the_tree(box, server, seed):
    chance = random.Random(seed)
    models, users = ([f"{folder}/{name}" for name in NAMES] for folder in "mu")
    box.commit(files={name: chance.choice(CONTENTS) for name in chance.sample(models + users, 8)})
    if seed % 4 == 0:
        shutil.rmtree(box.root / ".git")
    subprocess.run(["bash", "-c", random_command(chance, models)], cwd=box.root, capture_output=True)
    before, after = tree(box.root), {}

    def finish(handler):
        after.update(tree(box.root))
        handler.say("Done.")

    work = [edit("", f"new {n}\n", chance.choice(models)) for n in range(2)]
    work += [shell(random_command(chance, models)) for _ in range(6)]
    chance.shuffle(work)
    server.script = [*(meanwhile(box, random_command(chance, users), reply) for reply in work), finish]
    last = box.events(*REVERT, "--max-fix-rounds", "0", "false", code=5)[-1]
    changed = sorted(path for path in {*before, *after} if path[0] == "m" and before.get(path) != after.get(path))
    assert last.get("reverted", []) == changed
    unchanged = {path: after[path] for path in after if path not in changed}
    assert tree(box.root) == unchanged | {path: before[path] for path in changed if path in before}
    if changed:
        box.git("apply", last["patch"])
        assert tree(box.root) == after


def test_what_git_holds_is_not_copied_and_the_rest_is_private(box, server):
    box.commit(files={"clean.py": "committed\n", "mine.py": "committed\n"})
    box.write("mine.py", "my own work\n")
    server.script = [shell("sleep 2.1"), "Done.", shell("rm *.py"), "Done."]
    box.run("run", *ALLOW, "wait until the files are old")
    shutil.rmtree(box.home / ".local")
    box.run(*REVERT, "false", code=5)
    assert (box.root / "mine.py").read_text() == "my own work\n"
    assert (box.root / "clean.py").read_text() == "committed\n"
    assert b"my own work\n" in [path.read_bytes() for path in kept(box)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in kept(box)} == {0o600}


def test_a_file_that_a_checkout_turned_to_crlf_comes_back_so(box, server):
    box.commit(files={".gitattributes": "*.txt eol=crlf\n", "a.txt": "one\r\ntwo\r\n"})
    time.sleep(2.1)
    server.script = [shell("rm a.txt"), "Done."]
    box.run(*REVERT, "false", code=5)
    assert (box.root / "a.txt").read_bytes() == b"one\r\ntwo\r\n"


def test_it_works_where_git_is_not_installed(box, server):
    box.write("a.py", "mine\n")
    (box.folder / "bin").mkdir()
    (box.folder / "bin/rm").symlink_to(shutil.which("rm"))
    server.script = [shell("rm a.py; echo new > b.py"), "Done."]
    last = box.events(*REVERT, "false", env={"PATH": str(box.folder / "bin")}, code=5)[-1]
    assert last["reverted"] == ["a.py", "b.py"]
    assert (box.root / "a.py").read_text() == "mine\n"


def test_a_huge_file_is_tracked_without_being_read(box, server):
    box.commit(files={"a.py": ""})
    server.script = [shell("truncate -s 1500M dump.bin"), "Done."]
    assert outcome(box, "run", *ALLOW, "a task", preexec_fn=memory_cap) == (["dump.bin"], None)


def test_old_checkpoints_are_deleted(box, server):
    box.write("a.py", "one\n")
    server.script = [edit("one", "two", "a.py"), "Done."]
    box.run("run", *ALLOW, "a task")
    old = [*kept(box), *box.home.glob(".local/state/octomind/*/turns/*.json")]
    for path in old:
        os.utime(path, (LONG_AGO, LONG_AGO))
    box.run("run", *ALLOW, "a question")
    assert len(old) == 3
    assert not any(path.exists() for path in old)


def test_a_state_folder_inside_the_project_is_no_change(box, server):
    box.commit(files={"a.py": "one\n"})
    server.script = [shell("echo two > a.py"), shell("true"), "Done."]
    assert outcome(box, "run", *ALLOW, "a task", env={"XDG_STATE_HOME": str(box.root / "state")})[0] == ["a.py"]


def test_a_file_stays_watched_once_it_is_ignored(box, server):
    box.commit(files={"a.py": ""})
    box.write("notes", "mine\n")
    server.script = [shell("echo notes > .gitignore"), shell("echo theirs > notes"), "Done."]
    assert outcome(box, "run", *ALLOW, "a task")[0] == [".gitignore", "notes"]


def test_an_ignored_secret_file_comes_back_and_a_build_is_left_alone(box, server):
    box.commit(files={".gitignore": ".env\n*.o\n"})
    box.write(".env", "A=1\n")
    server.script = [shell("git clean -fdx; touch new.o"), "Done."]
    assert box.events(*REVERT, "false", code=5)[-1]["reverted"] == [".env"]
    assert (box.root / ".env").read_text() == "A=1\n"


def test_a_file_deep_in_a_folder_that_was_ignored_is_not_taken_for_new(box, server):
    box.commit(files={".gitignore": "data/\n", "data/top": "", "data/deep/notes": "precious\n"})
    server.script = [shell("rm .gitignore; echo more >> data/deep/notes"), "Done."]
    box.run(*REVERT, "false", code=5)
    assert (box.root / "data/deep/notes").read_text() == "precious\n"


def test_a_new_file_below_a_folder_that_holds_only_a_link_is_reverted(box, server):
    box.commit(files={"a.py": ""})
    (box.root / "src/deep").mkdir(parents=True)
    (box.root / "src/link").symlink_to("nowhere")
    server.script = [shell("echo new > src/deep/b.py"), "Done."]
    box.run(*REVERT, "false", code=5)
    assert os.listdir(box.root / "src/deep") == []


@pytest.mark.parametrize("old_time", [LONG_AGO, time.time() + 1e8], ids=["long ago", "by a wrong clock"])
def test_an_edited_file_gets_the_present_time(box, use, old_time):
    os.utime(box.write("a.py", "a = 1\n"), (old_time, old_time))
    use("edit", path="a.py", old="1", new="2")
    assert (box.root / "a.py").stat().st_mtime == pytest.approx(time.time(), abs=3600)


@pytest.mark.parametrize(
    "check, work, changed",
    [
        ("date +%N > timings.dat", shell("date +%N > timings.dat"), ["timings.dat"]),
        ("date +%N > generated.py", shell("true"), []),
        ("test -e generated.py || date > generated.py", shell("echo mine > generated.py"), ["generated.py"]),
        ("true", shell("echo findings > report.txt"), ["report.txt"]),
        ("true", together(edit("1", "2", "b.py"), edit("2", "1", "b.py")), []),
    ],
    ids=["its output, written again", "its source", "its source, rewritten", "the model's report", "edited back"],
)
def test_which_writes_are_the_models(box, server, check, work, changed):
    box.commit(files={"a.py": "wrong\n", "b.py": "1\n"})
    server.script = [edit("wrong", "right", "a.py"), work, "Done."]
    assert outcome(box, "fix", *ALLOW, f"{check}; grep right a.py") == (["a.py", *changed], True)
