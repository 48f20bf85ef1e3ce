import json
import os
import signal

import pytest

from support.sandbox import ROOT, read_pids, wait_until
from support.server import fail, stall
from support.wire import Say, call

AUTOPILOT = ROOT.parent / "shared/upstream/autopilot.toml"


def workflow(box, steps, *layers, roles=()):
    role = {"name": "developer", "pipeline": "", "workflow": "w"}
    box.config(roles=[role, *roles], workflows=[{"name": "w", "steps": steps}], layers=list(layers))


def user_text(server, index):
    return server.requests[index]["messages"][-1]["content"]


def answers_with_its_model(handler):
    handler.say(f"from {handler.body['model']}")


def test_the_main_model_gets_the_task_the_context_and_the_refinement(box, server):
    box.commit("Add login", {"login.py": "def login(): pass"})
    server.script = ["The brief.", "The answer."]
    done = box.run("run", "--workflow", "refine", "fix the login bug")
    assert done.out == "The answer.\n" and "tools" not in server.requests[0]
    assert user_text(server, 1).startswith("fix the login bug\n\n=== Code ===\n")
    assert user_text(server, 1).endswith("\n\n=== Refined Task ===\nThe brief.\n")
    assert user_text(server, 0) == box.run("context", "--brief", "fix the login bug").out


@pytest.mark.parametrize(
    "config, flags, calls",
    [
        ({}, [], 1),
        ({"layers": [{"name": "task_refiner"}]}, [], 2),
        ({"layers": [{"name": "task_refiner"}]}, ["--no-workflow"], 1),
        ({"layers": [{"name": "task_refiner"}], "roles": [{"name": "developer"}]}, [], 1),
        ({"roles": [{"name": "developer", "workflow": "refine"}]}, [], 2),
    ],
)
def test_the_refiner_runs_only_when_it_is_asked_for(box, server, config, flags, calls):
    box.config(**config)
    box.run("run", *flags, "a task")
    assert len(server.requests) == calls
    assert 'did you mean "refine"' in box.run("run", "--workflow", "refin", "a task", code=2).err


def test_input_and_output_modes(box, server):
    layers = [{"name": "a", "output_mode": "append"}, {"name": "b"}, {"name": "c", "input_mode": "ALL"}]
    workflow(box, [{"layer": name} for name in "abc"], *layers)
    server.script = ["A", "B", "C", "done"]
    box.run("run", "a task")
    assert [user_text(server, index) for index in range(4)] == [
        "a task",
        "A",
        "a task\n\n=== Reply of a ===\nA\n\n=== Input ===\nB\n",
        "a task\n\n=== Reply of a ===\nA\n\n=== Refined Task ===\nC\n",
    ]


def test_parallel_layers_keep_their_order_and_do_not_see_each_other(box, server):
    def slow_first(handler):
        if handler.body["model"] == "a":
            wait_until(lambda: len(server.requests) == 3)
        answers_with_its_model(handler)

    layers = [{"name": name, "model": f"mock:{name}", "output_mode": "append", "input_mode": "all"} for name in "abcz"]
    lanes = [{"layer": "a"}, {"type": "loop", "exit_pattern": ".", "substeps": [{"layer": "b"}, {"layer": "c"}]}]
    workflow(box, [{"type": "parallel", "substeps": lanes, "aggregator": "z"}], *layers)
    server.script = [slow_first]
    box.run("run", "a task")
    assert "from a" not in server.sent(2)
    assert [line for line in user_text(server, -1).split("\n") if "from" in line] == [
        "from a",
        "from b",
        "from c",
        "from z",
    ]


def test_a_failing_lane_stops_a_layer_that_is_still_streaming(box, server):
    workflow(box, [{"type": "parallel", "parallel_layers": ["a", "b"]}], {"name": "a"}, {"name": "b"})
    server.script = [stall("..."), fail(400, "bad request")]
    assert "bad request" in box.run("run", "a task", code=3).err


def test_a_layer_borrows_a_role_and_has_parameters(box, server):
    lender = {"name": "critic", "model": "mock:critic", "system": "Be {{PARAM:tone}}.", "top_p": 0.5}
    layer = {"name": "l", "command": "octomind acp critic", "parameters": {"tone": "harsh"}, "max_tokens": 9}
    workflow(box, [{"layer": "l"}], layer, roles=[lender])
    box.run("run", "-m", "mock:main", "a task")
    first, second = server.requests
    assert (first["model"], first["messages"][0]["content"], first["top_p"], first["max_tokens"]) == (
        "critic",
        "Be harsh.",
        0.5,
        9,
    )
    assert second["model"] == "main" and "top_p" not in second


def test_input_mode_first_is_the_pipelines_output_alone(box, server):
    workflow(
        box,
        [{"layer": "a"}, {"layer": "b"}],
        {"name": "a", "output_mode": "append"},
        {"name": "b", "input_mode": "first"},
    )
    box.run("run", "a task")
    assert user_text(server, 1) == "a task"


def test_a_layer_has_its_own_token_limit_and_obeys_the_sessions(box, server):
    role = {"name": "developer", "pipeline": "", "workflow": "w"}
    layers = [{"name": "own", "max_tokens": 7}, {"name": "free", "max_tokens": 0}, {"name": "plain"}]
    flow = {"name": "w", "steps": [{"layer": name} for name in ("own", "free", "plain", "plain")]}
    box.config(roles=[role], layers=layers, workflows=[flow], max_tokens=50, max_session_tokens=300)
    assert "max_session_tokens" in box.run("run", "a task", code=4).err
    assert [request.get("max_tokens") for request in server.requests] == [7, None, 50]


@pytest.mark.parametrize(
    "reply, code", [(fail(400, "no"), 3), (Say("Half", stop="cut"), 4), (call("search", query="q"), 4)]
)
def test_a_failed_layer_ends_the_run_unless_it_is_optional(box, server, reply, code):
    server.script = [reply, reply, "done"]
    workflow(box, [{"layer": "task_refiner"}])
    assert box.run("run", "a task", code=code).out == ""
    workflow(box, [{"layer": "task_refiner", "optional": True}])
    assert box.run("run", "a task").out == "done\n" and user_text(server, -1) == "a task"


@pytest.mark.skipif(not AUTOPILOT.exists(), reason="the Rust Octomind's autopilot.toml is not beside this checkout")
def test_a_real_upstream_config_runs_unchanged(box, server):
    box.write("task.py")
    rounds = [
        "TOOL_AVAILABLE: none",
        "built",
        "reviewed",
        "VERDICT: ITERATE",
        "TOOL_AVAILABLE: codex",
        "delegated",
        "reviewed",
        "VERDICT: SHIP",
    ]
    server.script = ["scouted", *rounds, "Shipped."]
    env = {"OPENROUTER_API_URL": box.env["MOCK_API_URL"], "OPENROUTER_API_KEY": "k"}
    done = box.run("run", "--config", str(AUTOPILOT), "autopilot", "a task", env=env)
    assert done.out == "Shipped.\n" and len(server.requests) == 10 and done.err.count("Warning") == 1
    assert "Round 1, Branch: builder" in done.err and "Round 2, Branch: external_builder" in done.err
    assert f"Working directory: {box.root}" in server.sent() and "scouted" in server.sent()


@pytest.mark.parametrize("limit, calls", [({"max_turns": 3}, 3), ({"max_session_tokens": 200}, 2)])
def test_a_runaway_is_stopped(box, server, bare, limit, calls):
    bare(**limit)
    server.script = [call("search", query="again")]
    assert next(iter(limit)) in box.run("run", "a task", code=4).err
    assert len(server.requests) == calls


def test_name_resume_and_list(box, server):
    box.pipeline("tee -a piped")
    assert "no saved session" in box.run("run", "--resume-recent", "a task", code=2).err
    box.run("run", "-n", "other", "other task ")
    box.run("run", "-n", "work", "first task")
    box.run("run", "--resume-recent", "second task")
    box.run("run", "-r", "work", "third task", env={"OCTOMIND_MODEL": ""})
    assert [m["content"] for m in server.requests[-1]["messages"][1:]] == [
        "first task",
        "ok",
        "second task",
        "ok",
        "third task",
    ]
    assert (box.root / "piped").read_text() == "other task first taskthird task"
    assert [line.split("\t")[::2] for line in box.run("sessions").out.splitlines()] == [
        ["work", "6 messages"],
        ["other", "2 messages"],
    ]
    assert {path.stat().st_mode & 0o777 for path in box.sessions()} == {0o600}
    assert 'did you mean "work"' in box.run("run", "-r", "wrok", "a task", code=2).err
    assert "session's name" in box.run("run", "-n", "../x", "a task", code=2).err


def test_after_kill_9_in_a_tool_the_session_resumes_and_until_then_is_locked(box, server, protocol, bare):
    server.script = ["First.", call("shell", command="echo $$ > pids; exec sleep 300"), "Resumed."]
    box.run("run", "-n", "s", "task one")
    process = box.spawn("run", "-n", "s", "--allow", "shell", "task two")
    [orphan] = read_pids(box.root / "pids")
    assert "in use" in box.run("run", "-r", "s", "an intruder", code=2).err
    process.kill()
    process.wait()
    os.killpg(orphan, signal.SIGKILL)
    assert box.run("run", "-r", "s", "task three").out == "Resumed.\n"
    assert (
        all(words in server.sent() for words in ("task one", "First.", "task two", "interrupted"))
        and "intruder" not in server.sent()
    )


def test_a_log_cut_at_any_line_resumes_with_all_before_it(box, server, bare):
    server.script = [Say("Looking.", [("search", {"query": "yy"}), ("search", {"query": "zz"})], thinks=True), "Done."]
    box.env |= server.env("messages")
    box.run("run", "-n", "s", "task one")
    [path] = box.sessions()
    lines = path.read_bytes().splitlines(keepends=True)
    for count, line in enumerate(lines):
        path.write_bytes(b"".join(lines[:count]) + line[: len(line) // 2])
        box.run("run", "-r", "s", "task two")
        kept = [json.loads(line).get("text", "") for line in lines[:count]]
        assert all(text in server.sent() for text in kept)
        assert all(json.loads(line)["v"] == 1 for line in path.read_bytes().splitlines())


def test_a_damaged_or_newer_log_is_refused_and_left_alone(box, server, bare):
    box.run("run", "-n", "s", "a task")
    [path] = box.sessions()
    good = path.read_bytes()
    for data, words in (b"junk\n" + good, "line 1 is damaged"), (good.replace(b'"v": 1', b'"v": 2'), "format 2"):
        path.write_bytes(data)
        assert words in box.run("run", "-r", "s", "a task", code=2).err
        assert words in box.run("sessions").err and path.read_bytes() == data


def test_without_a_writable_home_it_warns_and_runs(box, server, bare):
    done = box.run("run", "a task", env={"HOME": str(box.write("a file"))})
    assert done.out == "ok\n" and done.err.count("not saved") == 1


def test_resume_recent_skips_a_run_that_failed_before_its_first_message(box, server):
    server.script = ["First.", fail(401, "no"), "Second."]
    box.run("run", "task one")
    box.run("run", "--workflow", "refine", "task two", code=3)
    box.run("run", "--resume-recent", "task three")
    assert "First." in server.sent()


def test_a_message_that_overflows_is_not_kept_but_a_broken_answer_is(box, server, bare):
    def broken(handler):
        handler.stream(handler.events("Partial")[:2])

    server.script = [fail(400, "prompt is too long"), broken, "ok"]
    box.run("run", "-n", "s", "too much", code=3)
    box.run("run", "-n", "s", "less text", code=3)
    box.run("run", "-n", "s", "go on")
    assert [message["content"] for message in server.requests[-1]["messages"][1:]] == ["less text", "Partial", "go on"]


def test_after_a_masked_reply_no_signed_thinking_is_saved(box, server, bare):
    box.env |= server.env("messages")
    server.script = [call("search", query="db://app:hunter2@host"), call("search", query="q"), "Done."]
    box.run("run", "-n", "s", "a task")
    saved = box.sessions()[0].read_text()
    assert "sig1" in server.sent() and "hunter2" not in saved and "signature" not in saved


def test_a_session_with_a_result_deleted_from_its_middle_resumes(box, server, protocol, bare):
    server.script = [call("search", query="q"), "Done."]
    box.run("run", "-n", "s", "a task")
    [path] = box.sessions()
    path.write_text("".join(line for line in path.read_text().splitlines(True) if '"role": "tool"' not in line))
    box.run("run", "-r", "s", "go on")
    assert "interrupted" in server.sent()


def test_a_refined_task_that_begins_like_the_task_arrives_whole(box, server):
    workflow(box, [{"layer": "task_refiner"}])
    server.script = ["Fix the login bugs in auth.py", "done"]
    box.run("run", "Fix the login bug")
    assert user_text(server, 1) == "Fix the login bug\n\n=== Refined Task ===\nFix the login bugs in auth.py\n"


def test_a_layers_leading_thoughts_are_no_part_of_its_result(box, server):
    workflow(box, [{"layer": "task_refiner"}])
    server.script = ["<think>\nhm\n</think>\nThe brief.", "done"]
    box.run("run", "a task")
    assert user_text(server, 1) == "a task\n\n=== Refined Task ===\nThe brief.\n"


def test_dangling_links_hide_no_session(box, server):
    box.run("run", "-n", "mine", "a task")
    [saved] = box.sessions()
    for number in range(40):  # so that one is surely listed first
        saved.with_name(f"{number}.jsonl").symlink_to("gone")
    assert "mine" in box.run("sessions").out
