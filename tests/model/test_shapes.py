"""JSON of the wrong shape, from a server or in a saved session, is an error with a name and never a crash."""

import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octomind
from support.sandbox import ROOT
from support.wire import WIRES, Say

SEEDED = settings(max_examples=600, deadline=None, derandomize=True, database=None)
ODD = st.sampled_from([None, True, -1, 0, 1.5, 1e999, 10**400, "", "many", [], [1], [[]], [{}], {}, {"a": 1}])
SESSIONS = sorted(ROOT.glob("tests/released/*/sessions/*.jsonl"))


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def spoil(data, document):
    document = copy.deepcopy(document)
    holder, key = data.draw(st.sampled_from(list(places(document))))
    holder[key] = copy.deepcopy(data.draw(ODD))
    return document


def send_again(history):
    for protocol in octomind.PROTOCOLS:
        own = [m if m.origin.endswith(protocol.path) else m._replace(replay=None) for m in history.window()]
        octomind.to_json(protocol.body(history.system, own, [{"name": "", "description": "", "parameters": {}}]))
    assert octomind.describe_tokens(history.totals)


@SEEDED
@given(st.sampled_from(octomind.PROTOCOLS), st.data())
def test_a_spoilt_event_is_a_failed_call_or_a_reply_that_can_be_saved_and_sent(protocol, data):
    events = list(WIRES[protocol.path[1:]][0](Say("Hi", [("read", {"path": "a"})], thinks=True), 1))
    records = [{"type": "message", "role": "user", "text": "a task"}]
    scope = octomind.Scope(lambda kind, **fields: records.append({"type": kind, **fields}))
    exchange = octomind.Exchange(octomind.Endpoint("p", "m", "", "", "", protocol), {}, "", scope, False)
    exchange.batches = lambda: [[json.dumps(event).encode() for event in spoil(data, events)]]
    with suppress(octomind.CallError):
        reply = exchange.run()[0]
        records.append({"type": "message", **reply._asdict(), "calls": [made._asdict() for made in reply.calls]})
    history = octomind.History()
    history.load("".join(json.dumps({"v": 1, **record}) + "\n" for record in records).encode(), "file")
    send_again(history)


@SEEDED
@given(st.sampled_from(SESSIONS), st.data())
def test_a_spoilt_record_is_named_or_harmless(path, data):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    spoilt, history = spoil(data, records), octomind.History()
    try:
        history.load("".join(json.dumps(record) + "\n" for record in spoilt).encode(), "file")
    except octomind.OctomindError as error:
        number = next(n for n, (old, new) in enumerate(zip(records, spoilt), 1) if json.dumps(old) != json.dumps(new))
        assert f"line {number} is damaged" in str(error) and error.exit_code == 2
    else:
        send_again(history)


@pytest.mark.parametrize(
    "event",
    [
        "[" * 200_000,
        '{"a": ' + "[" * 900 + "]" * 900 + "}",
        '{"usage": {"prompt_tokens": "many"}}',
        '{"usage": {"prompt_tokens": 1e999}}',
    ],
    ids=["unclosed", "deep", "text", "infinite"],
)
def test_a_bad_event_is_exit_3(box, server, bare, event):
    bare(max_retries=0)
    server.script = [lambda handler: handler.stream([event, *handler.events("Fine.")])]
    assert "not of the URL's protocol" in box.run("run", "a task", code=3).err
