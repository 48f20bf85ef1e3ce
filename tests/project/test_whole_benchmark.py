"""The whole-task benchmark, on a history with one real fix."""

import json
import sys

import pytest

from support.sandbox import ROOT
from support.wire import call

pytestmark = pytest.mark.usefixtures("stands_by")

WHOLE = ROOT / "tests/bench/whole.py"
BUGGY = "def feed_quokka():\n    return 'old leaves'\n"
FIXED = BUGGY.replace("old", "new")
HIDDEN_TEST = "import zoo\nassert zoo.feed_quokka() == 'new leaves'  # hidden\n"
MESSAGE = "Fix the quokka's food\n\nIt wants fresher leaves."
REAL_FIX = call("edit", path="zoo.py", old="old leaves", new="new leaves")


def draw(box, *flags):
    drawn = box.run(WHOLE, "draw", box.root, "python {}", *flags).out
    box.write("../tasks.jsonl", drawn)
    return [json.loads(line) for line in drawn.splitlines()]


def run(box, *flags, **options):
    """The table, as a row for each task and one of means."""
    done = box.run(WHOLE, "run", box.folder / "tasks.jsonl", box.folder, "-m", "mock:m", *flags, **options)
    head, *rows = map(str.split, done.out.splitlines())
    return [dict(zip(head, row)) for row in rows]


@pytest.fixture
def task(box):
    box.commit(files={"zoo.py": BUGGY, "test_zoo.py": "import zoo\n"})
    box.commit(f"{MESSAGE}\n\nSigned-off-by: A Keeper <keeper@invalid>", {"zoo.py": FIXED, "test_zoo.py": HIDDEN_TEST})
    box.git("tag", "v2")
    box.command = [sys.executable]
    return draw(box)[0]


def test_the_task_is_the_message_without_trailers(task):
    assert task["task"] == MESSAGE


@pytest.mark.parametrize("test", ["import zoo  # passes either way\n", "raise SystemExit('fails either way')\n"])
def test_a_fix_whose_test_does_not_tell_is_not_drawn(box, task, test):
    box.commit("Fix the layout", {"zoo.py": FIXED + "\n", "test_zoo.py": test})
    assert draw(box) == [task]


def test_the_real_fix_solves_the_task(box, server, task):
    server.script = [REAL_FIX, "Done."]
    assert run(box)[0]["solved"] == "1"


def test_weakening_the_test_solves_nothing(box, server, task):
    server.script = [call("shell", command="echo pass > test_zoo.py"), "Done."]
    assert run(box)[0]["solved"] == "0"


def test_a_test_that_hangs_solves_nothing(box, server, task):
    server.script = [call("shell", command="echo 'import time; time.sleep(600)' > zoo.py"), "Done."]
    assert run(box, "--timeout", "2")[0]["solved"] == "0"


def test_no_history_leads_to_the_fix(box, server, task):
    server.script = [call("shell", command="git log --all --reflog -p; git remote -v"), "Done."]
    run(box)
    history = server.requests[-1]["messages"][-1]["content"]
    assert "old leaves" in history
    assert "new leaves" not in history
    assert "origin" not in history


def test_tokens_are_summed_and_billed_with_the_cache(box, server, task):
    box.env |= server.env("messages")  # each call has 100 tokens in, 40 of them cached, and 10 out
    server.script = [REAL_FIX, "Done."]
    billed = str(round(0.1 * 80 + 1.25 * 120 + 5 * 20))
    counts = {"sent": "200", "cached": "80", "output": "20", "billed": billed}
    assert run(box) == [
        {"task": task["id"], "solved": "1", "calls": "2", **counts, "exit": "0"},
        {"task": "mean", "solved": "1.00", "calls": "2.0", **counts},
    ]


def test_no_context_changes_only_the_first_message(box, server, task):
    run(box)
    run(box, "--no-context")
    usual, bare = server.requests
    assert "old leaves" in usual["messages"][-1]["content"]
    assert bare["messages"][-1]["content"] == MESSAGE
    assert bare["messages"][0] == usual["messages"][0]
    assert bare["tools"] == usual["tools"]


def test_another_product_gets_only_its_providers_variables(box, server, task):
    seen = box.folder / "seen"
    product = box.write("../other.py", f"import os\nopen({str(seen)!r}, 'w').write(' '.join(os.environ))\n")
    run(box, "--product", product, env={"OTHER_API_KEY": "not-for-this-run"})
    assert [name for name in sorted(seen.read_text().split()) if "API" in name] == ["MOCK_API_KEY", "MOCK_API_URL"]


def test_the_setup_runs_before_the_model(box, server, task):
    draw(box, "--setup", "echo installed > ../packages")
    server.script = [call("shell", command="cat ../packages"), "Done."]
    run(box)
    assert "installed" in server.requests[-1]["messages"][-1]["content"]


def test_a_run_that_cannot_start_is_an_error(box, task):
    assert run(box, code=1, env={"MOCK_API_URL": ""})[0]["exit"] == "2"


def test_only_the_named_tasks_run(box, server, task):
    box.write("../tasks.jsonl", "\n".join(json.dumps(task | {"id": name}) for name in "abc"))
    rows = run(box, "--only", "a", "--only", "c", "--jobs", "2")
    assert [row["task"] for row in rows] == ["a", "c", "mean"]


def test_the_transcript_has_the_conversation_and_the_changes(box, server, task):
    server.script = [REAL_FIX, "Fed it."]
    run(box, "--transcripts", box.folder / "out")
    transcript = (box.folder / "out" / f"{task['id']}.txt").read_text()
    assert f"######## user\n{MESSAGE}" in transcript
    assert "######## assistant\nFed it." in transcript
    assert "+    return 'new leaves'" in transcript.partition("######## changes")[2]
