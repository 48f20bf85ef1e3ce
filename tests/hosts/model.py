"""A scripted model for other agents, in three protocols. It calls one tool, and then answers."""

import json
import re
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

ARGUMENTS = {"task": "the quokka feeding"}
FOUND = "def feed_quokka"  # only `find` can have brought this
ANSWER = "Done."


class Call(NamedTuple):
    name: str
    arguments: object  # for Codex, whose tools are called from JavaScript, this is the code


def call_find(body):
    """Call our `find`, under the name that the host has given it."""
    offered = re.search(r'"name": ?"((?:mcp_+)?octomind_+find|exec)"', body)
    if not offered or ARGUMENTS["task"] in body:
        return None
    code = f"text(await tools.mcp__octomind__find({json.dumps(ARGUMENTS)}))"
    return Call(offered[1], code if offered[1] == "exec" else ARGUMENTS)


def chat(tool):
    delta = {"content": ANSWER}
    if tool:
        function = {"name": tool.name, "arguments": json.dumps(tool.arguments)}
        delta = {"tool_calls": [{"index": 0, "id": "c1", "type": "function", "function": function}]}
    choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": "tool_calls" if tool else "stop"}
    return [{"id": "r", "choices": [choice]}]


def responses(tool):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}
    if tool:
        item = {"type": "custom_tool_call", "call_id": "c1", "name": tool.name, "input": tool.arguments}
    return [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "r"}},
    ]


def gemini(tool):
    part = {"functionCall": {"name": tool.name, "args": tool.arguments}} if tool else {"text": ANSWER}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


class Model(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.requests.append(body)
        tool = self.server.choose_call(body)
        protocol = responses if "/responses" in self.path else chat if "/chat/" in self.path else gemini
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in protocol(tool):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
