"""A list of errors that one request holds is one conversation."""

import re

import pytest

from support.wire import call, together

FORMS = {
    "mypy": r"""sed -E 's/^([^:]+):([0-9]+):.*/\1:\2: error: Call to untyped function in a typed context/'""",
    "tsc": r"""sed -E 's/^([^:]+):([0-9]+):.*/\1(\2,5): error TS7006: It has an implicit type./'""",
    "ruff": r"""sed -E 's/^([^:]+):([0-9]+):(.*)/B018 Useless\n  --> \1:\2:5\n   |\n\2 |\3\n   | ^^^^^\n   |\nhelp: Remove it, or assign it to a variable so that it has some use to someone\n/'""",  # noqa: E501
}


def check(form="mypy"):
    return f"grep -n stale src/*.py | {FORMS[form]} | grep . && exit 1; true"


def mend(part):
    return together(
        call("edit", path=f"src/part{part}.py", old="stale", new="fresh", all=True), call("done", answer="Ok.")
    )


@pytest.fixture(autouse=True)
def project(box):
    filler = "    value += 1\n" * 30
    files = {
        f"src/part{n}.py": "".join(f"def f{m}():\n{filler}    stale({n}, {m})\n" for m in range(5)) for n in range(8)
    }
    box.commit(files=files)


def shown(server, request):
    return re.findall(r"(?m)^\d+:     stale\((\d+), ", server.requests[request]["messages"][-1]["content"])


@pytest.mark.parametrize("form", FORMS)
def test_every_cited_place_is_shown(box, server, form):
    box.run("fix", "--allow", "edit", check(form), code=5)
    assert len(shown(server, 0)) == 40


def test_past_the_budget_whole_files_are_shown_and_the_rest_are_counted(box, server):
    box.run("fix", "--allow", "edit", "--brief", "--tokens", "800", check(), code=5)
    places = shown(server, 0)
    assert len(places) == 5 * len(set(places)) > 0
    assert f"No room for {40 - len(places)} more cited places" in server.sent(0)


def test_steady_progress_is_free(box, server):
    server.script = list(map(mend, range(8)))
    box.run("fix", "--allow", "edit", check())
    assert len(server.requests) == 8
    assert "src/part7.py:" in server.requests[7]["messages"][-1]["content"]


@pytest.mark.parametrize("settings, flags", [({"max_fix_rounds": 2}, []), ({}, ["--max-fix-rounds", "2"])])
def test_a_limit_that_is_set_counts_every_round(box, server, settings, flags):
    box.config(**settings)
    server.script = list(map(mend, range(8)))
    assert "max_fix_rounds (2)" in box.run("fix", "--allow", "edit", *flags, check(), code=5).err
    assert len(server.requests) == 3


def test_rounds_without_progress_are_not_free(box, server):
    server.script = [
        together(call("edit", path=f"n{n}", old="", new="a"), call("done", answer="Ok.")) for n in range(9)
    ]
    assert "max_fix_rounds (3)" in box.run("fix", "--allow", "edit", check(), code=5).err


def test_a_statement_is_shown_to_its_end_with_the_imports_and_each_files_count(box, server):
    statement = "stale(\n" + "    1,\n" * 5 + ")\n"
    box.commit(files={"src/a.py": "import os\n" + "\n" * 9 + statement, "src/z.py": "stale()\n" * 400})
    box.run("run", "--allow", "edit", "--verify", check(), "a task", code=5)
    assert "\n1: import os\n" in server.sent(1)
    assert "\n17: )\n" in server.sent(1)
    assert "src/part7.py 5, src/z.py 400\n" in server.sent(1)
