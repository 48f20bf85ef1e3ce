import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.sandbox import Sandbox, is_running, memory_cap, read_pids


def once(command, **keys):
    return {"command": command, **keys}


def sh(script, **keys):
    return once(["sh", "-c", script], **keys)


def conditional(command, **keys):
    return {"type": "conditional", "command": command, "condition_pattern": "^TYPE:BUG$", **keys}


@pytest.mark.parametrize(
    "classifier, mode, expected",
    [
        ("echo TYPE:BUG", {}, "the task\nTYPE:BUG\n"),
        (["sh", "-c", "cat; echo; echo TYPE:BUG"], {}, "the task\nTYPE:BUG\n"),
        (["printf", "not the task\nTYPE:BUG"], {}, "the task\nnot the task\nTYPE:BUG"),
        ("echo TYPE:BUG", {"branch_input": "OUTPUT"}, "TYPE:BUG\n"),
        ("echo TYPE:BUG", {"branch_input": "input"}, "the task"),
    ],
)
@pytest.mark.parametrize("branch", [[], "cat"])
def test_what_a_branch_is_given(box, classifier, mode, expected, branch):
    box.pipeline(conditional(classifier, on_match=branch, on_no_match=["false"], **mode))
    assert box.run("context", "the task").out == expected


def test_a_branch_chains_its_commands(box):
    box.pipeline(conditional("echo other", on_match=["false"], on_no_match=["tr a-z A-Z", ["tr", "T", "_"]]))
    assert box.run("context", "the task").out == "_HE _ASK\nO_HER\n"


def test_a_loop_tests_after_each_round_and_warns_when_it_runs_out(box):
    loop = {"type": "loop", "substeps": [sh("cat; printf x")], "exit_pattern": "task|xxx"}
    box.pipeline(loop)
    assert box.run("context", "a task").out == "a taskx"
    box.pipeline(loop | {"max_iterations": 2}, "cat")
    done = box.run("context", "a b")
    assert done.out == "a bxx" and "max_iterations (2)" in done.err


def test_foreach_runs_jobs_at_once_and_keeps_the_input_order(box):
    # The first item can only end after the last one has.
    work = sh('n=$(cat); [ $n = 1 ] && until [ -e done3 ]; do sleep 0.02; done; touch done$n; echo "item $n"')
    box.pipeline({"type": "foreach", "parse_pattern": r"#(\d)", "jobs": 2, "substeps": [work]})
    done = box.run("context", "#1 #2 #3")
    assert done.out == "item 1\n\nitem 2\n\nitem 3"
    assert "    Item 3/3: sh" in done.err


def test_foreach_without_items_says_so(box):
    box.pipeline({"type": "foreach", "parse_pattern": "nothing", "substeps": [once("cat")]})
    assert "found no items" in box.run("context", "a task", code=1).err


def test_parallel_joins_in_declared_order_then_aggregates(box):
    lanes = [sh("until [ -e second ]; do sleep 0.02; done; echo first"), sh("touch second; cat")]
    box.pipeline({"type": "parallel", "substeps": lanes, "aggregator": "tr a-z A-Z"})
    assert box.run("context", "a task").out == "FIRST\n\nA TASK"


def test_one_failure_stops_the_other_lanes(box):
    slow = sh("echo $$ > pids; exec sleep 300", timeout=300)
    box.pipeline({"type": "parallel", "substeps": [slow, sh("until [ -s pids ]; do sleep 0.02; done; exit 5")]})
    assert "exited with code 5" in box.run("context", "a task", code=1).err
    assert not any(map(is_running, read_pids(box.root / "pids")))


def test_ctrl_c_stops_nested_lanes(box):
    each = {"type": "foreach", "parse_pattern": r"\w+", "jobs": 2, "substeps": [sh("echo $$ >> pids; exec sleep 300")]}
    box.pipeline({"type": "parallel", "substeps": [each, each], "optional": True})
    process = box.spawn("context", "a b c")
    read_pids(box.root / "pids", 4)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert [is_running(pid) for pid in read_pids(box.root / "pids")] == [False] * 4


def test_an_optional_failure_warns_and_passes_its_input_on(box):
    box.pipeline(sh("echo half; exit 3", optional=True), once("./missing", optional=True), "cat")
    done = box.run("context", "a task")
    assert done.out == "a task" and done.err.count("Warning: optional step") == 2


def test_after_a_failure_or_blank_output_no_model_is_called(box, server):
    for steps, words in (["false", "touch reached"], "exited with code 1"), (["echo"], "blank output"):
        box.pipeline(*steps)
        assert words in box.run("run", "a task", code=1).err
    assert not server.requests and not (box.root / "reached").exists()


@pytest.mark.parametrize(
    "step, words",
    [
        ({"parse_pattern": ".", "substeps": [once("false")]}, "limit of 10,000"),
        ({"parse_pattern": "x{99}", "substeps": [once("head -c 9000000 /dev/zero")]}, "limit of 32 MiB"),
    ],
)
def test_foreach_limits(box, step, words):
    box.pipeline({"type": "foreach", **step})
    assert words in box.run("context", stdin=b"x" * 900_000, code=1, preexec_fn=memory_cap).err


def grow(inner):
    steps = st.lists(inner, min_size=1, max_size=2)
    return st.one_of(
        st.fixed_dictionaries({"type": st.just("parallel"), "substeps": steps}),
        st.fixed_dictionaries(
            {"type": st.just("foreach"), "substeps": steps, "parse_pattern": st.just("a.*"), "jobs": st.integers(1, 3)}
        ),
        st.fixed_dictionaries(
            {
                "type": st.just("loop"),
                "substeps": steps,
                "exit_pattern": st.sampled_from(["a", "z"]),
                "max_iterations": st.just(2),
            }
        ),
    )


def reference(steps, text):
    for step in steps:
        kind = step.get("type")
        if kind == "parallel":
            text = "\n\n".join(reference([inner], text).rstrip("\n") for inner in step["substeps"])
        elif kind == "foreach":
            items = [line[line.index("a") :] for line in text.split("\n") if "a" in line]
            text = "\n\n".join(reference(step["substeps"], item).rstrip("\n") for item in items)
        elif kind == "loop":
            text = reference(step["substeps"] * (1 if step["exit_pattern"] == "a" else 2), text)
    return text


CATS = st.sampled_from([once("cat"), conditional("cat", on_match=["false"], on_no_match=["cat"])])


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.recursive(CATS, grow, max_leaves=3), min_size=1, max_size=2), st.text("ab é\n", max_size=6))
def test_any_tree_of_cats_agrees_with_the_reference(tmp_path_factory, steps, text):
    box = Sandbox(tmp_path_factory.mktemp("tree"))
    box.pipeline(*steps)
    assert box.run("context", stdin="a" + text).out == reference(steps, "a" + text)


def test_append_puts_a_steps_output_below_its_input(box):
    box.pipeline(once("echo one", name="First", append=True), once("builtin:project-context", append=True))
    assert box.run("context", "a task").out.startswith("a task\n\n=== First ===\none\n\n=== Project ===\nLanguages")


def test_lanes_that_only_add_give_the_input_once(box):
    lanes = [once("builtin:git-context"), once("echo one", name="Mine", append=True), once("echo two")]
    box.pipeline({"type": "parallel", "substeps": [*lanes, once("false", append=True, optional=True)]})
    added = "=== Recent Changes ===\n(no history: not a git repository)\n\n=== Mine ===\none\n\ntwo"
    assert box.run("context", "a task").out == f"a task\n\n{added}"


def test_a_loop_that_runs_out_shows_a_warning_mark_or_fails(box):
    loop = {"name": "again", "type": "loop", "substeps": [once("cat")], "exit_pattern": "never", "max_iterations": 1}
    box.pipeline(loop)
    assert "s ⚠ (out of rounds)" in box.run("context", "a task").err
    box.pipeline(loop | {"on_exhausted": "fail"})
    assert "s ✗\n    Error: loop" in box.run("context", "a task", code=1).err
