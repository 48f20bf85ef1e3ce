"""A model server on loopback that follows a script, and answers 400 where a hosted API would."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.wire import WIRES, Say, numbered_calls

KEY = "key-for-tests-0123456789"
OBJECTION = "These facts speak against the work being done"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        server, self.close_connection = self.server, True
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.protocol = next(name for name in WIRES if self.path.endswith(name))
        if server.stands_by and OBJECTION in json.dumps((self.body.get("messages") or self.body["input"])[-1]):
            self.turn, self.thoughts = 1000 + len(server.requests), {}
            self.say(Say(calls=[("done", {"answer": server.last_words, "as_intended": True})]))
            return
        with server.lock:
            server.requests.append(self.body)
            server.headers.append(self.headers)
            self.turn = len(server.requests)
            reply = server.script[min(self.turn, len(server.script)) - 1]
        self.thoughts = server.thoughts.setdefault((self.protocol, self.body["model"]), {})
        try:
            assert self.headers["Content-Type"] == "application/json" and self.body["stream"] is True
            assert "Python-urllib" not in self.headers["User-Agent"]
            WIRES[self.protocol][1](self.body, self.headers, self.thoughts)
        except (AssertionError, KeyError, ValueError) as error:
            server.violations.append(repr(error))
            reply = fail(400, repr(error))
        with suppress(OSError):  # the client may hang up first
            reply(self) if callable(reply) else self.say(reply)

    def events(self, say):
        say = Say(say) if isinstance(say, str) else say
        self.server.last_words = say.text or self.server.last_words
        self.thoughts.update({made[1]: self.turn for made in numbered_calls(say, self.turn) if say.thinks})
        self.thoughts["before", self.turn] = self.body.get("messages")
        events = list(WIRES[self.protocol][0](say, self.turn))
        if size(self.body) > 4000 and self.server.counts_truly:  # a small count would mean that the request was cut
            return json.loads(
                re.sub(
                    r'(prompt_tokens|input_tokens|eval_count)": (100|60)',
                    rf'\1": {size(self.body)}',
                    json.dumps(events),
                )
            )
        return events

    def say(self, say):
        self.stream(self.events(say))

    def begin(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def stream(self, events, end=True):
        self.begin()
        for event in events:
            self.chunk(json.dumps(event).encode() + b"\n" if self.protocol == "api/chat" else frame(event))
        if end:
            self.chunk(b"")

    def whole(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def frame(event):
    return f"data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}\n\n".encode()


def fail(status, message, headers=None, **error):
    body = json.dumps({"error": {"message": message, **error}}).encode()
    return lambda handler: handler.whole(status, body, headers or {})


def stall(text):
    """Stream some text, then only keep-alives, until the server closes."""

    def reply(handler):
        handler.stream(handler.events(text)[: -1 if handler.protocol == "responses" else -3], end=False)
        while not handler.server.closing.wait(0.05):
            handler.chunk(b": still working\n\n")

    return reply


class ModelServer(ThreadingHTTPServer):
    """The script's entries are texts, `Say`s or functions of the handler. The last one repeats."""

    request_queue_size = 64
    counts_truly = True
    stands_by = False  # it overrules objections outside the script, for tests that are about something else
    last_words = "Done."

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.script, self.requests, self.headers, self.violations, self.thoughts = ["ok"], [], [], [], {}
        self.lock, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def env(self, protocol="chat/completions"):
        return {"OCTOMIND_MODEL": "mock:m", "MOCK_API_URL": f"{self.url}/v1/{protocol}", "MOCK_API_KEY": KEY}

    def sent(self, index=-1):
        return json.dumps(self.requests[index], ensure_ascii=False).replace("\\n", "\n")

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
        assert not self.violations


def size(body):
    """A request's tokens, at four characters each."""
    return len(json.dumps(body, ensure_ascii=False)) // 4
