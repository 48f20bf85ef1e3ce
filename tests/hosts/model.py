"""A scripted model for other agents, in three protocols. It calls our `find` once, and then answers."""

import json
import re
from http.server import BaseHTTPRequestHandler

ARGUMENTS = {"task": "the quokka feeding"}
FOUND = "def feed_quokka"  # only `find` can have brought this


def chat(tool):
    call = {"index": 0, "id": "c1", "type": "function", "function": {"name": tool, "arguments": json.dumps(ARGUMENTS)}}
    delta = {"tool_calls": [call]} if tool else {"content": "Done."}
    choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": "tool_calls" if tool else "stop"}
    return [{"id": "r", "choices": [choice]}]


def responses(tool):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    if tool:  # Codex's tools are called from JavaScript
        code = f"text(await tools.mcp__octomind__find({json.dumps(ARGUMENTS)}))"
        item = {"type": "custom_tool_call", "call_id": "c1", "name": "exec", "input": code}
    return [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "r"}},
    ]


def gemini(tool):
    part = {"functionCall": {"name": tool, "args": ARGUMENTS}} if tool else {"text": "Done."}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


class Model(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.requests.append(body)
        offered = re.search(r'"name": ?"((?:mcp_+)?octomind_+find|exec)"', body)
        tool = offered[1] if offered and ARGUMENTS["task"] not in body else ""
        protocol = responses if "/responses" in self.path else chat if "/chat/" in self.path else gemini
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in protocol(tool):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
