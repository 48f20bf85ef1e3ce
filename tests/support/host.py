"""A bare MCP host, which talks to `octomind.py mcp` line by line."""

import json
import subprocess

from support.sandbox import PATIENCE


class Host:
    def __init__(self, box, *args):
        self.process = box.spawn("mcp", *args, stdin=subprocess.PIPE, bufsize=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.rest, self.err = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 0 and b'octomind.py", line' not in self.err, self.err

    def send(self, message):
        line = message if isinstance(message, str) else json.dumps({"jsonrpc": "2.0", **message})
        self.process.stdin.write(line.encode() + b"\n")

    def ask(self, message):
        self.send(message)
        return json.loads(self.process.stdout.readline())

    def call(self, name, **arguments):
        return self.ask({"id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}})

    def text(self, name, **arguments):
        return self.call(name, **arguments)["result"]["content"][0]["text"]
