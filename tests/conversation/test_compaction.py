"""Keeping what is sent within the model's window."""

import pytest

from support.server import fail, size
from support.wire import Say, call


def reads(box, count, lines=300):
    for n in range(count):
        box.write(f"f{n}", f"line of file {n}\n" * lines)
    return [call("read", path=f"f{n}") for n in range(count)]


def test_a_long_task_stays_under_the_limit_in_a_few_big_steps(box, server, protocol, bare):
    bare(context_tokens=12_000)
    server.script = [*reads(box, 30), "Done."]
    done = box.run("run", "-n", "s", "my own words")
    assert max(map(size, server.requests)) <= 12_000 and 3 <= done.err.count("Compacted") <= 10
    assert all(words in server.sent() for words in ("my own words", "300: line of file 29", "f28", "call it again"))
    assert "line of file 0" not in server.sent() and "line of file 0" in box.sessions()[0].read_text()
    box.run("run", "-r", "s", "go on")
    assert size(server.requests[-1]) <= 12_000


@pytest.mark.parametrize(
    "words",
    [
        "Input tokens exceed the configured limit",
        "Input is too long",
        "Too many input tokens",
        "maximum input length is 9",
    ],
)
def test_after_an_overflow_half_as_much_is_sent(box, server, bare, words):
    server.script = [*reads(box, 8), fail(400, words), "Done."]
    assert box.run("run", "a task").out == "Done.\n"
    assert size(server.requests[-1]) <= size(server.requests[-2]) / 2 and "300: line of file 7" in server.sent()


def test_the_models_own_long_words_and_one_huge_round_give_way_too(box, server, protocol, bare):
    bare(context_tokens=4000)
    talk = [Say(f"Thought {n}. " * 200, made.calls) for n, made in enumerate(reads(box, 12, 900))]
    server.script = [*talk, Say(calls=[made.calls[0] for made in talk]), "Done."]
    box.run("run", "my own words")
    assert max(map(size, server.requests)) <= 4000 and "my own words" in server.sent()


@pytest.mark.parametrize(
    "protocol, words",
    [("messages", "Invalid `signature` in `thinking` block"), ("responses", "invalid_encrypted_content")],
)
def test_thinking_that_is_refused_is_dropped_for_good(box, server, bare, protocol, words):
    def refuse(handler):
        handler.thoughts.clear()
        fail(400, words)(handler)

    server.script = [call("search", query="q"), refuse, "Done.", "Again.", refuse]
    for _ in range(2):
        box.run("run", "-n", "s", "a task", env=server.env(protocol))
        assert "sig1" not in server.sent()
    box.run("run", "-n", "s", "a task", env=server.env(protocol), code=3)
    assert len(server.requests) == 6


def test_the_users_words_outlast_all_else_and_a_second_look_is_no_repeat(box, server, bare):
    bare(context_tokens=15_000)
    task, files = "".join(f"Requirement {n} must hold.\n" for n in range(1500)), reads(box, 16)
    huge = call("edit", path="new", old="", new="x = 1\n" * 9000)
    server.script = [*(made for at in range(1, 16, 3) for made in (files[0], *files[at : at + 3])), huge, "Done."]
    box.run("run", "--allow", "edit", stdin=task)
    assert task in server.sent() and max(map(size, server.requests)) <= 15_000


def test_a_message_that_the_provider_finds_too_large_is_not_cut(box, server, bare):
    server.script = [fail(400, "prompt is too long"), "Done."]
    assert "step condense" in box.run("run", stdin="".join(f"line {n}\n" for n in range(9000)), code=3).err
    assert len(server.requests) == 1


def test_old_messages_are_cut_last_with_a_warning(box, server, bare):
    bare({"tools": False}, context_tokens=3000)
    runs = [box.run("run", "-n", "s", stdin="".join(f"note {n}.{m}\n" for m in range(400))) for n in range(5)]
    assert max(map(size, server.requests)) <= 3000 and "earlier messages or" in "".join(run.err for run in runs)
    assert "note 0.0\n" in server.sent() and "note 4.200\n" in server.sent()


def test_the_projects_rules_stay_when_the_first_message_is_cut(box, server):
    box.config(context_tokens=5000)
    box.commit(files={"AGENTS.md": "Never use tabs.\n", "notes.py": "def note(): pass\n"})
    for n in range(5):
        box.run("run", "-n", "s", stdin="".join(f"note {n}.{m}\n" for m in range(600)))
    assert server.sent().count("note 0.") < 600
    assert "Never use tabs." in server.sent()


def test_what_was_left_out_before_a_clear_has_no_bearing_on_what_follows(box, server, bare):
    bare(context_tokens=4000)
    files = reads(box, 8)
    talk = [Say(f"Thought {n}. " * 200, made.calls) for n, made in enumerate(files)]
    server.script = [*talk, "Done.", files[0], "Done again."]
    terminal = box.terminal("run")
    for line, response in ("read them all", "Cost:"), ("/clear", "Cleared"), ("read one", "Cost:"):
        terminal.expect_exact("> ")
        terminal.sendline(line)
        terminal.expect_exact(response)
    assert "Thought 0." not in server.sent(len(talk))
    assert "300: line of file 0" in server.sent()


def test_the_limit_that_an_overflow_lowered_holds_for_later_requests(box, server, bare):
    files = reads(box, 16)
    server.script = [*files[:8], fail(400, "prompt is too long"), *files[8:], "Done."]
    assert box.run("run", "a task").out == "Done.\n"
    refused, *later = map(size, server.requests[8:])
    assert max(later) < 0.6 * refused  # half, by an estimate that errs upwards
