"""Where single providers differ from their protocol."""

import json
import sys
import time

import pytest

import octomind
from support.sandbox import PRODUCT
from support.server import KEY, fail, frame
from support.wire import Say, call


@pytest.fixture(autouse=True)
def task_goes_straight_to_the_model(bare):
    pass


def test_ollama_is_asked_through_its_own_api_for_a_window_that_fits(box, server, bare):
    bare({"temperature": 0.2, "reasoning_effort": "none"}, max_tokens=50)
    box.write("a.txt", "alpha")
    server.script = [call("read", path="a.txt"), "Found."]
    done = box.run("run", "-m", "ollama:m", "many words " * 9000, env={"OLLAMA_HOST": server.url})
    assert done.out == "Found.\n"
    assert server.requests[1]["options"] == {"temperature": 0.2, "num_predict": 50, "num_ctx": 32768}
    assert server.requests[1]["think"] is False and server.requests[1]["messages"][2]["thinking"] == "thought 1"


@pytest.mark.parametrize("settings, window", [({"context_tokens": 24000}, 32768), ({"max_tokens": 30000}, 65536)])
def test_ollamas_window_follows_both_settings_and_never_shrinks(box, server, bare, settings, window):
    bare(**settings)
    for n in range(6):
        box.write(f"{n}.txt", f"words of file {n}\n" * 1100)
    server.script = [*(call("read", path=f"{n}.txt") for n in range(6)), "Found."]
    box.run("run", "-m", "ollama:m", "a task", env={"OLLAMA_HOST": server.url})
    windows = [request["options"]["num_ctx"] for request in server.requests]
    assert windows == sorted(windows) and windows[-1] >= window and windows[0] > settings.get("max_tokens", 0)
    assert "max_tokens" in settings or windows[-1] == window
    assert server.requests[1]["messages"][-1]["tool_name"] == "read"


def test_ollama_is_asked_again_if_its_parser_fails_in_the_stream_and_its_cached_tokens_count(box, server):
    def cached(handler):
        *events, last = handler.events("Fine.")
        handler.stream([*events, last | {"prompt_eval_cached_count": 70}])

    server.script = [lambda handler: handler.stream([{"error": "error parsing tool call: invalid character"}]), cached]
    events = box.events("run", "-m", "ollama:m", "a task", env={"OLLAMA_HOST": server.url})
    assert events[-1]["text"] == "Fine."
    assert [event["cached_tokens"] for event in events if event["type"] == "usage"][-1] == 70


@pytest.mark.parametrize("is_own_key, cost", [(True, 1.25), (False, 0.25)])
def test_with_the_users_own_key_openrouters_cost_includes_the_providers(box, server, is_own_key, cost):
    usage = {"prompt_tokens": 100, "completion_tokens": 1, "cost": 0.25, "is_byok": is_own_key}
    usage["cost_details"] = {"upstream_inference_cost": 1}
    server.script = [lambda handler: handler.stream([*handler.events("Fine.")[:-2], {"usage": usage}, "[DONE]"])]
    assert [event["cost"] for event in box.events("run", "a task") if event["type"] == "usage"] == [cost]


def test_ollamas_own_api_is_used_where_a_url_names_its_chat_completions(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:11434/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert octomind.find_endpoint("openai:m").url == "http://localhost:11434/api/chat"


def test_a_count_far_below_what_was_sent_is_an_overflow(box, server, protocol):
    server.counts_truly = False
    assert "read only 100 tokens" in box.run("run", "many words " * 4000, code=3).err


def test_text_that_takes_few_tokens_is_no_overflow(box, server):
    usage = {"prompt_tokens": 3000, "completion_tokens": 1}
    server.script = [lambda handler: handler.stream([*handler.events("Fine.")[:-2], {"usage": usage}, "[DONE]"])]
    box.run("run", stdin=(" " * 60 + "x\n") * 1000)


def test_commentary_is_no_part_of_the_answer(box, server):
    def reply(handler):
        events = []
        for phase, text in ("commentary", "Let me see."), ("final_answer", '{"a": 1}'):
            item = {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}
            events += [{"type": "response.output_text.delta", "delta": text}]
            events += [{"type": "response.output_item.done", "item": item}]
        handler.stream([*events, {"type": "response.completed", "response": {}}])

    server.script = [reply]
    for _ in range(2):
        assert box.run("run", "-n", "s", "a task", env=server.env("responses")).out == '{"a": 1}\n'
    assert '"phase": "commentary"' in server.sent()


def test_thinking_that_misses_its_earlier_content_is_dropped(box, server):
    words = "messages.1.content.0: the thinking block's earlier content is missing from this request"
    server.script = [call("search", query="a"), fail(400, words), "Fine."]
    box.run("run", "a task", env=server.env("messages"))
    assert "thought 1" not in server.sent()


def test_anthropic_gets_a_schema_without_bounds_and_we_still_check_them(box, server):
    tags = {"type": "array", "maxItems": 1, "items": {"type": "string", "maxLength": 9}}
    box.write("s.json", json.dumps({"type": "object", "properties": {"maxItems": tags}}))
    server.script = ['{"maxItems": ["a", "b"]}', '{"maxItems": ["a"]}']
    assert box.run("run", "--schema", "s.json", "a task", env=server.env("messages")).out == '{"maxItems": ["a"]}\n'
    properties = {"maxItems": {"type": "array", "items": {"type": "string"}}}
    sent = server.requests[0]["output_config"]["format"]["schema"]
    assert sent == {"type": "object", "properties": properties, "additionalProperties": False}


def test_a_refusals_reason_is_told(box, server):
    def refuse(handler):
        events = handler.events(Say(stop="refused"))
        events[-2]["delta"]["stop_details"] = {"category": "cyber", "explanation": "It asks for malware"}
        handler.stream(events)

    server.script = [refuse]
    assert "It asks for malware" in box.run("run", "a task", env=server.env("messages"), code=4).err


@pytest.mark.parametrize("pings, code", [(15, 0), (10_000, 3)])
def test_pings_are_signs_of_life_up_to_a_bound(box, server, pings, code):
    def reply(handler):
        handler.begin()
        for _ in range(pings):
            handler.chunk(frame({"type": "ping"}))
            time.sleep(0.1)
        handler.chunk(b"".join(map(frame, handler.events("Fine."))))

    server.script = [reply]
    box.command = [sys.executable, "-c", "import octomind as o; o.LONGEST_SILENCE = 1; exit(o.main())"]
    box.run("run", "a task", env=server.env("messages") | {"PYTHONPATH": str(PRODUCT.parent)}, code=code)


@pytest.mark.parametrize("words", ["", "Let me look. "])
def test_a_call_that_gemini_botched_is_asked_for_again(box, server, words):
    choice = {"delta": {"content": words}, "finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"}
    server.script = [lambda handler: handler.stream([{"choices": [choice]}, "[DONE]"]), "Fine."]
    assert box.run("run", "a task").out == "Fine.\n"


def test_geminis_thinking_is_counted(box, server):
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 400}
    server.script = [lambda handler: handler.stream([*handler.events("Fine.")[:-2], {"usage": usage}, "[DONE]"])]
    assert "100 in + 300 out" in box.run("run", "a task").err


def test_a_refused_thinking_level_is_dropped(box, server):
    server.script = [fail(400, "Thinking level MINIMAL is not supported for this model."), "Fine."]
    box.run("run", "--reasoning-effort", "minimal", "a task")
    assert "reasoning_effort" not in server.requests[1]


@pytest.mark.parametrize("model, keeps", [("deepseek/v4", True), ("anthropic/claude", False)])
def test_openrouter_has_max_and_only_claude_loses_its_reasoning_to_a_compaction(box, server, bare, model, keeps):
    bare(context_tokens=3000)
    box.write("a.txt", "some words here\n" * 400)
    details = {"choices": [{"delta": {"reasoning_details": [{"type": "reasoning.text", "text": "hm"}]}}]}
    read = Say(calls=[("read", {"path": "a.txt"})])
    server.script = [lambda handler: handler.stream([details, *handler.events(read)])] * 2 + ["Fine."]
    env = {"OPENROUTER_API_URL": box.env["MOCK_API_URL"], "OPENROUTER_API_KEY": KEY}
    assert (
        "Compacted" in box.run("run", "-m", f"openrouter:{model}", "--reasoning-effort", "max", "a task", env=env).err
    )
    assert server.requests[0]["reasoning"] == {"effort": "max"}
    assert ("reasoning_details" in server.sent()) == keeps


def test_a_session_that_stopped_after_a_result_resumes_where_roles_must_alternate(box, server):
    server.script = [call("search", query="a"), "Fine."]
    box.run("run", "-n", "s", "--max-turns", "1", "a task", code=4)
    box.run("run", "-r", "s", "go on")
    assert [message["role"] for message in server.requests[-1]["messages"][-3:]] == ["tool", "assistant", "user"]


@pytest.mark.parametrize("effort, code", [("hgih", 2), ("HIGH", 0), ("deepest", 0)])
def test_a_slip_in_the_effort_is_an_error_and_a_new_level_is_not(box, bare, effort, code):
    bare({"reasoning_effort": effort})
    box.run("check", code=code)


def test_ollama_gets_the_schema_as_its_format(box, server, bare):
    bare({"tools": False, "schema": {"type": "object"}})
    server.script = ["{}"]
    box.run("run", "-m", "ollama:m", "a task", env={"OLLAMA_HOST": server.url})
    assert server.requests[0]["format"] == {"type": "object"}


def test_the_limit_of_a_reply_is_sent_under_the_name_that_the_server_wants(box, server, bare):
    bare(max_tokens=50)
    server.script = [fail(400, "Use 'max_completion_tokens' instead."), "Fine."]
    box.run("run", "a task")
    assert server.requests[1]["max_completion_tokens"] == 50 and "max_tokens" not in server.requests[1]
