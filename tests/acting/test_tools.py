import json
import os
import sys

import pytest

from support.sandbox import PRODUCT
from support.server import ModelServer
from support.wire import Say, call


def test_read_edit_and_a_test_run_turn_a_repository_green(box, server, protocol):
    test = "import unittest, prices\nclass T(unittest.TestCase):\n    def test(_): assert prices.total([2, 3]) == 5\n"
    box.commit(files={"prices.py": "def total(items):\n    return max(items)\n", "test_prices.py": test})
    run_tests = call("shell", command=f"{sys.executable} -m unittest")
    server.script = [
        run_tests,
        call("read", path="prices.py"),
        call("edit", path="prices.py", old="max(", new="sum("),
        run_tests,
        "Fixed.",
    ]
    done = box.run("run", "--allow", "edit,shell", "the total is wrong")
    assert "FAILED (failures=1)" in server.sent(1) and "\nOK\n" in server.sent(4) and "\nOK\n" not in server.sent(3)
    assert done.out == "Fixed.\n" and "-    return max(items)\n    +    return sum(items)" in done.err
    assert box.git("status", "--short") == b" M prices.py\n"


@pytest.mark.parametrize(
    "before, old, new, after",
    [
        (b"a\r\nb\r\nc", "a\nb", "a\nx\ny", b"a\r\nx\r\ny\r\nc"),
        (b"a\r\nb\r\n", "\nb", "\nz", b"a\r\nz\r\n"),
        (b"a\nb\r\nc\n", "b", "x\ny", b"a\nx\r\ny\r\nc\n"),
        (b"\xef\xbb\xbfcaf\xe9 = 1\n", "= 1", r"= '\1\g<0>'", b"\xef\xbb\xbfcaf\xe9 = '\\1\\g<0>'\n"),
        (b"a\nb\nc\r\nd\n", "b\nc\nd", "b\nnew\nc\nd", b"a\nb\nnew\nc\r\nd\n"),
        (b"keep (.*) drop", " drop", "", b"keep (.*)"),
    ],
)
def test_an_edit_keeps_every_other_byte_and_the_mode(box, use, before, old, new, after):
    path = box.write("f", before, 0o751)
    assert use("edit", path="f", old=old, new=new) == "Edited f"
    assert path.read_bytes() == after and path.stat().st_mode & 0o777 == 0o751
    assert sorted(os.listdir(box.root)) == ["f", "octomind.toml"]


@pytest.mark.parametrize(
    "path, old, words",
    [
        ("f", "x", "more than once, at lines 1"),
        ("f", "aa", "more than once"),
        ("f", "missing", "not found"),
        ("f", "", "exists"),
        ("nothing", "x", "no such file"),
        ("../outside", "x", "outside the project"),
        ("link", "x", "outside the project"),
        (".git/hooks/pre-commit", "", "inside .git"),
        ("sub/../.GIT/config", "", "inside .git"),
        (".env", "", "secrets"),
        ("f/below", "", "Error"),
        ("a\0b", "", "not a file name"),
    ],
)
def test_an_edit_that_is_refused_changes_nothing(box, use, path, old, words):
    box.commit(files={"f": "x x aaa", "../outside": "x"})
    (box.root / "link").symlink_to("../outside")
    assert words in use("edit", path=path, old=old, new="changed")
    assert not [path for path in box.folder.rglob("*") if path.is_file() and path.read_bytes() == b"changed"]
    assert (box.root / "f").read_text() == "x x aaa"


def test_an_empty_old_creates_a_file_and_a_link_inside_stays_a_link(box, use):
    assert use("edit", path="a/b/new.txt", old="", new="hello\n") == "Created a/b/new.txt"
    (box.root / "link").symlink_to("a/b/new.txt")
    use("edit", path="link", old="hello", new="bye")
    assert (box.root / "link").is_symlink() and (box.root / "a/b/new.txt").read_text() == "bye\n"


def test_without_a_terminal_edit_and_shell_need_allow(box, use):
    assert "--allow edit" in use("edit", allow="shell", path="made", old="", new="x")
    assert "--allow shell" in use("shell", allow="edit", command="touch made")
    assert not (box.root / "made").exists()


@pytest.mark.parametrize(
    "path", ["octomind.py", "octomind.toml", "step.sh", "tools/step.py", "sub/octomind.toml", ".gitignore"]
)
def test_allow_edit_alone_does_not_reach_what_octomind_runs(box, use, path):
    box.pipeline(box.script("step.sh", "cat #mark"), {"command": "python3 tools/step.py", "optional": True})
    box.write("octomind.py", PRODUCT.read_text())
    box.write("tools/step.py", "print(input())")
    box.write("sub/octomind.toml")
    box.write(".gitignore")
    box.command[1] = "octomind.py"
    target = box.write(path, (box.root / path).read_text() + "\n#only here\n", 0o755)
    assert "--allow edit,shell" in use("edit", allow="edit", path=path, old="#only here", new="#changed")
    assert "#changed" not in target.read_text()
    assert use("edit", path=path, old="#only here", new="#changed") == f"Edited {path}"


def test_read_and_search_keep_the_rules_on_secrets(box, use):
    box.commit(files={".gitignore": "ignored", "ignored": "word LEAKED", ".env": "word LEAKED", "open": "a word"})
    assert "ignored" in use("read", path="ignored") and "secrets" in use("read", path=".env")
    assert "outside" in use("read", path=str(box.write("../outside", "word LEAKED")))
    assert use("search", query="WORD") == "open:1: a word"


def test_output_is_bounded_and_says_how_to_go_on(box, use):
    box.write("long", "some line\n" * 50_000)
    assert use("read", path="long", start="7", end=8) == "7: some line\n8: some line\n"
    outputs = use("read", path="long"), use("search", query="some"), use("shell", command="seq 100000; exit 3")
    assert all(len(output) < 25_000 for output in outputs)
    assert "go on with start=" in outputs[0] and "narrow the query" in outputs[1]
    assert "exited with code 3" in outputs[2] and "\n100000\n[For all " in outputs[2]
    assert use("read", path=outputs[2].split()[-1][:-1], start=5001, end=5001) == "5001: 5000\n"


@pytest.mark.parametrize(
    "name, arguments, words",
    [
        ("write", {}, "unknown tool"),
        ("read", {}, "path is missing"),
        ("read", {"path": 3}, "valid string"),
        ("read", {"path": "a", "lines": 3}, "not a parameter"),
        ("read", {"path": "a", "start": "x"}, "valid integer"),
    ],
)
def test_a_malformed_call_goes_back_as_an_error(use, name, arguments, words):
    assert words in use(name, **arguments)


def test_a_role_chooses_its_tools(box, server, bare):
    bare({"tools": False})
    box.run("run", "a task")
    bare({"tools": "read"})
    server.script = ["x", Say(calls=[("shell", {"command": "touch made"})]), "done"]
    box.run("run", "--allow", "shell", "a task")
    assert "tools" not in server.requests[0] and len(server.requests[1]["tools"]) == 1
    assert not (box.root / "made").exists()


def test_the_masks_marker_is_never_written_over_a_credential(box, use):
    path = box.write("f", "a = 1\n")
    assert "hidden credential" in use("edit", path="f", old="1", new="'[REDACTED by octomind]'")
    assert path.read_text() == "a = 1\n"


def test_a_file_that_changes_while_the_user_decides_is_left_alone(box, server, bare):
    path = box.write("f", "old\n")
    server.script = [call("edit", path="f", old="old", new="new"), "done"]
    terminal = box.terminal("run", "a task")
    terminal.expect_exact("[y/N")
    path.write_text("old\nmine\n")
    terminal.sendline("y")
    terminal.expect_exact("Cost:")
    assert path.read_text() == "old\nmine\n" and "changed meanwhile" in server.sent()


def test_a_failed_result_is_flagged_to_the_model_and_in_the_events(box, server, bare):
    server.script = [Say(calls=[("read", {"path": "gone"}), ("read", {"path": "octomind.toml"})]), "done"]
    events = box.events("run", "a task", env=server.env("messages"))
    assert [event["ok"] for event in events if event["type"] == "tool_result"] == [False, True]
    assert [block["is_error"] for block in server.requests[1]["messages"][-1]["content"]] == [True, False]


@pytest.mark.parametrize("git", [True, False])
def test_edit_does_not_create_what_it_could_never_touch_again(box, use, git):
    box.write(".gitignore", "build/\n*.log\n!keep.log\n")
    if git:
        box.commit()
    for path in "build/new/a.py", "sub/a.log":
        assert "would ignore" in use("edit", path=path, old="", new="x") and not (box.root / path).exists()
    for path in "keep.log", ":(odd)*":
        assert use("edit", path=path, old="", new="x") == f"Created {path}"


def test_search_by_path_and_regex_and_in_large_files(box, use):
    box.commit(files={"a/big.log": "filler\n" * 400_000 + "Wombat 42\n", "b/c.py": "wombat = 'É'\n"})
    box.write("b/new.py", "wombat\n")
    assert use("search", query="wombat", path="b/") == "b/c.py:1: wombat = 'É'\nb/new.py:1: wombat"
    assert (
        use("search", query="wombat 42")
        == use("search", query=r"^w\w+ \d+$", regex=True)
        == "a/big.log:400001: Wombat 42"
    )
    assert use("search", query=r"filler\nwombat", regex=True) == "a/big.log:400000: filler"
    assert use("search", query="42", path="gone").endswith(
        "Wombat 42\n[there is no gone, so the whole project was searched]"
    )
    assert use("search", query="é") == "b/c.py:1: wombat = 'É'"
    assert "there is no" in use("search", query="zz", path="gone") and "valid Python regex" in use(
        "search", query="(", regex=True
    )


def test_a_regex_whose_flags_clash_goes_back_to_the_model(use):
    assert use("search", query="(?a)(?u)x", regex=True).startswith("Error: not a valid Python regex")


def test_a_regex_that_runs_away_is_stopped(box, use):
    box.write("f", "a" * 60 + "!")
    assert "regex was stopped" in use("search", query="(a+)+$", regex=True)


def test_read_lists_folders_and_counts_from_the_end(box, use):
    cell = {"cell_type": "code", "source": "x = 1", "outputs": ["image"]}
    box.commit(
        files={
            "a/b/c.py": "def quokka():\n    pass\nlast()\n",
            "a/n.ipynb": json.dumps({"cells": [cell]}),
            "a/.env": "",
        }
    )
    assert use("read", path="a") == "a/b/\na/n.ipynb" and use("read", path=".") == "a/\noctomind.toml"
    assert use("read", path="a/b/c.py", start=-2) == "2:     pass\n3: last()\n"
    assert use("read", path="a/n.ipynb") == "1: # %% [code]\n2: x = 1\n"


def test_a_failed_edit_shows_the_nearest_text_or_names_the_encoding(box, use):
    box.write("f.py", "a = 1\n\ndef total(items):\n\treturn max(items)\n")
    assert "nearest is:\n3: def total(items):\n4: \treturn max" in use(
        "edit", path="f.py", old="def total(item):\n  return max(items)", new=""
    )
    path = box.write("old.txt", "café = 1\n".encode("cp1252"))
    assert "not UTF-8" in use("edit", path="old.txt", old="1", new="'é'") and "not UTF-8" in use(
        "edit", path="old.txt", old="café", new=""
    )
    assert path.read_bytes() == b"caf\xe9 = 1\n"


def test_shell_is_bash_and_waits_for_no_editor(box, use):
    box.commit()
    box.write("../home/.gitconfig", "[core]\neditor = sleep 300;\n[user]\nname = a\nemail = b")
    assert use("shell", command="source /dev/null && git commit -q --amend && echo {a,b}") == "a b\n"


def test_a_model_that_repeats_itself_is_nudged_and_then_stopped(box, server, bare):
    server.script = [call("search", query="again")]
    assert "same search call" in box.run("run", "a task", code=4).err
    assert ["three times" in server.sent(n) for n in range(5)] == [False] * 3 + [True] * 2 and len(server.requests) == 5


def test_a_test_run_after_each_new_edit_is_no_repeat(box, server, bare):
    box.write("f", "0")
    rounds = ([call("edit", path="f", old=str(n), new=str(n + 1)), call("shell", command="false")] for n in range(6))
    server.script = [*(made for pair in rounds for made in pair), "Done."]
    box.run("run", "--allow", "edit,shell", "a task", code=4)  # the last run failed
    assert "three times" not in server.sent()


@pytest.mark.parametrize("second_root, second_path", [(".", "sub/list"), ("sub", "list")])
def test_two_runs_that_edit_one_file_lose_no_edit(box, bare, second_root, second_path):
    shared = box.write("sub/list", "".join(f"{run} {n} open\n" for run in "ab" for n in range(150)))
    box.write("sub/octomind.toml", (box.root / "octomind.toml").read_text())
    words = "run", "-q", "--allow", "edit", "a task"
    with ModelServer() as first, ModelServer() as second:
        for run, server, path in ("a", first, "sub/list"), ("b", second, second_path):
            edits = [("edit", {"path": path, "old": f"{run} {n} open", "new": f"{run} {n} shut"}) for n in range(150)]
            server.script = [Say(calls=edits), "Done."]
        runs = box.spawn(*words, env=first.env()), box.spawn(*words, env=second.env(), cwd=box.root / second_root)
        assert [run.communicate()[0] for run in runs] == [b"Done.\n"] * 2
    assert shared.read_text().count("shut") == 300


def test_a_regex_that_starts_with_spaces_does_not_find_the_blank_lines_above(box, use):
    box.write("a.py", "x = 1\n\n\ndef wombat(): pass\n")
    assert use("search", query=r"^\s*def wombat", regex=True).count("a.py:") == 1


def test_a_call_written_as_text_gets_one_reminder(box, server, bare):
    server.script = ['<tool_call>{"name": "read"}</tool_call>', "An answer."]
    assert box.run("run", "a task").out == "An answer.\n"
    assert "real tool call" in server.sent()


def test_a_command_that_hangs_is_stopped_and_its_output_is_kept(bare, use):
    bare(shell_timeout_seconds=1)
    assert use("shell", command="echo begun; sleep 300") == "Error: the command timed out after 1s\nbegun"
