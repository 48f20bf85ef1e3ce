"""The ledger against a plain comparison of the tree, and taking a failed attempt back."""

import os
import random
import re
import shutil
import stat
import subprocess

import pytest

import octomind
from support.server import fail
from support.wire import call, together

NAMES = ["a.py", "b c.txt", "src/é.py", "src/deep/d", "new/e.bin", "link"]
CONTENTS = [b"", b"one\n", b"two\n", b"no end", b"crlf\r\nlines\r\n", b"\0\xff\n"]
REVERT = "fix", "--allow", "edit,shell", "--revert-on-fail"


def ledger_for(box, protected=()):
    config = octomind.Loader(str(box.root)).config
    protection = octomind.Protection(config, typed=protected)
    return octomind.Ledger(config, protection, octomind.Scope(lambda *_, **__: None))


def tree(root):
    files = (path for path in root.rglob("*") if ".git" not in path.parts and not path.is_dir())
    return {
        str(path.relative_to(root)): (
            os.readlink(path) if path.is_symlink() else path.read_bytes(),
            path.lstat().st_mode,
        )
        for path in files
    }


def act(chance, root, names):
    """Write, delete, rename, link or change the mode of one of these files."""
    path, other = (root / name for name in chance.sample(names, 2))
    action = chance.choice(["write", "write", "delete", "rename", "mode", "link"])
    for place in path, other:
        place.parent.mkdir(parents=True, exist_ok=True)
    if action in ("delete", "link") or path.is_symlink():
        path.unlink(missing_ok=True)
    if action == "link":
        path.symlink_to("nowhere")
    elif action == "write":
        path.write_bytes(chance.choice(CONTENTS))
    elif action == "rename" and path.exists():
        path.rename(other)
    elif action == "mode" and path.exists():
        path.chmod(path.stat().st_mode ^ 0o111)


@pytest.mark.parametrize("seed", range(24))
def test_changed_and_reverting_agree_with_the_tree(box, seed, monkeypatch):
    monkeypatch.setenv("HOME", str(box.home))
    chance = random.Random(seed)
    owned = {actor: [f"{folder}/{name}" for name in NAMES] for actor, folder in (("model", "m"), ("user", "u"))}
    owned["check"] = ["out/report.xml", "out/log", ".coverage"]
    box.commit(files={name: chance.choice(CONTENTS) for name in chance.sample(owned["model"] + owned["user"], 8)})
    if seed % 4 == 0:
        shutil.rmtree(box.root / ".git")
    act(chance, box.root, owned["model"])  # the user's earlier work
    ledger = ledger_for(box)
    before = tree(box.root)
    for actor in chance.choices(["model", "model", "edit", "check", "user"], k=10):
        if actor == "edit":
            ledger.edit(chance.choice(owned["model"][:-1]), None, chance.choice(CONTENTS))
        elif actor == "user":
            act(chance, box.root, owned["user"])
        else:
            with ledger.acting(octomind.MODEL if actor == "model" else octomind.CHECK):
                for _ in range(chance.randrange(3)):
                    act(chance, box.root, owned[actor])
    after = tree(box.root)
    expected = sorted(path for path in owned["model"] if before.get(path) != after.get(path))
    assert list(ledger.changed()) == expected

    patch = octomind.revert(ledger, str(box.folder / "attempt.patch")).patch
    wanted = {path: after[path] for path in after if path not in expected}
    assert tree(box.root) == wanted | {path: before[path] for path in expected if path in before}
    if patch:
        box.git("apply", patch)
        assert tree(box.root) == after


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
    done = box.run(*REVERT, "false", env={"XDG_STATE_HOME": "/dev/null/state"}, code=5)
    assert "nothing was reverted" in done.err
    assert (box.root / "x/y/gone.py").exists()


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


def test_reverting_never_writes_through_a_link_that_has_replaced_a_folder(box):
    box.commit(files={"d/e.py": "inside\n"})
    ledger = ledger_for(box)
    with ledger.acting(octomind.MODEL):
        shutil.rmtree(box.root / "d")
    (box.folder / "outside").mkdir()
    (box.root / "d").symlink_to(box.folder / "outside")
    assert octomind.revert(ledger, str(box.folder / "attempt.patch")).left == {
        "d/e.py": "a link has replaced its folder"
    }
    assert list((box.folder / "outside").iterdir()) == []


def test_a_new_mode_leaves_a_files_time_alone(box, server):
    box.commit(files={"run.sh": "true\n"})
    os.utime(box.root / "run.sh", (1_600_000_000, 1_600_000_000))
    server.script = [call("shell", command="chmod +x run.sh"), "Done."]
    box.run("fix", "--allow", "edit,shell", "test -x run.sh")
    assert (box.root / "run.sh").stat().st_mtime == 1_600_000_000


def test_a_file_that_someone_else_changed_or_that_was_ignored_is_left_and_named(box, server, project):
    def meddle(handler):
        box.write("calc.py", "the user's newest\n")
        handler.say("Done.")

    box.commit(files={".gitignore": "notes\n"})
    box.write("notes", "precious\n")
    server.script = [together(WORK, call("shell", command="rm .gitignore; echo more >> notes")), meddle]
    done = box.run(*REVERT, "false", code=5)
    assert "calc.py is not reverted: someone else" in done.err
    assert "notes is not reverted: its earlier bytes" in done.err
    assert (box.root / "notes").read_text() == "precious\nmore\n"
    assert (box.root / "gone.py").exists()


def test_undo_spares_what_the_user_wrote_between_two_edits(box):
    ledger = ledger_for(box)
    ledger.edit("a", None, b"one\n")
    ledger.edit("a", b"one\nmine\n", b"two\nmine\n")
    with pytest.raises(octomind.OctomindError, match="nothing was undone"):
        ledger.undo()


def test_undo_removes_the_folders_that_an_edit_made(box):
    (box.root / "mine").mkdir()
    ledger = ledger_for(box)
    ledger.edit("mine/new/deep/a.py", None, b"one\n")
    ledger.undo()
    assert list((box.root / "mine").iterdir()) == []


def test_the_command_that_brings_an_attempt_back_can_be_pasted(box, server, project):
    server.script = [WORK, "Done."]
    done = box.run(*REVERT, "-n", "my try", "false", code=5)
    command = re.search("git apply .*", done.err)[0]
    subprocess.run(command, shell=True, cwd=box.root, env=box.env, check=True)
    assert (box.root / "calc.py").read_text().startswith("a = 2")
