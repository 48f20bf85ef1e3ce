"""Systems that the tests do not run on, each played by a stand-in around the product."""

import ctypes.util
import sys

import pytest

from support.calc import ALLOW, shell
from support.sandbox import PRODUCT

FIRST_LANDLOCK = """
import ctypes
real = ctypes.CDLL(None)
class Kernel:
    prctl = real.prctl
    def syscall(self, number, *arguments):
        return 1 if (number, *arguments) == (444, None, 0, 1) else real.syscall(number, *arguments)
ctypes.CDLL = lambda name: Kernel()
"""
IGNORES_CASE = """
import os
exact = octomind.Project.full
def full(project, path):
    folder, name = os.path.split(exact(project, path))
    same = [other for other in (os.listdir(folder) if os.path.isdir(folder) else ()) if other.lower() == name.lower()]
    return os.path.join(folder, same[0]) if same else exact(project, path)
octomind.Project.full = full
"""


def play(box, stand_in):
    start = f"import sys; sys.path.insert(0, {str(PRODUCT.parent)!r}); import octomind"
    box.command = [sys.executable, "-c", f"{start}\n{stand_in}\nsys.exit(octomind.main(sys.argv[1:]))"]


def test_files_can_be_moved_between_folders_under_the_first_landlock(box, server, bare):
    play(box, FIRST_LANDLOCK)
    box.commit(files={"a/x.py": "x = 1\n", "b/y.py": ""})
    server.script = [shell("git mv a/x.py b/"), "Done."]
    assert "not confined" in box.run("run", *ALLOW, "a task").err
    assert (box.root / "b/x.py").exists()


def test_a_rename_to_another_case_is_undone_where_case_is_ignored(box, server, bare):
    play(box, IGNORES_CASE)
    box.commit(files={"a.rs": "old\n"})
    server.script = [shell("git mv a.rs A.rs && echo new > A.rs"), "Done."]
    box.run("run", *ALLOW, "a task")
    box.run("undo")
    assert {path.name: path.read_text() for path in box.root.glob("*.rs")} == {"a.rs": "old\n"}


@pytest.mark.skipif(sys.platform != "linux" or not ctypes.util.find_library("edit"), reason="needs libedit")
def test_a_paste_keeps_its_tabs_where_readline_is_libedit(box, server, bare):
    terminal = box.terminal("run", env={"LD_PRELOAD": ctypes.util.find_library("edit"), "NO_COLOR": "1"})
    terminal.expect_exact("> ")
    terminal.sendline("if x:\treturn\t1")
    terminal.expect_exact("Cost:")
    assert server.requests[0]["messages"][-1]["content"] == "if x:\treturn\t1"
