"""The checkpoints and the trust record that a release left beside a project's sessions still count."""

import shutil
import time
import zlib

import pytest

from support.sandbox import ROOT

STORED = ROOT / "tests/released/2.0.0"
# The project before and after the stored turn, which edited one file, created one, and deleted one with a command.
BEFORE = {"changed.txt": "hello\n", "deleted.txt": "the only copy\n", "kept.txt": "mine\n"}
AFTER = {"changed.txt": "bye\n", "new/created.txt": "fresh\n", "kept.txt": "mine\n"}


@pytest.fixture
def state(box):
    """The folder in which 2.0.0 would have kept this project's state."""
    return box.home / f".local/state/octomind/project-{zlib.crc32(bytes(box.root)):08x}"


def files(box):
    paths = [path for path in box.root.rglob("*") if path.is_file() and ".git" not in path.parts]
    return {str(path.relative_to(box.root)): path.read_text() for path in paths}


@pytest.fixture(params=["git", "no-git", "killed"])
def turn(request, box, state):
    """With git, the deleted file's contents are only in the commit. One run was killed during its command."""
    if request.param != "no-git":
        box.env |= dict.fromkeys(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"], "2026-01-01T00:00:00Z")  # for the same hash
        box.commit(files=BEFORE)
        (box.root / "deleted.txt").unlink()
    for name, text in AFTER.items():
        box.write(name, text)
    # The copies must be new, since old checkpoints are pruned.
    shutil.copytree(STORED / "checkpoints" / request.param, state, copy_function=shutil.copy)


def test_undo_takes_back_a_changed_a_created_and_a_deleted_file(box, turn):
    said = box.run("undo").err
    assert files(box) == BEFORE
    assert not (box.root / "new").exists()
    assert "not put back" not in said
    assert "nothing to undo" in box.run("undo", code=2).err
    box.git("apply", said.rpartition("git apply ")[2].strip())
    assert files(box) == AFTER


def test_undo_spares_a_file_that_the_user_has_changed_since(box, turn):
    time.sleep(1)  # what is written in the moment after a kill may still be the command's
    box.write("changed.txt", "the user's own\n")
    assert "changed.txt is not put back" in box.run("undo").err
    assert files(box) == BEFORE | {"changed.txt": "the user's own\n"}


def test_the_session_of_an_undone_turn_goes_on_and_tells_the_model(box, server, turn):
    box.run("undo", "-r", "s")
    box.run("run", "-r", "s", "and now?")
    assert "tidy up" in server.sent()
    assert "changed.txt, deleted.txt, new/created.txt" in server.sent()


@pytest.fixture
def trust(box, state):
    """Put the stored record in place, for a project whose config is not trusted without it."""

    def install(root):
        state.mkdir(parents=True, exist_ok=True)
        (state / "trusted").write_bytes((STORED / "trusted").read_bytes().replace(b"/path/to/project", bytes(root)))

    del box.env["OCTOMIND_TRUST"]
    box.pipeline("echo the first step")
    box.commit()
    assert "is not trusted" in box.run("context", "a task", code=2).err
    return install


def test_a_trust_record_stays_valid(box, trust):
    trust(box.root)
    for _ in range(2):  # the first use rewrites the record
        assert box.run("context", "a task").out == "the first step\n"


def test_a_trust_record_adopts_only_the_config_of_its_next_use(box, trust):
    trust(box.root)
    box.run("context", "a task")
    box.pipeline("echo another step")
    box.commit("Change the config, as a pull might")
    assert "has changed since you trusted it" in box.run("context", "a task", code=2).err


def test_a_trust_record_of_another_folder_does_not_count(box, trust):
    trust(box.folder / "other")
    assert "is not trusted" in box.run("context", "a task", code=2).err
