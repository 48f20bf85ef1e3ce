"""No request passes the limit, and the user's latest words are never cut."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octomind
from octomind import Call, Message
from support.server import size
from support.wire import Say

TEXTS = st.builds(
    lambda line, count: "".join(f"{line} {n}\n" for n in range(count)),
    st.sampled_from(["a", 'error: "é"', "字" * 30, "x" * 3000]),
    st.integers(1, 5) | st.integers(1, 300),
)
MAYBE = st.just("") | TEXTS
ROUND = st.tuples(MAYBE, st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=12))


def history_of(steps):
    history = octomind.History()
    for number, step in enumerate(steps):
        if isinstance(step, Message):
            history.messages += [Message("assistant", "Done."), step]
            continue
        text, exchanged = step
        calls = [Call(f"c{number}_{n}", "edit", json.dumps({"new": new})) for n, (new, _) in enumerate(exchanged)]
        history.messages.append(Message("assistant", text, tuple(calls)))
        history.messages += [Message("tool", result, call_id=call.id) for call, (_, result) in zip(calls, exchanged)]
    return history


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(octomind.PROTOCOLS),
    st.lists(TEXTS.map(lambda text: Message("user", text)) | ROUND, max_size=3),
    st.tuples(TEXTS, MAYBE),
    st.lists(TEXTS.map(octomind.objection) | ROUND, max_size=3),
    st.integers(3000, 20_000),
)
def test_a_request_fits_and_holds_the_latest_words_whole(protocol, earlier, task, later, room):
    def measure(messages):
        return size(protocol.body("A prompt.", messages, [{"name": "edit", "description": "", "parameters": {}}]))

    words, gathered = task
    limit = room + measure([Message("user", words)])
    history = history_of([*earlier, Message("user", words + gathered), *later])
    window = octomind.fitted(history.window(octomind.cut_for(history, limit, measure)), words, limit, measure)
    assert measure(window) <= limit + 1
    assert any(message.text.startswith(words) for message in window)


@pytest.mark.parametrize("flags", [[], ["--workflow", "refine"]], ids=["plain", "with a workflow"])
def test_a_message_that_cannot_fit_is_refused_before_any_call(box, server, flags):
    box.config(context_tokens=2500)
    error = box.run("run", *flags, "why?", stdin="a line of a log\n" * 1000, code=2).err
    assert re.search(r"about 4,0\d\d tokens.*context_tokens is 2,500.*step condense", error)
    assert not server.requests


def test_a_message_that_just_fits_is_whole_and_its_context_gives_way(box, server):
    box.config(context_tokens=3800)
    box.commit(files={"app.py": "".join(f"def login{n}(x):\n    return x + {n}\n\n" for n in range(900))})
    task = "".join(f"Requirement {n}: the login must keep behaviour {n} as it is.\n" for n in range(200))
    done = box.run("run", "--tokens", "2000", task + "=== Code ===\nmine\n" * 9 + "the end")
    assert task + "=== Code ===\nmine" in server.sent()
    assert "mine\nthe end" in server.sent()
    assert size(server.requests[0]) <= 3800
    assert "the gathered context are cut" in done.err


def test_work_that_cannot_fit_even_when_cut_stops_and_is_not_sent_in_part(box, server, bare):
    bare(context_tokens=2000)
    server.script = [Say(calls=[("edit", {"path": f"n{n}.py", "old": "", "new": "v = 1\n"}) for n in range(60)])]
    assert "raise context_tokens" in box.run("run", "--allow", "edit", "a task", code=4).err
    assert len(server.requests) == 1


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


@pytest.mark.parametrize("tool", ["shell", "deploy"])
def test_the_model_is_not_told_to_repeat_a_command(tool):
    stub = octomind.stub(Call("c", tool, '{"command": "git push"}'), Message("tool", "a line\n" * 100))
    assert stub.text == f'[{tool} {{"command": "git push"}}: 101 lines left out to save room]'


def test_no_call_is_left_out_where_condensing_one_result_is_enough(box, server, bare):
    bare(context_tokens=4000)
    box.commit(files={"long": "".join(f"line {n}\n" for n in range(5000))} | {f"f{n}": "x\n" for n in range(40)})
    server.script = [Say(calls=[("read", {"path": path}) for path in ["long", *(f"f{n}" for n in range(40))]]), "Done."]
    box.run("run", "my own words")
    assert sum(message["role"] == "tool" for message in server.requests[-1]["messages"]) == 41


def test_what_a_step_puts_above_the_task_gives_way_too(box, server):
    box.pipeline(["sh", "-c", "seq 20000; cat"], context_tokens=8000)
    box.run("run", "my own words")
    assert size(server.requests[0]) <= 8000
    assert "\nmy own words" in server.sent()
