"""Gateways, clouds, and what they refuse."""

import pytest

import octomind
from support.server import fail

TOKEN = "k7Qz0pLm3vXs8RtY1bNc"


def test_custom_headers_are_sent_replace_ours_and_are_masked(box, server, protocol, bare):
    headers = f"X-Team: payments-eu\r\n\napi-key: plainwords\nX-Trace: {TOKEN}\nuser-agent: mine"
    server.script = [fail(401, f"payments-eu has no plainwords or {TOKEN}")]
    done = box.run("run", "a task", env={"MOCK_CUSTOM_HEADERS": headers}, code=3)
    assert server.headers[0]["api-key"] == "plainwords"
    assert server.headers[0].get_all("User-Agent") == ["mine"]
    assert f"payments-eu has no {octomind.MASK} or {octomind.MASK}" in done.err


@pytest.mark.parametrize("line", [f"Bearer {TOKEN}", "Two words: a", "X-Team: é", "Content-Length: 1"])
def test_a_malformed_header_is_exit_2(box, server, line):
    done = box.run("run", "a task", env={"MOCK_CUSTOM_HEADERS": f"A: b\n{line}"}, code=2)
    assert "line 2 of MOCK_CUSTOM_HEADERS" in done.err
    assert TOKEN not in done.err


def test_a_rate_limit_inside_a_stream_is_retried_after_the_delay_that_it_names(box, server, bare):
    error = {"type": "too_many_requests", "code": "no_capacity", "message": "Please try again in 0.3s."}
    events = [{"type": "response.failed", "response": {"error": None}}, {"type": "error", "error": error}]
    server.script = [lambda handler: handler.stream(events), "Fine."]
    assert "retry 1 of 2 in 0.3s" in box.run("run", "a task", env=server.env("responses")).err


@pytest.mark.parametrize(
    "words, seconds",
    [
        ("try again in 5.054s", 5.054),
        ("Try again in 1m30s.", 90),
        ("retry after 6 seconds", 6),
        ("retry in 20ms", 0.02),
        ("Please try again in 1h2m3s", 3723),
    ],
)
def test_a_delay_in_words(words, seconds):
    assert octomind.retry_after({}, words) == pytest.approx(seconds)


def test_an_effort_becomes_one_that_the_protocol_has(box, server, bare):
    box.run("run", "--reasoning-effort", "minimal", "a task", env=server.env("messages"))
    assert server.requests[0]["output_config"] == {"effort": "low"}


@pytest.mark.parametrize(
    "protocol, effort, key, words",
    [
        ("messages", "none", "thinking", "thinking.type: disabled is not allowed"),
        ("messages", "max", "output_config", "This model does not support effort level 'max'"),
        ("responses", "none", "reasoning", "Unsupported value: 'reasoning.effort'"),
        ("chat/completions", "max", "reasoning_effort", "Unsupported value: 'reasoning_effort'"),
    ],
)
def test_an_effort_that_the_model_refuses_is_left_out(box, server, bare, protocol, effort, key, words):
    server.script = [fail(400, words), "Fine."]
    box.run("run", "--reasoning-effort", effort, "a task", env=server.env(protocol))
    assert [key in request for request in server.requests] == [True, False]


def test_a_complaint_about_one_tool_does_not_switch_all_off(box, server, bare):
    server.script = [fail(400, "tools.1.input_schema: this tool does not support anyOf at the top level"), "Fine."]
    assert "anyOf" in box.run("run", "a task", code=3).err


def test_a_choice_at_the_top_of_a_tools_schema_is_merged():
    given = {
        "anyOf": [{"properties": {"id": {}}}, {"$ref": "#/$defs/url"}],
        "$defs": {"url": {"properties": {"u": {}}}},
    }
    assert octomind.schema_to_offer(given) == {
        "type": "object",
        "properties": {"id": {}, "u": {}},
        "$defs": given["$defs"],
    }


@pytest.mark.parametrize(
    "text, expected", [("1 row", '1 row\n{"rows": ["Ada"]}'), ('{"rows":["Ada"]}', '{"rows":["Ada"]}')]
)
def test_structured_content_is_kept_beside_a_mere_summary(text, expected):
    result = {"content": [{"type": "text", "text": text}], "structuredContent": {"rows": ["Ada"]}}
    assert octomind.result_text(result) == expected


@pytest.mark.parametrize("limit, written, code", [(3, 3, 4), (3, 16, 4), (100, 130, 0), (100, 16, 0)])
def test_a_response_that_ends_at_its_limit_is_cut_off_though_called_completed(box, server, bare, limit, written, code):
    bare(max_tokens=limit)
    events = [
        {"type": "response.output_text.delta", "delta": "Once upon a"},
        {"type": "response.completed", "response": {"usage": {"output_tokens": written}}},
    ]
    server.script = [lambda handler: handler.stream(events)]
    box.run("run", "a task", env=server.env("responses"), code=code)
