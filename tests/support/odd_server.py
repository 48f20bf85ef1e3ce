"""An MCP server that misbehaves as its argument says. Its tools do what their names say."""

import json
import os
import signal
import sys
import time
from pathlib import Path

MODE = sys.argv[1]
PAGES = {None: (["env", "big", "hang"], "more"), "more": (["die", "rubbish", "a.b/" + "c" * 90], None)}
if MODE in ("writes", "repeats"):
    PAGES = {None: (["write"], None)}
replies = []


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments):
    if name == "write":
        Path(arguments["path"]).write_text("written\n")
        return {"content": [{"type": "text", "text": f"wrote {arguments['path']}"}]}
    if name == "die":
        sys.exit("out of memory")
    text = {"env": json.dumps(dict(os.environ)), "big": "x" * 1_000_000, "rubbish": 5}.get(name, f"called {name}")
    return {"content": [{"type": "text", "text": text}, {"type": "image", "data": "AAAA"}]}


def answer(request):
    method, params = request["method"], request.get("params", {})
    if MODE == "stateless" and "_meta" not in params:
        send(id=request["id"], error={"code": -32022, "message": "no handshake here"})
    elif method == "tools/list":
        names, cursor = PAGES[params.get("cursor")]
        tools = [{"name": name, "inputSchema": {"$schema": "x", "type": "object"}} for name in names]
        send(id=request["id"], result={"tools": tools, "nextCursor": cursor})
    elif params.get("name") != "hang":
        print("a log line on stdout")
        send(id=request["id"], method="ping")
        reply = {"id": request["id"], "result": call(params.get("name"), params.get("arguments"))}
        if MODE == "repeats" and replies:
            send(**replies[-1])
        send(**reply)
        replies.append(reply)


signal.signal(signal.SIGTERM, signal.SIG_IGN)
Path("../server.pid").write_text(f"{os.getpid()}\n")
if MODE == "dies":
    sys.exit("a missing module")
for message in map(json.loads, sys.stdin):
    if MODE != "hangs" and "id" in message and "method" in message:
        answer(message)
time.sleep(300)
