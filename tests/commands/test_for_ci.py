"""--patch, and the names that pre-commit hands to `fix`."""

import pytest

from support.calc import ALLOW, CHECK, edit, shell
from support.trees import tree


def test_the_patch_holds_the_models_changes_alone_and_applies(box, server, calc):
    server.script = [edit("max", "sum"), shell(r"printf '\0\1' > 'new file.bin'"), "Done."]
    box.run("fix", *ALLOW, "--patch", "fix.patch", f"sed -i 's/items/xs/' calc.py; date > junit.xml; {CHECK}")
    patch = (box.root / "fix.patch").rename(box.folder / "fix.patch")
    after = {name: state for name, state in tree(box.root).items() if name in ("calc.py", "new file.bin")}
    box.git("checkout", ".")
    box.git("clean", "-fd")
    box.git("apply", patch)
    assert box.git("status", "--short") == b' M calc.py\n?? "new file.bin"\n'
    assert after.items() <= tree(box.root).items()


def test_a_check_that_passes_leaves_an_empty_patch(box):
    box.write("fix.patch", "stale")
    box.run("fix", *ALLOW, "--patch", "fix.patch", "true")
    assert (box.root / "fix.patch").read_text() == ""


@pytest.mark.parametrize("role", [[], ["developer"]])
def test_names_are_arguments_and_never_shell_text(box, role):
    names = ["a b.py", "$(touch ran).py", "x'; touch ran; '", "-"]
    box.run("fix", *ALLOW, *role, r"printf '%s\n' > names", "--", *names)
    assert (box.root / "names").read_text().splitlines() == names
    assert not (box.root / "ran").exists()


@pytest.mark.parametrize("before", [[], ["developer"]])
def test_the_command_itself_may_follow_the_dashes(box, before):
    box.run("fix", *ALLOW, *before, "--", "touch ran")
    assert (box.root / "ran").exists()


@pytest.mark.parametrize("command", ["true;", "true # note", "true >", "true | tee log"])
def test_a_name_cannot_become_a_command(box, command):
    assert "must end in" in box.run("fix", *ALLOW, command, "--", "./a.sh", code=2).err


def test_a_patch_that_could_not_be_written_costs_no_call(box, server):
    assert "--patch" in box.run("run", "--patch", "gone/a.patch", "a task", code=2).err
    assert not server.requests
