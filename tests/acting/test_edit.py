"""The tool `edit`, where what a model copied is not what the file holds."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octomind
from support.wire import call


def test_all_replaces_every_match_and_says_how_many(box, use):
    box.write("a.txt", "old(1)\r\nold(2)\r\nold(3)\r\n")
    assert "all=true" in use("edit", path="a.txt", old="old(", new="new(")
    assert use("edit", path="a.txt", old="old(", new="new\\1(", all=True) == "Edited a.txt in 3 places"
    assert (box.root / "a.txt").read_bytes() == b"new\\1(1)\r\nnew\\1(2)\r\nnew\\1(3)\r\n"


@pytest.mark.parametrize(
    "before, old, new, after",
    [
        ("a = 1  \nb = 2\t\nc\n", "a = 1\nb = 2\nc", "a = 1\nb = 3\nc", "a = 1  \nb = 3\t\nc\n"),
        ("a\n    \nb\n", "a\n\nb", "a\nnew\n\nb", "a\nnew\n    \nb\n"),
        ("a \r\nb\r\n", "a\nb", "a\nnew\nb", "a \r\nnew\r\nb\r\n"),
        ("a\nb\n", "a \nb", "a \nc", "a\nc\n"),
        ("x = '5\xa0km' + y\n", "x = '5 km' + y", "w = '5 km' + z", "w = '5\xa0km' + z\n"),
        ("if a:  \n    b\xa0= 1\n", "\n    b = 1", "\n    b = 2", "if a:  \n    b\xa0= 2\n"),
        ("x = 1  \ny\n", "x = 1\ny", "x = 1 + \\\ny", "x = 1 + \\\ny\n"),
    ],
    ids=["line ends", "blank line", "CRLF", "the model's own", "no-break", "from a line's end", "backslash"],
)
def test_one_look_alike_is_edited_and_keeps_its_unseen_bytes(box, use, before, old, new, after):
    box.write("a", before)
    assert use("edit", path="a", old=old, new=new) == "Edited a"
    assert (box.root / "a").read_bytes() == after.encode()


@pytest.mark.parametrize(
    "before, old, words",
    [
        ("a\xa0= 1\na\u202f= 1\n", "a = 1", r"['\xa0', '\u202f']"),
        ("a = 1 \nb\na = 1  \nb\n", "a = 1\nb", r"file has [' \n']"),
        ("say('it\u2019s late')\n", "say('it's late')", r"file has ['\u2019']"),
        ("a = 1\nb = 2\n", "\u200b", "old was not found"),
        ("zero\u200bwidth\n", "zerowidth", r"file has ['\u200b']"),
        ("if a:\n\tcall_it()\n", "if a:\n    call_it()", r"file has ['\t']"),
        ("if a:\n    call_it()\n", "if a:\n  call_it()", "The nearest is:\n1: if a:\n2:     call_it()"),
    ],
    ids=["two places", "two with line ends", "curly", "invisible", "zero width", "tab", "indent"],
)
def test_otherwise_the_code_point_is_named_and_nothing_is_written(box, use, before, old, words):
    box.write("a", before)
    assert words in use("edit", path="a", old=old, new="changed")
    assert (box.root / "a").read_bytes() == before.encode()


LINES = st.lists(st.text("ab \t", max_size=6).map(str.rstrip), min_size=1, max_size=5)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(LINES, LINES, st.data())
def test_a_look_alike_edit_shows_exactly_as_new(old_lines, new_lines, data):
    old, new = ("x" + "\n".join(lines) + "\nend" for lines in (old_lines, new_lines))
    endings = st.sampled_from(["\n", " \n", "\t\r\n", "\xa0\n"])
    text = "".join(data.draw({"\n": endings, " ": st.sampled_from(" \xa0")}.get(one, st.just(one))) for one in old)
    match = octomind.re.fullmatch(octomind.pattern_for_unseen_blanks(old), text)
    result = octomind.with_the_files_blanks(match, old, new).replace("\xa0", " ")
    assert [line.rstrip() for line in result.split("\n")] == new.split("\n")


def test_an_edit_that_would_change_nothing_is_not_reported_as_done(box, use):
    box.write("a", "a\r\nb\r\n")
    assert "changes nothing" in use("edit", path="a", old="a\r\nb\r\n", new="a\nb\n")


def test_an_edit_over_a_mask_is_explained_though_the_file_spells_the_mask_out(box, use):
    box.write("a", f'# {octomind.MASK}\npassword = "Zq8vK2mT9xLp4Rw7"\n')
    assert "edit around it" in use("edit", path="a", old=f'password = "{octomind.MASK}"', new="password = None")


def notebook(source):
    image = "![a](data:image/png;base64," + "QUJD" * 50 + ")"
    cells = [
        {"cell_type": "markdown", "metadata": {}, "source": ["Übersicht\n", image]},
        {"cell_type": "code", "metadata": {}, "outputs": [{"text": "read_csv(name)"}], "source": source},
    ]
    return json.dumps({"cells": cells, "nbformat": 4}, indent=1, ensure_ascii=False) + "\n"


def test_a_notebook_is_edited_as_it_is_shown(box, use):
    path = box.write("a.ipynb", notebook(["import pandas\n", "read_csv(name)"]))
    use("edit", path="a.ipynb", old="pandas\nread_csv(name)", new='pandas\nread_csv(name, sep=";")\nplot()')
    expected = notebook(["import pandas\n", 'read_csv(name, sep=";")\n', "plot()"])
    assert path.read_text() == expected
    assert "within the cells" in use("edit", path="a.ipynb", old="# %% [code]", new="")
    assert "not found" in use("edit", path="a.ipynb", old="QUJD", new="", all=True)
    use("edit", path="a.ipynb", old="Übersicht", new="Summary")
    assert path.read_text() == expected.replace("Übersicht", "Summary")


def test_an_edit_keeps_hard_links_and_attributes(box, use):
    path = box.write("a.py", "a = 1\n")
    os.link(path, box.folder / "link")
    inode = path.stat().st_ino  # which holds the ACL and the extended attributes
    use("edit", path="a.py", old="1", new="22")
    assert (path.stat().st_ino, (box.folder / "link").read_text()) == (inode, "a = 22\n")


@pytest.mark.parametrize("path", ["~/notes/plan.md", "$HOME/plan.md", "${HOME}/plan.md"])
def test_a_path_for_a_shell_makes_no_folder(box, use, path):
    assert "from the project's root" in use("edit", path=path, old="", new="text")
    assert os.listdir(box.root) == ["octomind.toml"]


@pytest.mark.parametrize("script, is_told", [("sed -i s/one/two/ a.py", True), ("true", False)])
def test_a_failed_edit_says_if_something_else_has_changed_the_file(box, server, stands_by, script, is_told):
    box.commit(files={"a.py": "zero = 0\n"})
    steps = [{"command": ["sh", "-c", script]}]
    box.config(roles=[{"name": "developer", "after_edit": "p"}], pipelines=[{"name": "p", "steps": steps}])
    server.script = [call("edit", path="a.py", old=old, new="one") for old in ("zero", "gone")] + ["Done."]
    box.run("run", "--allow", "edit", "a task")
    assert ("has changed this file meanwhile" in server.sent(2)) == is_told
