"""No request passes the limit, and the user's words give way last."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octomind
from octomind import Call, Message, Parts
from support.server import size
from support.wire import Say

TEXTS = st.builds(
    lambda line, count: "".join(f"{line} {n}\n" for n in range(count)),
    st.sampled_from(["a", 'error: "é"', "字" * 30, "x" * 3000]),
    st.integers(1, 5) | st.integers(1, 300),
)
MAYBE = st.just("") | TEXTS
USER = st.builds(Parts, MAYBE, MAYBE, MAYBE, MAYBE.map(lambda rules: octomind.RULES_START + rules))
ROUND = st.tuples(MAYBE, st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=12))


def history_of(task, steps):
    history = octomind.History()
    history.messages.append(task.message())
    for number, step in enumerate(steps):
        if isinstance(step, Parts):
            history.messages += [Message("assistant", "Done."), step.message()]
            continue
        text, exchanged = step
        calls = [Call(f"c{number}_{n}", "edit", json.dumps({"new": new})) for n, (new, _) in enumerate(exchanged)]
        history.messages.append(Message("assistant", text, tuple(calls)))
        history.messages += [Message("tool", result, call_id=call.id) for call, (_, result) in zip(calls, exchanged)]
    return history


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(octomind.PROTOCOLS),
    st.builds(Parts, TEXTS, MAYBE, MAYBE),
    st.lists(USER | ROUND, max_size=4),
    st.integers(500, 20_000),
)
def test_a_request_fits_unless_the_task_alone_does_not(protocol, task, steps, limit):
    def measure(messages):
        return size(protocol.body("A prompt.", messages, [{"name": "edit", "description": "", "parameters": {}}]))

    history = history_of(task, steps)
    latest_words = [parts.words for parts in (task, *steps) if isinstance(parts, Parts) and parts.words][-1]
    window = octomind.squeezed(history.window(history.cut_for(limit, measure)), limit, measure)
    assert measure(window) <= max(limit, measure([Message("user", latest_words)]))
    assert any(message.text.startswith(latest_words) for message in window)


def test_ten_large_edits_in_one_reply(box, server, protocol, bare):
    bare(context_tokens=4000)
    edits = [("edit", {"path": f"f{n}", "old": "", "new": f"x = {n}\n" * 5000}) for n in range(10)]
    server.script = [Say(calls=edits), "Done."]
    box.run("run", "--allow", "edit", "my own words")
    assert size(server.requests[-1]) <= 4000
    assert "Created f9" in server.sent()


def test_reports_give_way_before_the_task(box, server, bare):
    bare(context_tokens=2500)
    task = "".join(f"Requirement {n} must hold.\n" for n in range(60))
    server.script = [
        reply for n in range(4) for reply in (Say(calls=[("shell", {"command": f"echo {n} > f"})]), "Done.")
    ]
    box.run("run", "--allow", "shell", "--verify", "seq -f 'error %g in a long line of text' 2000; false", task, code=5)
    assert max(map(size, server.requests)) <= 2500
    assert all(task in server.sent(n) for n in range(len(server.requests)))
    assert "error 1 in" in server.sent()


def test_a_layers_input_fits_too(box, server):
    box.config(context_tokens=1500)
    box.commit(files={"login.py": "def login():\n" + "    check_the_login()\n" * 60, "AGENTS.md": "A rule.\n" * 2000})
    box.run("run", "--workflow", "refine", "fix the login")
    assert max(map(size, server.requests)) <= 1500


@pytest.mark.parametrize("limit", [500, 700])
def test_a_limit_that_leaves_no_room_is_named_and_the_work_goes_on(box, server, bare, limit):
    bare({"system": "Be careful. " * 300}, context_tokens=limit)
    box.write("a", "hello\n")
    server.script = [Say(calls=[("read", {"path": "a"})]), "Done."]
    assert "alone pass the limit" in box.run("run", "a task").err
    assert "1: hello" in server.sent()


def test_reading_again_what_can_never_fit_is_a_repeat(box, server, bare):
    bare(context_tokens=3000)
    box.write("a.txt", "".join(f"this is line {number} of a long text\n" for number in range(600)))
    server.script = [Say(calls=[("read", {"path": "a.txt"})])]
    assert "the same read call five times" in box.run("run", "a task", code=4).err


def test_a_long_result_gets_the_room_that_short_ones_leave(box, server, bare):
    bare(context_tokens=5000)
    box.write("long", "".join(f"{random.Random(n).randbytes(30).hex()}\n" for n in range(380)))
    server.script = [Say(calls=[("shell", {"command": "cat long"})] + [("shell", {"command": "echo ok"})] * 2), "Done."]
    box.run("run", "--allow", "shell", "my own words")
    assert size(server.requests[-1]) > 3500


def test_a_shortened_call_keeps_the_types_of_its_short_arguments():
    call = Call("c", "edit", json.dumps({"new": "x" * 5000, "all": True, "start": 3, "tags": ["a"]}))
    [short] = octomind.shortened_calls(Message("assistant", "", (call,)), 200).calls
    arguments = short.valid_arguments()
    assert len(arguments.pop("new")) <= 100
    assert arguments == {"all": True, "start": 3, "tags": ["a"]}


def test_the_word_error_costs_a_long_text_nothing():
    text = "".join(f"requirement {n} says that the total of {n} items is shown\n" for n in range(900))
    assert len(octomind.shortened("fix the error: it is late\n" + text, 8000)) > 7000


@pytest.mark.parametrize("tool", ["shell", "deploy"])
def test_the_model_is_not_told_to_repeat_a_command(tool):
    stub = octomind.stub(Call("c", tool, '{"command": "git push"}'), Message("tool", "a line\n" * 100))
    assert stub.text == f'[{tool} {{"command": "git push"}}: 101 lines left out to save room]'


def test_of_too_many_calls_some_stay_whole_and_the_others_are_counted(box, server, protocol, bare):
    bare(context_tokens=2500)
    edits = [("edit", {"path": f"n{n}.py", "old": "", "new": "v = 1\n"}) for n in range(60)]
    server.script = [Say(calls=[edits[0], ("read", {"path": "gone.py"}), *edits[1:]], thinks=True), "Done."]
    box.run("run", "--allow", "edit", "my own words")
    created = re.findall(r"Created n\d+\.py", server.sent())
    assert size(server.requests[-1]) <= 2500
    assert (created[0], created[-1]) == ("Created n0.py", "Created n59.py")
    assert "Error: gone.py" in server.sent()
    assert f"[{60 - len(created)} more calls left out to save room; 0 of those failed]" in server.sent()


def test_calls_are_counted_once_where_the_task_leaves_little_room(box, server, bare):
    bare(context_tokens=8000)
    edits = [("edit", {"path": f"n{n}.py", "old": "", "new": "v = 1\n"}) for n in range(40)]
    server.script = [Say(calls=edits), "Done."]
    box.run("run", "--allow", "edit", "some words " * 2550)
    shown = [message for message in server.requests[-1]["messages"] if message["role"] == "tool"]
    assert re.findall(r"(\d+) more calls", server.sent()) == [str(40 - len(shown))]


def test_no_call_is_left_out_where_condensing_one_result_is_enough(box, server, bare):
    bare(context_tokens=4000)
    box.commit(files={"long": "".join(f"line {n}\n" for n in range(5000))} | {f"f{n}": "x\n" for n in range(40)})
    server.script = [Say(calls=[("read", {"path": path}) for path in ["long", *(f"f{n}" for n in range(40))]]), "Done."]
    box.run("run", "my own words")
    assert sum(message["role"] == "tool" for message in server.requests[-1]["messages"]) == 41


def test_a_task_that_must_be_cut_keeps_most_of_its_message(box, server):
    box.config(context_tokens=2500)
    box.commit(files={"app.py": "".join(f"def login{n}(x):\n    return x + {n}\n\n" for n in range(900))})
    box.run("run", "".join(f"Requirement {n}: the login must keep behaviour {n} as it is.\n" for n in range(200)))
    words, _, gathered = server.requests[0]["messages"][-1]["content"].partition("\n=== ")
    assert len(words) > 2 * len(gathered)
