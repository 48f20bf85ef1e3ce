"""A Chat Completions endpoint on loopback, behind which someone plays the model from a shell.

    relay.py serve PORT       serve http://127.0.0.1:PORT/v1/chat/completions; 0 picks a free port
    relay.py next PORT        wait for a request, and print what is new in it; with --full, all of it
    relay.py reply PORT ID    answer that request with stdin, then do as `next` does
    relay.py end PORT         say that the run is over: `next` prints ALL DONE, and the server stops

A reply is text, then any number of tool calls. Nothing in it is escaped:

    The limit is off by one.
    @call edit
    @path shop.py
    @old
        if count > limit:
    @new
        if count >= limit:
    @call shell
    @command pytest -q

A value is the rest of its `@name` line, or else the lines below it without the last line break. It is JSON unless the
tool's schema says that it is a string. Below a bare `@name`, a line such as `@property` is part of the value: only
`@call` and the tool's own parameters end it. To start a line of a value with one of those, double the `@`.

A token is four characters of the tools' schemas and the messages. The cached ones are the prefix that a request shares
with the one before it in its conversation.
"""

import argparse
import itertools
import json
import os
import re
import sys
import threading
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CHARACTERS_PER_TOKEN = 4
HEARTBEAT_SECONDS = 1
MARKER = re.compile(r"@([\w-]+)(?:[ \t]+(.*))?")
JSON_TYPES = {"integer": [int], "number": [int, float], "boolean": [bool], "array": [list], "object": [dict]}


class Refused(Exception):
    """The player's mistake, of which the client hears nothing."""


# Reading a reply


class Call:
    """A tool call, read line by line."""

    def __init__(self, name, schemas):
        if name not in schemas:
            raise Refused(f"there is no tool {name!r}; the tools are: {', '.join(schemas) or 'none'}")
        self.name = name
        self.parameters = schemas[name].get("properties", {})
        self.required = schemas[name].get("required", [])
        self.values = {}
        self.open_block = None

    def feed(self, line):
        marker = MARKER.fullmatch(line)
        if marker and marker[1] in self.parameters:
            self.start_value(marker[1], marker[2])
        elif self.open_block is not None:
            self.open_block.append(self.unescaped(line))
        elif line.strip():
            known = ", ".join(f"@{name}" for name in self.parameters)
            raise Refused(f"{line!r} is none of {self.name}'s {known}; a value of several lines starts below its @name")

    def start_value(self, name, rest):
        if name in self.values:
            raise Refused(f"@{name} comes twice in one call of {self.name}; each call starts with @call")
        self.values[name] = [rest] if rest else []
        self.open_block = None if rest else self.values[name]

    def unescaped(self, line):
        marker = MARKER.fullmatch(line[1:])
        is_doubled = line.startswith("@") and marker and marker[1] in ("call", *self.parameters)
        return line[1:] if is_doubled else line

    def as_function(self):
        missing = [f"@{name}" for name in self.required if name not in self.values]
        if missing:
            raise Refused(f"{self.name} needs {' and '.join(missing)}")
        arguments = {name: typed(name, "\n".join(lines), self.parameters[name]) for name, lines in self.values.items()}
        return {"name": self.name, "arguments": json.dumps(arguments, ensure_ascii=False)}


def typed(name, text, schema):
    kinds = schema.get("type", "string")
    kinds = kinds if isinstance(kinds, list) else [kinds]
    if "string" in kinds:
        return text
    with suppress(ValueError):
        value = json.loads(text)
        if any(type(value) in JSON_TYPES.get(kind, ()) for kind in kinds):
            return value
    raise Refused(f"@{name} must be a JSON {' or '.join(kinds)}, not {text!r}")


def parse_reply(reply, tools, request_id):
    """The assistant's message that a player's reply stands for."""
    if not reply.strip():
        raise Refused("the reply is empty")
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    text, calls = [], []
    for line in reply.removesuffix("\n").split("\n"):
        marker = MARKER.fullmatch(line)
        if marker and marker[1] == "call":
            calls.append(Call((marker[2] or "").strip(), schemas))
        elif calls:
            calls[-1].feed(line)
        elif looks_like_a_call(line, schemas):  # as text, it would end the task
            raise Refused(f"{line!r} is outside a call; start one with `@call TOOL` at the very start of a line")
        else:
            text.append(line)
    tool_calls = [
        {"index": index, "id": f"call_{request_id}_{index}", "type": "function", "function": call.as_function()}
        for index, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": "\n".join(text).strip(), "tool_calls": tool_calls}


def looks_like_a_call(line, schemas):
    marker = MARKER.fullmatch(line.strip())
    parameters = [name for schema in schemas.values() for name in schema.get("properties", {})]
    return marker and marker[1] in ("call", *schemas, *parameters)


# Counting and showing a request


def text_of(message):
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part.get("text", "") for part in content)
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [f"{function['name']} {function['arguments']}" for function in functions]
    return "\n".join(filter(None, [content, *calls]))


def tokens(text):
    return len(text) // CHARACTERS_PER_TOKEN


def fingerprint(reply):
    """What tells a reply from others when it comes back in a later request."""
    calls = reply.get("tool_calls")
    return calls[0]["id"] if calls else text_of(reply).strip()


class Request:
    def __init__(self, number, body, answered):
        self.id = number
        self.tools = body.get("tools", [])
        self.messages = body["messages"]
        replies = [message for message in self.messages if message["role"] == "assistant"]
        self.last_reply = replies[-1] if replies else None
        self.previous = answered.get(fingerprint(self.last_reply)) if replies else None
        self.reply = None
        self.is_answered = threading.Event()

    def prompt(self):
        turns = [f"{message['role']}: {text_of(message)}\n" for message in self.messages]
        return json.dumps(self.tools, ensure_ascii=False) + "".join(turns)

    def usage(self):
        prompt = self.prompt()
        cached = os.path.commonprefix([prompt, self.previous.prompt() if self.previous else ""])
        return {
            "prompt_tokens": tokens(prompt),
            "prompt_tokens_details": {"cached_tokens": tokens(cached)},
            "completion_tokens": tokens(text_of(self.reply)),
        }

    def sections(self):
        """Titles and texts of the whole request."""
        schemas = [json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools]
        return [("tools", "\n".join(schemas) or "(none)"), *map(self.section, self.messages)]

    def section(self, message):
        calls = (call for other in self.messages for call in other.get("tool_calls", ()))
        answered = next((call for call in calls if call["id"] == message.get("tool_call_id")), None)
        title = f"result of {answered['function']['name']} ({answered['id']})" if answered else message["role"]
        return title, text_of(message)

    def new_sections(self):
        """What a player who saw the previous request, and wrote its reply, has yet to see."""
        earlier = self.previous.messages
        unseen = [message for message in self.messages if message not in earlier and message is not self.last_reply]
        if self.tools != self.previous.tools:
            yield self.sections()[0]
        if self.messages[: len(earlier)] == earlier:
            yield from map(self.section, self.messages[len(earlier) + 1 :])
        else:
            yield "note", "Earlier messages were changed or dropped. These are the changed ones and the new ones."
            yield from map(self.section, unseen)

    def show(self, sections):
        kind = "the conversation goes on" if self.previous else "a NEW conversation"
        parts = [f"######## {title}\n{text}\n" for title, text in sections]
        return f"REQUEST {self.id}: {kind}\n{''.join(parts)}######## end of request {self.id}\n"


# The server


class Relay(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", port), Handler)
        self.changed = threading.Condition()
        self.numbers = itertools.count(1)
        self.waiting = {}
        self.answered = {}
        self.seen_preambles = set()
        self.has_ended = False

    def submit(self, body):
        with self.changed:
            request = Request(next(self.numbers), body, self.answered)
            self.waiting[request.id] = request
            self.changed.notify_all()
        return request

    def withdraw(self, request):
        with self.changed:
            self.waiting.pop(request.id, None)

    def end(self):
        with self.changed:
            self.has_ended = True
            self.changed.notify_all()

    def show_next(self, full):
        """The oldest request that waits, or None once the run has ended."""
        with self.changed:
            self.changed.wait_for(lambda: self.waiting or self.has_ended)
            if self.has_ended:
                return None
            request = self.waiting[min(self.waiting)]
            return request.show(request.sections() if full else self.news(request))

    def news(self, request):
        if request.previous:
            return request.new_sections()
        sections = request.sections()
        return [(title, "same as before" if (title, text) in self.seen_preambles else text) for title, text in sections]

    def answer(self, number, reply):
        with self.changed:
            request = self.waiting.get(number)
            if not request:
                raise Refused(f"request {number} is not waiting; `next` shows the one that is")
            request.reply = parse_reply(reply, request.tools, number)
            self.seen_preambles.update(section for section in request.sections() if section[0] in ("tools", "system"))
            self.answered[fingerprint(request.reply)] = request
            del self.waiting[number]
        request.is_answered.set()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        routes = {"/v1/chat/completions": self.complete, "/next": self.show, "/reply": self.reply, "/end": self.end}
        with suppress(OSError):  # either side may hang up
            try:
                routes.get(self.path, self.refuse_path)(body)
            except Refused as error:
                self.send_text(400, f"REFUSED, and not counted: {error}\n")

    def refuse_path(self, _):
        raise Refused("the endpoint is /v1/chat/completions")

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.end_headers()

    def send_text(self, status, text):
        self.begin(status, "text/plain")
        self.wfile.write(text.encode(errors="replace"))

    def send_event(self, **event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def complete(self, body):
        if not body.get("stream"):
            raise Refused("the relay only streams")
        self.begin(200, "text/event-stream")
        request = self.server.submit(body)
        try:
            # Empty events keep a client from timing out on a slow player, and reveal a client that has left.
            while not request.is_answered.wait(HEARTBEAT_SECONDS):
                self.send_event(choices=[])
        finally:
            self.server.withdraw(request)
        finish = "tool_calls" if request.reply["tool_calls"] else "stop"
        self.send_event(choices=[{"index": 0, "delta": request.reply, "finish_reason": finish}])
        self.send_event(choices=[], usage=request.usage())
        self.wfile.write(b"data: [DONE]\n\n")

    def show(self, body):
        shown = self.server.show_next(body["full"])
        self.send_text(200, shown or "ALL DONE\n")
        if not shown:
            self.server.shutdown()

    def reply(self, body):
        self.server.answer(body["id"], body["text"])
        self.show({"full": False})

    def end(self, _):
        self.send_text(200, "")
        self.server.end()


# The command line


def serve(port):
    with Relay(port) as relay:
        print(f"http://127.0.0.1:{relay.server_port}/v1/chat/completions", flush=True)
        relay.serve_forever(0.05)


def ask(port, action, **body):
    connection = HTTPConnection("127.0.0.1", port)
    try:
        connection.request("POST", f"/{action}", json.dumps(body))
        response = connection.getresponse()
        text = response.read().decode()
    except OSError as error:
        sys.exit(f"no relay answers on port {port} ({error}); it stops once it has told of the run's end")
    if response.status != 200:
        sys.exit(text.strip())
    print(text, end="")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["serve", "next", "reply", "end"])
    parser.add_argument("port", type=int)
    parser.add_argument("id", type=int, nargs="?")
    parser.add_argument("--full", action="store_true", help="for `next`: the whole request, for a new player")
    options = parser.parse_args()
    if options.action == "serve":
        serve(options.port)
    elif options.action != "reply":
        ask(options.port, options.action, full=options.full)
    elif options.id is None:
        parser.error("reply needs the request's ID")
    else:
        ask(options.port, "reply", id=options.id, text=sys.stdin.read())


if __name__ == "__main__":
    main()
