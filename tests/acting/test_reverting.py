"""--revert-on-fail takes a failed attempt back."""

import os
import re
import stat
import subprocess

import pytest

from support.server import fail
from support.trees import REVERT, tree
from support.wire import call, together


@pytest.fixture
def project(box):
    box.commit(files={"calc.py": "a = 1\n", "gone.py": "b = 1\n"})
    box.write("calc.py", "a = 1\nmine = 'ghp_" + "a1B2c3D4e5F6" * 3 + "'\n")
    return tree(box.root)


WORK = together(
    call("edit", path="calc.py", old="a = 1", new="a = 2"), call("shell", command="mkdir -p x/y; mv gone.py x/y")
)


@pytest.mark.parametrize(
    "ending, flags, code",
    [("Done.", [], 5), (WORK, ["--max-turns", "1"], 4), (fail(401, "no"), [], 3)],
    ids=["unverified", "at a limit", "the model failed"],
)
def test_a_failed_run_is_saved_as_a_patch_and_taken_back(box, server, project, ending, flags, code):
    server.script = [WORK, ending]
    last = box.events(*REVERT, *flags, "false", code=code)[-1]
    assert tree(box.root) == project
    assert not (box.root / "x").exists()
    assert last["changed"] == []
    assert stat.S_IMODE(os.stat(last["patch"]).st_mode) == 0o600
    box.git("apply", last["patch"])
    assert (box.root / "calc.py").read_text().startswith("a = 2\nmine = 'ghp_")


def test_a_run_that_passes_keeps_its_changes(box, server, project):
    server.script = [WORK, "Done."]
    assert box.events(*REVERT, "test -d x")[-1]["changed"] == ["calc.py", "gone.py", "x/y/gone.py"]


def test_if_the_patch_cannot_be_saved_nothing_is_reverted(box, server, project):
    server.script = [WORK, "Done."]
    done = box.run(*REVERT, "false", env={"XDG_STATE_HOME": "/dev/null/state"}, code=4)
    assert "nothing was put back" in done.err
    assert "a = 2" in (box.root / "calc.py").read_text()


@pytest.mark.parametrize("swap", ["rm a; mkdir -p a/b; echo new > a/b/c.py", "rm -r d; echo new > d"])
def test_a_file_and_a_folder_that_swapped_places_are_reverted(box, server, swap):
    box.commit(files={"a": "file\n", "d/e.py": "inside\n"})
    before = tree(box.root)
    server.script = [call("shell", command=swap), "Done."]
    box.run(*REVERT, "false", code=5)
    assert tree(box.root) == before


def test_a_failed_run_that_changed_nothing_saves_no_patch(box, server, project):
    box.run(*REVERT, "false", code=5)
    assert list(box.home.rglob("*.patch")) == []


def test_a_new_mode_leaves_a_files_time_alone(box, server):
    box.commit(files={"run.sh": "true\n"})
    os.utime(box.root / "run.sh", (1_600_000_000, 1_600_000_000))
    server.script = [call("shell", command="chmod +x run.sh"), "Done."]
    box.run("fix", "--allow", "edit,shell", "test -x run.sh")
    assert (box.root / "run.sh").stat().st_mtime == 1_600_000_000


def test_a_file_that_someone_else_changed_is_left_and_named(box, server, project):
    def meddle(handler):
        box.write("calc.py", "the user's newest\n")
        handler.say("Done.")

    box.commit(files={".gitignore": "notes\n"})
    box.write("notes", "precious\n")
    server.script = [together(WORK, call("shell", command="rm .gitignore; echo more >> notes")), meddle]
    done = box.run(*REVERT, "false", code=5)
    assert "calc.py is not put back: someone else" in done.err
    assert (box.root / "notes").read_text() == "precious\n"
    assert (box.root / "gone.py").exists()


def test_the_command_that_brings_an_attempt_back_can_be_pasted(box, server, project):
    server.script = [WORK, "Done."]
    done = box.run(*REVERT, "-n", "my try", "false", code=5)
    command = re.search("git apply .*", done.err)[0]
    subprocess.run(command, shell=True, cwd=box.root, env=box.env, check=True)
    assert (box.root / "calc.py").read_text().startswith("a = 2")


def test_reverting_never_writes_through_a_link_that_has_replaced_a_folder(box, server):
    def link(handler):
        (box.folder / "outside").mkdir()
        (box.root / "d").symlink_to(box.folder / "outside")
        handler.say("Done.")

    box.commit(files={"d/e.py": "inside\n"})
    server.script = [call("shell", command="rm -r d"), link]
    assert "a link has replaced its folder" in box.run(*REVERT, "--max-fix-rounds", "0", "false", code=5).err
    assert list((box.folder / "outside").iterdir()) == []


def test_reverting_never_writes_through_a_hard_link_that_the_model_made(box, server):
    box.commit(files={"a": "one\n", "b": "two\n"})
    server.script = [call("shell", command="ln -f a b"), "Done."]
    box.run(*REVERT, "false", code=5)
    assert [(box.root / name).read_text() for name in "ab"] == ["one\n", "two\n"]


def test_a_file_that_changed_only_while_the_check_ran_is_spared(box, server, project):
    server.script = [WORK, "Done."]
    box.run(*REVERT, "test -d x && echo saved meanwhile > notes.py; false", code=5)
    assert (box.root / "notes.py").read_text() == "saved meanwhile\n"
    assert (box.root / "gone.py").exists()


def test_an_ignored_file_that_the_model_renamed_comes_back(box, server):
    box.commit(files={".gitignore": "*.db\n"})
    os.utime(box.write("my.db", "precious\n"), (1, 1))
    server.script = [call("shell", command="mv my.db my.bak"), "Done."]
    box.run(*REVERT, "false", code=5)
    assert (box.root / "my.db").read_text() == "precious\n" and (box.root / "my.db").stat().st_mtime == 1


def test_the_first_file_of_an_empty_folder_is_reverted(box, server):
    server.script = [call("shell", command="echo new > a.py"), "Done."]
    box.run("run", "--allow", "shell", "--revert-on-fail", "--verify", "false", "a task", code=5)
    assert not (box.root / "a.py").exists()
