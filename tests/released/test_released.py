"""What users of a released version hold. The files in released/ are its own output, and never change.

A later release may change the built-in prompt, the tools that it offers by default and their descriptions, and how
`search` words its results. It may add events, fields and lines of a plan. So none of these is compared.
"""

import json
import shutil
import sys

import pytest

from support.sandbox import PRODUCT, ROOT
from support.server import fail
from support.wire import Say, call

RELEASED = ROOT / "tests/released"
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


def parts_of(role):
    """A role's plan as its steps, its tools, and the lines below those."""
    steps, rest = role.strip().split("\n  tools: ")
    tools, *lines = rest.split("\n")
    return steps, set(tools.split(", ")), set(lines)


def work(box, server):
    """A run with every tool, then a run that fails."""
    box.commit(files={"a.txt": "hello\n"})
    box.pipeline({"name": "pass", "command": "cat"}, {"name": "skip", "command": "false", "optional": True})
    server.script = [*SCRIPT, fail(401, "no")]
    events = box.events("run", "-n", "s", "--allow", "edit,shell", "say bye")
    return events + box.events("run", "a task", code=3)


def checked_work(box, server):
    """A run that is verified in its second round; then a needless `fix`, one that works and one that fails."""
    box.commit(files={"a.txt": "hello\n"})
    box.pipeline({"name": "pass", "command": "cat"})
    box.env |= server.env("messages")  # it reports cached tokens
    server.script = [
        *(call("edit", path="a.txt", old="hello", new="hi"), "Done."),
        *(call("edit", path="a.txt", old="hi", new="bye"), "Now it is."),
        *(call("shell", command="echo new > b.txt"), "Fixed."),
        "I cannot.",
    ]
    events = box.events("run", "-n", "verified", "--allow", "edit", "--verify", "grep -q bye a.txt", "say bye")
    events += box.events("fix", "--allow", "edit", "true")
    events += box.events("fix", "-n", "fixed", "--allow", "shell", "--protect", "a.txt", "test -e b.txt")
    return events + box.events("fix", "-n", "failed", "--allow", "edit", "false", code=5)


WORK = {"1.0.0": work, "1.1.0": checked_work}  # what gave each release's events


@pytest.mark.parametrize(
    "config", sorted(RELEASED.glob("*/configs/*.toml")), ids=lambda path: f"{path.parents[1].name}-{path.stem}"
)
def test_a_config_keeps_its_plan(box, config):
    released = json.loads((config.parents[1] / "plans.json").read_text())[config.stem]
    now = plan(box, config)
    assert len(now) == len(released) > 0
    for old, new in zip(released, now):
        old_steps, old_tools, old_lines = parts_of(old)
        new_steps, new_tools, new_lines = parts_of(new)
        if '"find"' not in config.read_text():  # only a role that lists it is sure to keep it
            old_tools.discard("find")
        assert new_steps == old_steps
        assert new_tools >= old_tools
        assert new_lines >= old_lines


def test_the_config_that_init_wrote_still_refines_the_task(box, server):
    config = (RELEASED / "1.0.0/configs/init.toml").read_text()
    box.commit(files={"login.py": "def login(): pass", "octomind.toml": config})
    server.script = ["Refined.", "Done."]
    assert box.run("run", "fix the login bug").out == "Done.\n"
    assert "1: def login" in server.sent(0)
    assert "=== Refined Task ===\nRefined." in server.sent(1)


def install(box, release, name):
    box.run("run", "-n", "s", "a task")
    return shutil.copy(RELEASED / release / f"sessions/{name}.jsonl", box.sessions()[0])


@pytest.mark.parametrize("release", WORK)
def test_a_session_resumes_with_the_request_that_the_release_sent(box, server, protocol, bare, release):
    """Those of 1.1.0 were compacted, had their thinking refused, and were compacted again."""
    name = protocol.partition("/")[0]
    path = install(box, release, name)
    saved = path.read_bytes()
    box.run("run", "-r", "s", "--allow", "edit,shell", "and now?")
    released = json.loads((RELEASED / release / f"sessions/{name}.request.json").read_text())
    assert {key: server.requests[-1][key] for key in released} == released
    assert path.read_bytes().startswith(saved)


def test_a_rewound_session_opens_whole(box, server, bare):
    install(box, "1.0.0", "rewound")
    box.run("run", "-r", "s", "and now?", env=server.env("messages"))
    request = server.requests[-1]
    blocks = [block["type"] for message in request["messages"] for block in message["content"]]
    assert blocks == ["text", "thinking", "tool_use", "tool_result", "text", "text"]
    assert request["system"] == "Be brief."
    assert "1: hello" in server.sent()
    assert "forgotten" not in server.sent()


def test_a_session_keeps_the_caps_that_it_was_cut_to(box, server, bare):
    """The format gives their sizes, and leaves open which lines stay."""
    path = install(box, "1.1.0", "capped")
    cut = [record for record in map(json.loads, path.read_text().splitlines()) if record["type"] == "compact"][-1]
    box.run("run", "-r", "s", "and now?")
    messages = server.requests[-1]["messages"]
    first_task = next(message["content"] for message in messages if message["role"] == "user")
    [result] = [message["content"] for message in messages if message["role"] == "tool"]
    assert first_task.startswith("note 0.0\n")
    assert len(first_task) <= cut["user_cap"]
    assert result.startswith("1: row 0\n")
    assert len(result) <= cut["cap"]


@pytest.mark.parametrize("release", WORK)
def test_every_event_keeps_its_place_and_its_fields(box, server, release):
    released = [json.loads(line) for line in (RELEASED / release / "events.jsonl").read_text().splitlines()]
    events = [event for event in WORK[release](box, server) if event["type"] in {old["type"] for old in released}]
    assert len(events) == len(released)
    for old, new in zip(released, events):
        assert type(new.get("seconds")) is type(old.pop("seconds", None))
        if (old["type"], old.get("name")) == ("tool_result", "search"):
            assert type(new["text"]) is type(old.pop("text"))
        assert {key: new[key] for key in old} == old


def run_program(box, release):
    box.command = [sys.executable, RELEASED / release / "api.py"]
    return box.run(str(box.root), env={"PYTHONPATH": str(PRODUCT.parent)}, cwd=box.folder)


def test_a_program_that_calls_the_python_api(box):
    box.pipeline("tr a-z A-Z")
    done = run_program(box, "1.0.0")
    assert done.out == "2\n0 A TASK\n"
    assert done.err == ""


def test_a_program_that_passes_the_flags_of_1_1_0_to_main(box, server):
    box.commit(files={"a.txt": "hello\n"})
    assert run_program(box, "1.1.0").out == (RELEASED / "1.1.0/api.out").read_text()
