"""What users of a released version hold. The files in released/ are its own output, and never change."""

import json
import shutil
import sys

import pytest

from sandbox import PRODUCT, ROOT
from server import fail
from wire import Say, call

RELEASE = ROOT / "tests/released/1.0.0"
SCRIPT = [
    Say("Looking.", [("read", {"path": "a.txt"}), ("read", {"path": "gone.txt"})], thinks=True),
    call("edit", path="a.txt", old="hello", new="bye"),
    call("shell", command="cat a.txt"),
    call("search", query="bye"),
    "Done.",
]


def plan(box, config):
    for folder in "examples", "scripts":
        shutil.copytree(ROOT / folder, box.root / folder)
    for program in "docker", "ssh", "ruff":
        box.script(f"../bin/{program}", "")
    done = box.run("check", "--config", config, env={"PATH": f"{box.folder}/bin:{box.env['PATH']}"})
    assert done.err == ""
    roles = done.out.split("\n\nRole ")[1:]
    return [role for role in roles if f'name = "{role.split()[0]}"' in config.read_text()]


def work(box, server):
    """A run with every tool, then a run that fails."""
    box.commit(files={"a.txt": "hello\n"})
    box.pipeline({"name": "pass", "command": "cat"}, {"name": "skip", "command": "false", "optional": True})
    server.script = [*SCRIPT, fail(401, "no")]
    events = box.events("run", "-n", "s", "--allow", "edit,shell", "say bye")
    return events + box.events("run", "a task", code=3)


@pytest.mark.parametrize("config", sorted(RELEASE.glob("configs/*.toml")), ids=lambda path: path.stem)
def test_a_config_keeps_its_plan(box, config):
    released, now = json.loads((RELEASE / "plans.json").read_text())[config.stem], plan(box, config)
    assert len(now) == len(released) > 0
    for old, new in zip(released, now):
        (old_steps, old_tools), (new_steps, new_tools) = (role.strip().split("\n  tools: ") for role in (old, new))
        assert new_steps == old_steps and set(old_tools.split(", ")) <= set(new_tools.split("\n")[0].split(", "))


def test_the_config_that_init_wrote_still_refines_the_task(box, server):
    box.commit(files={"login.py": "def login(): pass", "octomind.toml": (RELEASE / "configs/init.toml").read_text()})
    server.script = ["Refined.", "Done."]
    assert box.run("run", "fix the login bug").out == "Done.\n"
    assert "1: def login" in server.sent(0) and "=== Refined Task ===\nRefined." in server.sent(1)


def install(box, name):
    box.run("run", "-n", "s", "a task")
    return shutil.copy(RELEASE / f"sessions/{name}.jsonl", box.sessions()[0])


def test_a_session_resumes_with_the_request_that_the_release_sent(box, server, protocol, bare):
    name = protocol.partition("/")[0]
    path = install(box, name)
    saved = path.read_bytes()
    box.run("run", "-r", "s", "--allow", "edit,shell", "and now?")
    released = json.loads((RELEASE / f"sessions/{name}.request.json").read_text())
    assert {key: server.requests[-1][key] for key in released} == released
    assert path.read_bytes().startswith(saved)


def test_a_rewound_session_opens_whole(box, server, bare):
    install(box, "rewound")
    box.run("run", "-r", "s", "and now?", env=server.env("messages"))
    request = server.requests[-1]
    blocks = [block["type"] for message in request["messages"] for block in message["content"]]
    assert blocks == ["text", "thinking", "tool_use", "tool_result", "text", "text"]
    assert request["system"] == "Be brief." and "1: hello" in server.sent() and "forgotten" not in server.sent()


def test_every_event_keeps_its_place_and_its_fields(box, server):
    released = [json.loads(line) for line in (RELEASE / "events.jsonl").read_text().splitlines()]
    events = [event for event in work(box, server) if event["type"] in {old["type"] for old in released}]
    assert len(events) == len(released)
    for old, new in zip(released, events):
        assert type(new.get("seconds")) is type(old.pop("seconds", None))
        assert {key: new[key] for key in old} == old


def test_a_program_that_calls_the_python_api(box):
    box.pipeline("tr a-z A-Z")
    box.command = [sys.executable, RELEASE / "api.py"]
    done = box.run(str(box.root), env={"PYTHONPATH": str(PRODUCT.parent)}, cwd=box.folder)
    assert (done.out, done.err) == ("2\n0 A TASK\n", "")
