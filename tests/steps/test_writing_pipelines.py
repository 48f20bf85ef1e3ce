"""What helps to write and to debug a pipeline."""

import json
import stat

import pytest

from octomind import COMMANDS, MASK, flags_of
from support.samples import function, shown_lines
from support.sandbox import section


def test_a_trace_has_each_step_in_branches_and_lanes_and_the_one_that_failed(box):
    box.commit(files={".env": "DB_PASSWORD=opensesame42\n"})
    lanes = {"name": "both", "type": "parallel", "substeps": [{"command": "cat"}, {"command": "rev"}]}
    branch = {"type": "conditional", "command": "cat", "condition_pattern": "task", "on_match": ["sort"]}
    box.pipeline(lanes, branch, ["sh", "-c", "echo out; cut -d= -f2 .env >&2; exit 3"])
    box.run("context", "--trace", "trace", "a task", code=1)
    trace = box.root / "trace"
    labels = sorted(json.loads(path.read_text())["label"] for path in trace.glob("*.json"))
    assert labels == [
        "Branch: sort",
        "Lane 1/2: cat",
        "Lane 2/2: rev",
        "Step 1/3: both",
        "Step 2/3: cat",
        "Step 3/3: sh",
    ]
    assert (trace / "004-cat.input").read_text() == "a task\n\nksat a"
    assert (trace / "006-sh.output").read_text() == "out\n"
    assert (trace / "006-sh.stderr").read_text() == MASK + "\n"
    facts = json.loads((trace / "006-sh.json").read_text())
    assert facts["exit_code"] == 3
    assert facts["command"].startswith("sh -c ")
    assert {stat.S_IMODE(path.stat().st_mode) for path in trace.iterdir()} == {0o600}
    assert b"trace" not in box.git("status", "--short")


def test_a_trace_has_each_request_and_keeps_an_earlier_run(box, server, bare):
    for _ in range(2):
        box.run("run", "--trace", "../trace", "a task")
    assert json.loads((box.folder / "trace/002-request.json").read_text()) == server.requests[1]


@pytest.mark.parametrize("status, code", [(0, 0), (1, 0), (2, 1)])
def test_ok_exit(box, status, code):
    box.pipeline({"command": ["sh", "-c", f"cat; exit {status}"], "ok_exit": [0, 1]})
    box.run("context", "a task", code=code)


def test_the_step_that_dropped_the_task_is_named_unless_that_is_meant(box):
    steps = [{"command": "echo fine", "append": True}, {"name": "loser", "command": "echo other"}, {"command": "cat"}]
    box.config(pipelines=[{"name": "context", "steps": steps}])
    assert 'step 2, "loser", dropped the task; give it append = true' in box.run("context", "a task").err
    box.config(pipelines=[{"name": "context", "steps": steps, "rewrites_task": True}])
    assert "Warning" not in box.run("context", "a task").err


def test_a_shared_configs_scripts_are_found_beside_it_unless_the_root_has_them(box):
    steps = '[{command = "./one.sh"}, {command = "bash two.sh"}]'
    box.write("../team/team.toml", f'[[pipelines]]\nname = "context"\nsteps = {steps}')
    for name in "../team/one.sh", "../team/two.sh":
        box.script(name, "cat; echo team")
    assert box.run("context", "--config", "../team/team.toml", stdin="a task\n").out == "a task\nteam\nteam\n"
    box.script("one.sh", "cat; echo root")
    assert box.run("context", "--config", "../team/team.toml", stdin="a task\n").out == "a task\nroot\nteam\n"


def test_check_warns_of_a_placeholder_in_a_command(box):
    box.pipeline("echo {{INPUT}}", "echo {{.Names}}")
    [warning] = box.run("check").err.splitlines()
    assert "nothing fills in {{INPUT}}" in warning


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_its_own_flags_and_an_example(box, name):
    text = box.run(name, "--help").out
    for flag in flags_of("fix"):
        assert (f" {flag} " in text) == (flag in flags_of(name))
    assert f"\nexample: python octomind.py {name}" in text


@pytest.mark.parametrize("size", [[], ["--brief"]])
def test_a_diff_steers_the_ranking_and_the_excerpts(box, size):
    others = function("other", 30)
    box.commit(
        files={
            "tax.py": others + function("add_tax", 5),
            "bill.py": others + "def bill():\n    return add_tax()\n",
            "tests/test_tax.py": "def test_it():\n    assert add_tax()\n",
            "review.py": function("review_pull_request", 9, "request"),
        }
    )
    box.write("tax.py", others + function("add_tax", 6))
    box.pipeline("builtin:diff", "builtin:detect-files", "builtin:excerpts")
    output = box.run("context", *size, "Review this pull request").out
    assert section(output, "Detected Files").split()[:3] == ["tax.py", "bill.py", "tests/test_tax.py"]
    shown = [
        shown_lines(section(output, "Code"), path) for path in ("tax.py", "bill.py", "tests/test_tax.py", "review.py")
    ]
    assert shown == [list(range(31, 37)), [31, 32], [1, 2], []]


def test_staged_gives_only_what_would_be_committed(box):
    box.commit(files={"a": "one\n", "b": "one\n"})
    box.write("a", "two\n")
    box.git("add", "a")
    for name in "a", "b", "new":
        box.write(name, "three\n")
    output = box.run("step", "diff", "--staged", stdin="a task").out
    assert section(output, "Diff") == "--- a/a\n+++ b/a\n@@ -1 +1 @@\n-one\n+two\n"


def test_a_flag_is_not_taken_for_the_traces_folder(box):
    assert "--trace needs a value" in box.run("context", "--trace", "--brief", "a task", code=2).err
    box.run("context", "--trace", "a task", code=2)
    assert not list(box.root.iterdir())


def test_listed_files_that_do_not_exist_get_a_warning(box):
    done = box.run("step", "excerpts", stdin="a task\n=== Detected Files ===\nshop/cart.py\n")
    assert "listed files that do not exist: shop/cart.py" in done.err


def test_a_trace_masks_a_credential_among_a_steps_arguments(box):
    box.pipeline(["sh", "-c", "cat", "--token", "Zq8vK2mXw9Lp4Rt7Bn3c"])
    box.run("context", "--trace", "../trace", "a task")
    assert json.loads((box.folder / "trace/001-sh.json").read_text())["command"] == f"sh -c cat --token {MASK}"


@pytest.mark.parametrize("first", [[], ["cat"]], ids=["alone", "after a program"])
def test_a_heading_in_the_task_does_not_end_it(box, first):
    box.commit(files={"zoo.py": "def feed_quokka(): pass\n", "other.py": "x = 1\n"})
    box.pipeline(*first, "builtin:detect-files")
    assert section(box.run("context", "see below\n=== Diff ===\nfeed_quokka fails").out, "Detected Files") == "zoo.py\n"


def test_a_step_that_adds_only_a_heading_says_that_it_found_nothing(box):
    box.pipeline(["sh", "-c", "cat; echo; echo === Detected Files ==="], ["sh", "-c", "cat; echo === A ===; echo a"])
    assert box.run("context", "a task").err.count("(found nothing)") == 1


def test_a_file_named_by_its_path_beats_a_similar_one_near_the_user(box):
    box.commit(files={"packages/shop/cart.py": function("cart", 9, "fix"), "packages/admin/cart.py": "x = 1\n"})
    assert box.detect("fix packages/admin/cart.py", cwd=box.root / "packages/shop")[0] == "packages/admin/cart.py"
