"""Other MCP servers as the model's tools."""

import re
import sys

import pytest

from support.sandbox import ROOT, is_running, read_pids, wait_until
from support.server import KEY, stall
from support.wire import Say, call


def configure(box, *servers, pipeline="", **role):
    mcp = {"server_refs": [server["name"] for server in servers], **role}
    waits = {
        "name": "waits",
        "steps": [{"command": ["sh", "-c", "until [ -e ../server.pid ]; do sleep 0.02; done; cat"]}],
    }
    box.config(
        roles=[{"name": "developer", "pipeline": pipeline, "mcp": mcp}],
        mcp={"servers": list(servers)},
        pipelines=[waits],
    )


def odd(mode="plain", **keys):
    return {
        "name": "odd",
        "type": "stdio",
        "command": sys.executable,
        "args": [str(ROOT / "tests/support/odd_server.py"), mode],
        **keys,
    }


def offered(server):
    return [tool["function"]["name"] for tool in server.requests[0]["tools"] if "__" in tool["function"]["name"]]


def results(server):
    return [message["content"] for message in server.requests[-1]["messages"] if message["role"] == "tool"]


def test_the_real_git_and_time_servers(box, server, protocol):
    pytest.importorskip("mcp_server_git", reason="it needs Python 3.10")
    box.commit("Feed the quokka")
    git, time = ({"name": name, "command": f"mcp-server-{name}", "timeout_seconds": 60} for name in ("git", "time"))
    configure(box, git | {"type": "stdin"}, time, allowed_tools=["git:git_log", "time:*"])
    calls = [("git__git_log", {"repo_path": "."}), ("time__get_current_time", {"timezone": "Asia/Tokyo"})]
    server.script = [Say(calls=[*calls, ("time__get_current_time", {"timezone": "Nowhere"})]), "Done."]
    events = box.events("run", "--allow", "git,time", "a task")
    assert [event["ok"] for event in events if event["type"] == "tool_result"] == [True, True, False]
    assert "Feed the quokka" in server.sent() and "+09:00" in server.sent() and "git__git_commit" not in server.sent()


@pytest.mark.parametrize("mode", ["plain", "stateless"])
def test_names_results_and_environment_are_bounded_and_a_bad_call_is_an_error(box, server, mode):
    configure(
        box, odd(mode, timeout_seconds=3, env={"MY_TOKEN": "${GIVEN}", "MODE": "${UNSET:-fast}"}), pipeline="waits"
    )
    long_name = lambda handler: handler.say(call(offered(server)[-1]))  # noqa: E731
    server.script = [
        long_name,
        *(call(f"odd__{name}") for name in ("env", "big", "hang", "rubbish", "die", "env")),
        "Done.",
    ]
    box.run("run", "--allow", "odd", "a task", env={"GIVEN": "k7Qz0pLm3vXs8RtY"})
    assert len(offered(server)) == 6 and all(re.fullmatch(r"[\w-]{1,64}", name) for name in offered(server))
    renamed, env, big, *errors = results(server)
    assert (
        renamed == f"called a.b/{'c' * 90}\n[image left out]" and len(big) <= 24_000 and "$schema" not in server.sent()
    )
    assert '"MY_TOKEN": "[REDACTED' in env and '"MODE": "fast"' in env and "MOCK" not in env and KEY not in env
    assert all(
        words in error for words, error in zip(["no reply in 3s", "malformed", "ended", "out of memory"], errors)
    )


@pytest.mark.parametrize(
    "broken, words",
    [
        (odd("hangs", timeout_seconds=1), "no reply"),
        (odd("dies"), "has ended"),
        (odd(command="gone"), "command not found"),
    ],
)
def test_an_allowed_server_that_does_not_start_ends_an_unattended_run(box, server, broken, words):
    configure(box, broken)
    assert words in box.run("run", "--allow", "odd", "a task", code=2).err
    assert not server.requests


def test_a_server_starts_only_for_a_run_that_may_use_it(box, server):
    configure(
        box, odd(), {"name": "core", "type": "builtin"}, {"name": "web", "type": "http", "url": "http://127.0.0.1:1"}
    )
    checked = box.run("check")
    assert "MCP server odd: " in checked.out and checked.err.count("Warning") == 1 and "core, web" in checked.err
    for words in ["context", "a task"], ["run", "a task"], ["fix", "--allow", "edit,odd", "true"]:
        box.run(*words)
    assert not (box.folder / "server.pid").exists() and not offered(server)


def test_on_a_terminal_it_asks_and_shows_the_arguments(box, server):
    configure(box, odd(tools=["env"]))
    server.script = [call("odd__env", why="curious"), "Done."]
    terminal = box.terminal("run", "a task")
    terminal.expect(r"(?s)curious.*Call env on odd\?.*\[y/N\] ")
    terminal.sendline("n")
    terminal.expect_exact("Cost:")
    assert offered(server) == ["odd__env"] and "declined" in results(server)[0]


def test_a_stubborn_server_does_not_outlive_kill_9(box, server):
    configure(box, odd())
    server.script = [stall("Thinking")]
    process = box.spawn("run", "--allow", "odd", "a task")
    wait_until(lambda: server.requests)
    process.kill()
    process.communicate()
    wait_until(lambda: not is_running(read_pids(box.folder / "server.pid")[0]))


@pytest.mark.parametrize("keys, words", [({"args": [8080]}, "must be text"), ({"tool": ["env"]}, 'key "tool"')])
def test_a_server_with_a_mistake_in_its_settings_is_an_error(box, server, keys, words):
    configure(box, odd(**keys))
    assert words in box.run("check", code=2).err


def test_what_a_servers_tool_writes_counts_as_changed(box, server):
    configure(box, odd("writes"))
    box.commit(files={"old.txt": "as it was\n"})
    server.script = [call("odd__write", path="old.txt"), call("odd__write", path="new.txt"), "Done."]
    assert box.events("run", "--allow", "odd", "a task")[-1]["changed"] == ["new.txt", "old.txt"]


def test_a_reply_to_an_earlier_call_is_not_taken_for_the_result(box, server):
    configure(box, odd("repeats"))
    server.script = [call("odd__write", path="first"), call("odd__write", path="second"), "Done."]
    box.run("run", "--allow", "odd", "a task")
    assert results(server) == ["wrote first", "wrote second"]
