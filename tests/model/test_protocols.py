import json
import time

import pytest

import octomind
from support.server import KEY, frame
from support.wire import Say, call


@pytest.fixture(autouse=True)
def task_goes_straight_to_the_model(bare):
    pass


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def test_an_answer_streams_with_its_usage(box, server, protocol):
    server.script = [answer := "né\u2028là 🙂 " * 3]
    done = box.run("run", stdin=b"bad \xff byte")
    assert done.out == answer + "\n" and "100 in + 10 out tokens" in done.err
    assert "bad \ufffd byte" in server.sent() and not {"temperature", "top_p", "top_k"} & set(server.requests[0])
    assert KEY in server.headers[0]["x-api-key" if protocol == "messages" else "Authorization"]


def test_calls_make_a_round_trip_with_the_thinking_replayed(box, server, protocol):
    box.write("a.txt", "alpha")
    two = Say("Looking.", [("read", {"path": "a.txt"}), ("read", "{not json")], thinks=True)
    server.script = [two, call("search", query="ALPHA"), "Found."]
    assert box.run("run", "a task").out == "Found.\n"
    assert all(words in server.sent() for words in ("1: alpha", "not a valid JSON object", "a.txt:1: alpha"))


@pytest.mark.parametrize("stop, words", [("cut", "cut off"), ("refused", "refused")])
def test_an_unfinished_reply_is_exit_4_and_its_calls_never_run(box, server, protocol, stop, words):
    server.script = [Say("Half", [("edit", {"path": "new.txt", "old": "", "new": "x"})], stop), "Fine."]
    done = box.run("run", "--allow", "edit", "-n", "s", "a task", code=4)
    assert done.out == "Half\n" and words in done.err and not (box.root / "new.txt").exists()
    assert box.run("run", "-r", "s", "go on").out == "Fine.\n"


def test_an_empty_answer_is_no_success(box, server, protocol):
    server.script = [""]
    assert "empty answer" in box.run("run", "a task", code=4).err


def test_max_tokens_has_each_protocols_name(box, server, protocol, bare):
    bare(max_tokens=77)
    box.run("run", "a task")
    assert server.requests[0]["max_output_tokens" if protocol == "responses" else "max_tokens"] == 77


def test_a_session_moves_between_protocols(box, server):
    for number, protocol in enumerate(["messages", "responses", "chat/completions", "messages"]):
        server.script = ["x"] * (2 * number) + [call("search", query="q"), f"answer {number}"]
        box.run("run", "-n", "s", "a task", env=server.env(protocol))
    assert all(f"answer {number}" in server.sent() for number in range(3))
    assert "sig1" in server.sent() and "sig3" not in server.sent()


def test_events_split_anywhere_with_comments_crlf_and_several_data_lines(box, server):
    data = ': hello\r\n\r\nevent: x\r\ndata:{"choices": [{"delta":\r\ndata: {"content": "é"}}]}\r\n\r\n'.encode()

    def reply(handler):
        handler.begin()
        for byte in data + frame(delta("stop")).rstrip():
            handler.chunk(bytes([byte]))
        handler.chunk(b"")

    server.script = [reply]
    done = box.run("run", "a task")
    assert done.out == "é\n" and "(estimated)" in done.err


def test_gemini_calls_without_index_and_with_a_late_signature(box, server):
    signature = {"google": {"thought_signature": "abc"}}
    calls = [{"id": name, "function": {"name": "search", "arguments": '{"query": "q"}'}} for name in "ab"]
    events = [
        delta(tool_calls=calls[:1]),
        delta(tool_calls=[{"extra_content": signature}]),
        delta("stop", tool_calls=calls[1:]),
    ]
    server.script = [lambda handler: handler.stream(events), "done"]
    box.run("run", "a task")
    assert [made.get("extra_content") for made in server.requests[1]["messages"][2]["tool_calls"]] == [signature, None]


def test_openrouter_reasoning_is_joined_and_its_price_shown(box, server):
    parts = [{"text": "a"}, {"text": "b"}, {"signature": "s"}]
    thinking = [delta(reasoning_details=[{"type": "reasoning.text", "index": 0, **part}]) for part in parts]
    price = {"usage": {"prompt_tokens": 5, "completion_tokens": 5, "cost": 0.0123}}
    server.script = [lambda h: h.stream([*thinking, price, *h.events(call("search", query="q"))]), "done"]
    assert "$0.0123" in box.run("run", "a task").err
    assert server.requests[1]["messages"][2]["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}
    ]


def test_deepseek_gets_reasoning_content_even_when_there_was_none(box, server):
    server.script = [Say(calls=[("search", {"query": "q"})]), "done"]
    box.run(
        "run", "-m", "deepseek:m", "a task", env={"DEEPSEEK_API_URL": box.env["MOCK_API_URL"], "DEEPSEEK_API_KEY": KEY}
    )
    assert server.requests[1]["messages"][2]["reasoning_content"] == " "


def test_a_server_that_does_not_stream(box, server):
    body = json.dumps({"choices": [{"message": {"content": "Whole."}, "finish_reason": "stop"}]}).encode()
    server.script = [lambda handler: handler.whole(200, body, {})]
    assert box.run("run", "a task").out == "Whole.\n"


def test_raw_line_breaks_in_arguments_work_and_leave_a_valid_history(box, server, protocol):
    server.script = [Say("Writing.", [("edit", '{"path": "n", "old": "", "new": "a\nb"}')]), "Done."]
    assert box.run("run", "-q", "--allow", "edit", "a task").out == "Done.\n"
    assert (box.root / "n").read_text() == "a\nb"


def test_a_failed_response_is_judged_by_its_error_and_not_by_the_prompt_it_echoes(box, server):
    response = {"instructions": "Mind the credit balance.", "error": {"code": "server_error", "message": "oops"}}
    server.script = [lambda handler: handler.stream([{"type": "response.failed", "response": response}]), "Fine."]
    assert box.run("run", "a task", env=server.env("responses")).out == "Fine.\n"


def test_how_a_chat_stream_may_end(box, server):
    server.script = [
        lambda handler: handler.stream([delta("stop", content="Whole.")], end=False),
        lambda handler: handler.stream([delta(content="Whole?"), "[DONE]"]),
    ]
    assert "Warning" not in box.run("run", "a task").err
    assert "may be cut off" in box.run("run", "a task").err


def test_the_gathered_context_is_marked_for_anthropics_cache(box, server):
    box.run("run", "a task", env=server.env("messages"))
    assert server.requests[0]["messages"][0]["content"][0]["cache_control"] == {"type": "ephemeral"}


def test_the_tool_loop_is_cached_and_the_hits_are_shown(box, server):
    url, usage = server.url + "/v1/", {"usage": {"prompt_tokens_details": {"cached_tokens": 7}}}
    env = {"OPENROUTER_API_URL": url + "chat/completions", "OPENAI_API_URL": url + "responses"}
    env |= {"OPENROUTER_API_KEY": KEY, "OPENAI_API_KEY": KEY}
    assert "10 out tokens (40 cached)" in box.run("run", "a task", env=server.env("messages")).err
    for _ in range(2):
        box.run("run", "-n", "s", "-m", "openai:m", "a task", env=env)
    server.script = [lambda handler: handler.stream([usage, *handler.events("ok")])]
    assert box.events("run", "-m", "openrouter:anthropic/claude", "a task", env=env)[-2]["cached_tokens"] == 7
    direct, first, resumed, routed = server.requests
    assert direct["cache_control"] == routed["cache_control"] == {"type": "ephemeral"}
    assert first["prompt_cache_key"] == resumed["prompt_cache_key"] and "cache_control" not in first


def test_reasoning_effort_of_a_role_a_layer_and_the_command_line(box, server, protocol):
    role = {"name": "developer", "pipeline": "", "workflow": "refine"}
    profile = {"name": "mock:own", "reasoning_effort": "high", "temperature": 1, "max_retries": 1}
    box.config(roles=[role | {"model": profile}], layers=[{"name": "task_refiner", "reasoning_effort": "low"}])
    box.run("run", "a task", env={"OCTOMIND_MODEL": ""})
    box.run("run", "--no-workflow", "--reasoning-effort", "Medium", "a task")
    field = {"messages": "output_config", "responses": "reasoning"}.get(protocol)
    assert [body[field]["effort"] if field else body["reasoning_effort"] for body in server.requests] == [
        "low",
        "high",
        "medium",
    ]
    assert (server.requests[1]["model"], server.requests[1]["temperature"]) == ("own", 1)


def test_ollamas_reasoning_is_replayed_and_mistrals_parts_are_read(box, server):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "Whole."}]
    look = Say(calls=[("search", {"query": "q"})])
    server.script = [
        lambda h: h.stream([delta(reasoning="why"), *h.events(look)]),
        lambda h: h.stream([delta("stop", content=parts)]),
    ]
    assert box.run("run", "a task").out == "Whole.\n" and server.requests[1]["messages"][2]["reasoning"] == "why"


def test_an_answer_is_complete_at_its_finish_event_and_a_body_may_start_blank(box, server):
    def held_open(handler):
        handler.stream([delta("stop", content="Whole.")], end=False)
        handler.server.closing.wait()

    def padded(handler):
        handler.begin()
        for chunk in b"\n \n", json.dumps(delta("stop", content="Whole.")).encode(), b"":
            handler.chunk(chunk)
            time.sleep(0.1)

    server.script = [held_open, padded]
    assert box.run("run", "a task").out == box.run("run", "a task").out == "Whole.\n"


def test_two_calls_with_one_id_each_get_their_own_result(box, server, protocol):
    box.commit(files={"a": "alpha", "b": "beta"})
    two = Say(calls=[("read", {"path": "a"}), ("read", {"path": "b"})])
    server.script = [lambda h: h.stream(json.loads(json.dumps(h.events(two)).replace("call_1_1", "call_1_0"))), "done"]
    box.run("run", "a task")
    assert server.sent().index("1: alpha") < server.sent().index("1: beta") and server.sent().count('"call_1_0') == 2


def piece(index=None, id=None, name=None, arguments=""):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    "pieces, calls",
    [
        ([piece(0, "x", "a", "{"), piece(1, "y", "b", "{"), piece(0, arguments="}"), piece(1, arguments="}")], "ab"),
        ([piece(0, "x", "a", "{}"), piece(0, "y", "b", "{"), piece(0, arguments="}")], "ab"),
        ([piece(name="a", arguments="{"), piece(arguments="}"), piece(name="b", arguments="{}")], "ab"),
        ([piece(0, name="a", arguments="{}"), piece(0, name="b", arguments="{}")], "ab"),
        ([piece(0, name="a", arguments="{}"), piece(0, name="a"), piece(0, arguments="{}")], "aa"),
        ([piece(0, "x", "a", "{}"), piece(0, "x", "b", "{}")], "ab"),
        ([piece(0, "x", "a", "{"), piece(0, "x", "a", "}"), piece(0, "x", "a")], "a"),
    ],
    ids=["interleaved", "one index", "no index", "one index, no ids", "name first", "one id", "all repeated"],
)
def test_which_call_a_streamed_piece_belongs_to(pieces, calls):
    reply = octomind.ChatCompletions()
    for own in pieces:
        reply.feed(delta(tool_calls=[own]))
    reply.finish()
    assert [(made.name, made.arguments) for made in reply.calls] == [(name, "{}") for name in calls]


def test_calls_that_a_server_numbered_afresh_get_unique_ids_for_another(box, server, bare):
    def first_call(handler):
        handler.turn = 1
        handler.say(Say(calls=[("search", {"query": "a"})]))

    server.script = [first_call, first_call, "Done."]
    box.run("run", "-n", "s", "a task")
    assert server.sent().count('"id": "call_1_0"') == 2
    assert box.run("run", "-r", "s", "go on", env=server.env("messages")).out == "Done.\n"
