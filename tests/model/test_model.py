"""Endpoints, retries and failures, on both transports."""

import select
import socket
import ssl
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

import octomind
from support.sandbox import PRODUCT, memory_cap
from support.server import KEY, ModelServer, fail, frame, stall

SOON = {"retry-after-ms": "10"}


@pytest.fixture(params=["urllib", "requests"], autouse=True)
def transport(request, box, bare):
    box.env["OCTOMIND_HTTP"] = request.param


def page(status):
    body = b"<!DOCTYPE html><html><title>Sign in to the proxy</title></html>"
    return lambda handler: handler.whole(status, body, {"Content-Type": "text/html", **SOON})


@pytest.mark.parametrize(
    "reply, words, attempts",
    [
        (fail(401, f"Incorrect key {KEY}"), "check MOCK_API_KEY", 1),
        (fail(404, "no such model"), "model's name", 1),
        (fail(429, "over", SOON, type="insufficient_quota"), "quota or credit is spent", 1),
        (fail(429, "over", SOON, details={"error_code": "enforced_spend_limit_reached"}), "spent", 1),
        (fail(429, "slow down", {"Retry-After": "3600"}), "3,600s", 1),
        (fail(429, "slow down", {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), "too long", 1),
        (fail(400, "too long", code="context_length_exceeded"), "too large for this model", 1),
        (fail(500, "boom", {"x-should-retry": "false"}), "HTTP 500: boom", 1),
        (fail(529, "Overloaded", SOON), "retry 2 of 2", 3),
        (fail(200, "no credit left", code=402), "inside HTTP 200: no credit left", 1),
        (lambda handler: handler.whole(400, b'[{"error": {"message": "in a list"}}]', {}), "400: in a list", 1),
        (page(200), "HTML page, not the API (Sign in to the proxy)", 1),
        (page(502), "HTML page", 3),
    ],
)
def test_each_failure_has_its_message_and_its_number_of_attempts(box, server, reply, words, attempts):
    server.script = [reply]
    done = box.run("run", "a task", code=3)
    assert words in done.err and len(server.requests) == attempts
    assert KEY not in done.err + box.sessions()[0].read_text()


def test_a_passing_failure_is_retried_and_the_wait_shown(box, server):
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}
    server.script = [fail(429, "slow", {"Retry-After": "0.3"}), lambda handler: handler.stream([overloaded]), "Fine."]
    done = box.run("run", "a task")
    assert done.out == "Fine.\n" and "retry 1 of 2 in 0.3s" in done.err


@pytest.mark.parametrize("ending", ["clean", "torn", "half an event", "error"])
def test_a_stream_that_ends_early_fails_and_is_not_replayed(box, server, protocol, ending):
    def reply(handler):
        events = handler.events("Partial")
        shown = next(at for at, event in enumerate(events) if "Partial" in str(event)) + 1
        extra = [{"error": {"message": "it broke", "code": 502}}] if ending == "error" else []
        handler.stream(events[:shown] + extra, end=False)
        if ending == "half an event":
            handler.chunk(frame(events[shown])[:20])
        if ending != "torn":
            handler.chunk(b"")

    server.script = [reply]
    done = box.run("run", "a task", code=3)
    assert done.out == "Partial\n" and ("it broke" if ending == "error" else "ended early") in done.err
    assert len(server.requests) == 1 and "out tokens (estimated)" in done.err


def test_keep_alives_do_not_defeat_the_deadline(box, server, bare):
    bare(request_timeout_seconds=2)
    server.script = [stall("So far")]
    done = box.run("run", "a task", code=3)
    assert done.out == "So far\n" and "request_timeout_seconds" in done.err


@pytest.mark.parametrize(
    "piece", [b"x" * 500_000, frame({"choices": [{"delta": {"content": "x" * 500_000}}]})], ids=["line", "text"]
)
def test_an_endless_reply_is_refused(box, server, piece):
    def reply(handler):
        handler.begin()
        while True:
            handler.chunk(piece)

    server.script = [reply]
    assert "limit of 32 MiB" in box.run("run", "a task", code=4, preexec_fn=memory_cap).err


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_refused(box, server, status):
    with ModelServer() as other:
        server.script = [fail(status, "", {"Location": other.url + "/v1/chat/completions"})]
        assert "redirect" in box.run("run", "a task", code=3).err
        assert not other.requests


def test_an_option_that_the_server_names_is_dropped_with_a_warning(box, server, bare):
    bare({"temperature": 0, "top_p": 0.5})
    server.script = [fail(400, "`temperature` is deprecated"), fail(400, "m does not support tools"), "Fine."]
    done = box.run("run", "a task")
    assert done.out == "Fine.\n" and "without temperature" in done.err and "without tools" in done.err
    assert [sorted({"temperature", "top_p", "tools"} & set(body)) for body in server.requests] == [
        ["temperature", "tools", "top_p"],
        ["tools", "top_p"],
        ["top_p"],
    ]


def test_the_sdks_base_urls_and_a_key_with_a_line_break(box, server, bare):
    bare(max_tokens=5)
    box.write("../home/.netrc", "default login me password other\n", 0o600)
    env = {
        "OPENAI_BASE_URL": server.url + "/v1/",
        "ANTHROPIC_BASE_URL": server.url,
        "OPENAI_API_KEY": f" {KEY}\r\n",
        "ANTHROPIC_API_KEY": KEY,
    }
    server.script = [fail(400, "Function tools with reasoning_effort are not supported"), "Fine."]
    box.run("run", "-m", "openai:a:b", "a task", env=env)
    box.run("run", "-m", "Anthropic:c", "a task", env=env)
    _, chat, messages = server.requests
    assert (chat["model"], chat["max_completion_tokens"], chat["reasoning_effort"]) == ("a:b", 5, "none")
    assert server.headers[1]["Authorization"] == f"Bearer {KEY}" and "system" in messages


@pytest.mark.parametrize(
    "model, env, words",
    [
        ("gpt", {}, "PROVIDER:MODEL"),
        ("antropic:m", {}, 'did you mean "anthropic"'),
        ("google:m", {}, "GOOGLE_API_KEY or GEMINI_API_KEY"),
        ("mock:m", {"MOCK_API_URL": "http://127.0.0.1:1/v1"}, "ends in /chat/completions"),
        ("mock:m", {"MOCK_API_KEY": "two\nlines-of-key"}, "copy the key again"),
        ("mock:m", {"OCTOMIND_HTTP": "curl"}, "unknown transport"),
    ],
)
def test_a_bad_model_or_key_is_exit_2_before_the_pipeline(box, server, model, env, words):
    box.pipeline("touch ran")
    error = box.run("run", "-m", model, "a task", env=env, code=2).err
    assert words in error and "lines-of-key" not in error and not (box.root / "ran").exists()


def test_a_server_that_is_down(box, bare):
    bare(max_retries=0)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1/chat/completions"
        assert (
            "is the server running?"
            in box.run("run", "-m", "local:m", "a task", env={"LOCAL_API_URL": url}, code=3).err
        )


@pytest.fixture
def secure(box):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "model.invalid").configure_cert(context)
    authority.cert_pem.write_to_path(box.folder / "ca.pem")
    with ModelServer(context) as server:
        box.env |= server.env()
        server.trust = dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"], str(box.folder / "ca.pem"))
        yield server


def test_tls_needs_a_trusted_certificate(box, secure):
    error = box.run("run", "a task", code=3).err
    assert "SSL_CERT_FILE" in error and "retry" not in error and not secure.requests
    assert box.run("run", "a task", env=secure.trust).out == "ok\n"


def test_a_proxy_is_used_but_never_for_loopback(box, secure):
    tunnels = []

    class Tunnel(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            tunnels.append(self.path)
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(secure.server_address) as far, suppress(OSError):
                other = {far: self.connection, self.connection: far}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        env = secure.trust | dict.fromkeys(["https_proxy", "all_proxy"], f"http://127.0.0.1:{proxy.server_port}")
        assert box.run("run", "a task", env=env).out == "ok\n" and not tunnels
        assert box.run("run", "a task", env=env | {"MOCK_API_URL": "https://model.invalid/v1/messages"}).out == "ok\n"
        proxy.shutdown()
    assert tunnels == ["model.invalid:443"]


def test_a_passing_failure_that_mentions_tools_does_not_switch_them_off(box, server):
    server.script = [fail(503, "No provider that supports tools and this context window is up", SOON), "Fine."]
    box.run("run", "a task")
    assert "tools" in server.requests[1]


@pytest.mark.parametrize("kind", ["api_error", "timeout_error", "tool_use_failed"])
def test_an_error_in_the_stream_before_any_output_is_retried(box, server, kind):
    server.script = [lambda handler: handler.stream([{"error": {"type": kind, "message": "oops"}}]), "Fine."]
    assert box.run("run", "a task").out == "Fine.\n"


def test_geminis_delay_comes_in_the_body(box, server):
    server.script = [fail(429, "You exceeded your current quota. Please retry in 0.2s."), "Fine."]
    assert "retry 1 of 2 in 0.2s" in box.run("run", "a task").err


def test_by_default_only_silence_times_out(box, server):
    def slow(handler):
        handler.begin()
        for event in handler.events("A slow answer, that takes its time."):
            time.sleep(0.5)
            handler.chunk(frame(event))

    server.script = [slow, stall("So far")]
    box.command = [sys.executable, "-c", "import octomind; octomind.LONGEST_SILENCE = 3; exit(octomind.main())"]
    box.env["PYTHONPATH"] = str(PRODUCT.parent)
    assert box.run("run", "a task").out.endswith("its time.\n")
    assert "silent for 3s" in box.run("run", "a task", code=3).err


@pytest.mark.parametrize("host, url", [("a:80/b", "http://a:80/b"), ("a/b", "http://a:11434/b")])
def test_ollamas_host_may_have_a_path(host, url):
    assert octomind.local_url(host) == url + "/api/chat"


def test_ollamas_host_and_anthropics_token(box, server):
    for host in f"127.0.0.1:{server.server_port}", server.url + "/":
        box.run("run", "-m", "ollama:m", "a task", env={"OLLAMA_HOST": host})
    env = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_AUTH_TOKEN": "gateway-0123456789"}
    box.run("run", "-m", "anthropic:m", "what is gateway-0123456789?", env=env)
    assert server.headers[2]["Authorization"] == "Bearer gateway-0123456789" and "x-api-key" not in server.headers[2]
    assert "gateway" not in server.sent()


@pytest.mark.parametrize(
    "refusals",
    [
        ["Tools are only supported in v1/responses"],
        ["tools with reasoning_effort fail", "reasoning_effort: not 'none'"],
    ],
)
def test_a_model_that_takes_tools_only_through_responses(box, server, refusals):
    server.script = [fail(400, words) for words in refusals]
    env = {"OPENAI_BASE_URL": server.url + "/v1", "OPENAI_API_KEY": KEY}
    assert (
        f"OPENAI_API_URL={server.url}/v1/responses" in box.run("run", "-m", "openai:m", "a task", env=env, code=3).err
    )
