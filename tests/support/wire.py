"""Replies as each provider streams them, and the requests that each hosted API refuses."""

import json
import re
from typing import NamedTuple


class Say(NamedTuple):
    text: str = ""
    calls: tuple = ()  # (name, arguments) pairs; arguments are a dict or raw text
    stop: str = "done"  # or "cut", "refused"
    thinks: bool = False


def call(tool, /, **arguments):
    return Say(calls=[(tool, arguments)], thinks=True)


def together(*replies, text=""):
    """The calls of several replies, in one."""
    return Say(text, [made for reply in replies for made in reply.calls], thinks=True)


def pieces(text):
    return [text[at : at + 7] for at in range(0, len(text), 7)]


def numbered_calls(say, turn):
    for index, (name, arguments) in enumerate(say.calls):
        yield index, f"call_{turn}_{index}", name, arguments if isinstance(arguments, str) else json.dumps(arguments)


def chat_events(say, turn):
    def chunk(finish=None, **delta):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk(role="assistant", content=None)
    if say.thinks:
        yield from (chunk(reasoning_content=piece) for piece in pieces(f"thought {turn}"))
    yield from (chunk(content=piece) for piece in pieces(say.text))
    for index, call_id, name, arguments in numbered_calls(say, turn):
        yield chunk(tool_calls=[{"index": index, "id": call_id, "function": {"name": name, "arguments": ""}}])
        yield from (chunk(tool_calls=[{"index": index, "function": {"arguments": p}}]) for p in pieces(arguments))
    yield chunk({"done": "tool_calls" if say.calls else "stop", "cut": "length", "refused": "content_filter"}[say.stop])
    yield {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
    yield "[DONE]"


def messages_events(say, turn):
    blocks = []
    if say.thinks:
        deltas = [("thinking_delta", "thinking", f"thought {turn}"), ("signature_delta", "signature", f"sig{turn}")]
        blocks.append(({"type": "thinking", "thinking": ""}, deltas))
    blocks.append(({"type": "text", "text": ""}, [("text_delta", "text", piece) for piece in pieces(say.text)]))
    for _, call_id, name, arguments in numbered_calls(say, turn):
        deltas = [("input_json_delta", "partial_json", piece) for piece in pieces(arguments)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
    usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 1}
    yield from ({"type": "message_start", "message": {"usage": usage}}, {"type": "ping"}, {"type": "not_invented_yet"})
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for kind, field, value in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, field: value}}
        yield {"type": "content_block_stop", "index": index}
    stop = {"done": "tool_use" if say.calls else "end_turn", "cut": "max_tokens", "refused": "refusal"}[say.stop]
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": stop},
        "usage": {"output_tokens": 10, "input_tokens": None},
    }
    yield {"type": "message_stop"}


def responses_events(say, turn):
    items = []
    if say.thinks:
        items.append({"type": "reasoning", "id": f"rs_{turn}", "summary": [], "encrypted_content": f"sig{turn}"})
    if say.text:
        items.append({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": say.text}]})
    for _, call_id, name, arguments in numbered_calls(say, turn):
        items.append(
            {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name, "arguments": arguments}
        )
    yield {"type": "response.created", "response": {"error": None}}
    yield from ({"type": "response.output_text.delta", "delta": piece} for piece in pieces(say.text))
    yield from ({"type": "response.output_item.done", "item": item} for item in items)
    reason = {"cut": "max_output_tokens", "refused": "content_filter"}.get(say.stop)
    response = {
        "usage": {"input_tokens": 100, "output_tokens": 10},
        "incomplete_details": reason and {"reason": reason},
    }
    yield {"type": "response.incomplete" if reason else "response.completed", "response": response}


def ollama_events(say, turn):
    def chunk(**message):
        return {"message": {"role": "assistant", "content": "", **message}, "done": False}

    if say.thinks:
        yield chunk(thinking=f"thought {turn}")
    yield from (chunk(content=piece) for piece in pieces(say.text))
    for index, call_id, name, arguments in numbered_calls(say, turn):
        function = {"index": index, "name": name, "arguments": json.loads(arguments)}
        yield chunk(tool_calls=[{"id": call_id, "function": function}])
    yield chunk() | {"done": True, "done_reason": "stop", "prompt_eval_count": 100, "eval_count": 10}


def check_ollama(body, headers, thoughts):
    assert body["truncate"] is body["shift"] is False and body["options"]["num_ctx"] > len(str(body)) / 4
    for message in body["messages"]:
        assert isinstance(message["content"], str)
        assert all(isinstance(made["function"]["arguments"], dict) for made in message.get("tool_calls", ()))


def check_chat(body, headers, thoughts):
    waiting = []
    for message in body["messages"]:
        if message["role"] == "tool":
            assert message["tool_call_id"] in waiting, "a result without a call"
            waiting.remove(message["tool_call_id"])
            continue
        assert not waiting, "a call without a result"
        assert message["content"] or message.get("tool_calls"), "an empty message"
        for made in message.get("tool_calls", ()):
            json.loads(made["function"]["arguments"])
            waiting.append(made["id"])
            turn = thoughts.get(made["id"])
            assert not turn or message.get("reasoning_content") == f"thought {turn}", "reasoning is not replayed"
    assert not waiting, "a call without a result"
    roles = " ".join(message["role"] for message in body["messages"])
    assert not re.search("(tool|user) user", roles), "Mistral's older rule: roles must alternate"
    assert body.get("tools") != [], "an empty list of tools"


def check_messages(body, headers, thoughts):
    assert headers["anthropic-version"] and body["max_tokens"] > 0
    assert all("input_schema" in tool for tool in body.get("tools", ()))
    assert body["messages"][-1]["role"] == "user", "a trailing assistant message"
    ids = [block["id"] for turn in body["messages"] for block in turn["content"] if block["type"] == "tool_use"]
    assert len(ids) == len(set(ids)), "tool_use ids must be unique"
    waiting = []
    for number, message in enumerate(body["messages"]):
        blocks = message["content"]
        assert message["role"] == ("user", "assistant")[number % 2], "roles do not alternate"
        assert blocks and all(block["text"].strip() for block in blocks if block["type"] == "text"), "an empty block"
        assert [block.get("tool_use_id") for block in blocks[: len(waiting)]] == waiting, "results must come first"
        uses = [block for block in blocks if block["type"] == "tool_use"]
        assert all(isinstance(use["input"], dict) and re.fullmatch(r"[\w-]+", use["id"]) for use in uses)
        waiting = [use["id"] for use in uses]
        if turn := waiting and thoughts.get(waiting[0]):
            # Thinking is bound to the messages before it: void once they change. All may go, but none in between.
            if thoughts["before", turn] != body["messages"][:number]:
                assert blocks[0]["type"] != "thinking", "thinking is replayed after a change"
            elif blocks[0]["type"] == "thinking" or "'type': 'thinking'" in str(body["messages"][:number]):
                assert blocks[0] == {"type": "thinking", "thinking": f"thought {turn}", "signature": f"sig{turn}"}


def check_responses(body, headers, thoughts):
    assert not {"messages", "max_tokens", "stream_options"} & set(body)
    assert all(tool["type"] == "function" and tool["name"] for tool in body.get("tools", ()))
    ids = {
        kind: [i["call_id"] for i in body["input"] if i.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    }
    assert ids["function_call"] == ids["function_call_output"], "calls and outputs do not pair up"
    replayed = [item["encrypted_content"] for item in body["input"] if item.get("type") == "reasoning"]
    bound = [item["call_id"] for item in body["input"] if item.get("id", "").startswith("fc_")]
    assert all(f"sig{thoughts[made]}" in replayed for made in bound if made in thoughts), "a call lacks its reasoning"


PROTOCOLS = {
    "chat/completions": (chat_events, check_chat),
    "messages": (messages_events, check_messages),
    "responses": (responses_events, check_responses),
}


WIRES = PROTOCOLS | {"api/chat": (ollama_events, check_ollama)}
