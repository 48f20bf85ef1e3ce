"""`octomind.py mcp`, under the official client and under hosts that misbehave."""

import asyncio

import pytest

from support.host import Host
from support.sandbox import is_running, read_pids, wait_until

TOKEN = "ghp_" + "a1B2c3D4e5F6" * 3


@pytest.fixture(autouse=True)
def project(box):
    box.commit(files={"login.py": f"def login():\n    return '{TOKEN}'\n", ".env": "login=LEAKED"})
    commands = {"shout": "tr a-z A-Z", "fails": "echo broken; exit 3", "slow": "echo $$ >> ../pids; exec sleep 300"}
    tools = [{"name": name, "tool": True, "steps": [{"command": ["sh", "-c", own]}]} for name, own in commands.items()]
    box.config(pipelines=tools)


@pytest.mark.parametrize("mode, version", [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
def test_the_official_client_in_both_eras(box, mode, version):
    mcp = pytest.importorskip("mcp", reason="it needs Python 3.10")
    program, *words = [*box.command, "mcp", "--config", "octomind.toml"]

    async def talk():
        server = mcp.StdioServerParameters(command=program, args=words, env=box.env, cwd=box.root)
        async with mcp.Client(server, mode=mode) as client:
            calls = ("find", {"task": "fix the login bug"}), ("shout", {"input": "hi"}), ("fails", {})
            return client.protocol_version, await client.list_tools(), [await client.call_tool(*own) for own in calls]

    spoken, listed, (found, shouted, failed) = asyncio.run(talk())
    assert spoken == version and [tool.name for tool in listed.tools] == ["find", "shout", "fails", "slow"]
    assert (
        "1: def login():\n2:     return '[REDACTED" in found.content[0].text and "LEAKED" not in found.content[0].text
    )
    assert shouted.content[0].text == "HI" and failed.is_error and "broken" in failed.content[0].text


def test_a_folders_config_is_not_used_and_each_call_sees_the_files_as_they_are(box):
    with Host(box) as host:
        assert [tool["name"] for tool in host.ask({"id": 0, "method": "tools/list"})["result"]["tools"]] == ["find"]
        assert "no file matches" in host.text("find", task="the wombat")
        box.write("zoo.py", "".join(f"def wombat_{n}():\n    pass\n" for n in range(900)))
        assert (
            "Leads:" in host.text("find", task="the wombat")
            and len(host.text("find", task="the wombat", tokens=5000)) > 12_000
        )


def test_a_bad_line_gets_an_error_and_the_server_goes_on(box):
    stateless = {"_meta": {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}}
    with Host(box, "-v") as host:
        for message, code in [
            ("not json", -32700),
            ("[" * 100_000, -32700),
            ({"id": 1, "method": "tools/call", "params": []}, -32600),
            ({"id": 2, "method": "resources/list"}, -32601),
            ({"id": 3, "method": "tools/call", "params": {"name": "shell"}}, -32602),
            ({"id": 4, "method": "tools/list", "params": stateless}, -32022),
        ]:
            assert host.ask(message)["error"]["code"] == code
        assert host.call("find", task=" ")["result"]["isError"] and host.call("find", tusk=1)["result"]["isError"]
        host.send({"method": "notifications/unheard_of"})
        assert host.ask({"id": "last", "method": "ping"}) == {"jsonrpc": "2.0", "id": "last", "result": {}}
    assert host.rest == b""


def test_a_cancelled_call_stops_its_processes_and_so_does_the_end_of_stdin(box):
    with Host(box, "--config", "octomind.toml") as host:
        for number in 1, 2:
            host.send({"id": f"slow {number}", "method": "tools/call", "params": {"name": "slow"}})
            pids = read_pids(box.folder / "pids", number)
        host.send({"method": "notifications/cancelled", "params": {"requestId": "slow 1"}})
        wait_until(lambda: not is_running(pids[0]))
        assert host.text("shout", input="still here") == "STILL HERE" and is_running(pids[1])
    assert host.rest == b"" and not is_running(pids[1])
