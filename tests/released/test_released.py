"""What users stored with a release still opens. The files in the folders here are its own, and never change."""

import json
import re
import shutil

import pytest

from support.sandbox import ROOT
from support.wire import call, together

RELEASED = ROOT / "tests/released"


def plan(box, config):
    for script in re.findall(r"scripts/[\w.-]+", config.read_text()):
        box.script(script, "")
    for program in "docker", "ssh", "ruff":
        box.script(f"../bin/{program}", "")
    done = box.run("check", "--config", config, env={"PATH": f"{box.folder}/bin:{box.env['PATH']}"})
    assert done.err == ""
    roles = done.out.split("\n\nRole ")[1:]
    return [role for role in roles if f'name = "{role.split()[0]}"' in config.read_text()]


@pytest.mark.parametrize(
    "config", sorted(RELEASED.glob("*/configs/*.toml")), ids=lambda path: f"{path.parents[1].name}-{path.stem}"
)
def test_a_config_keeps_its_plan(box, config):
    released = json.loads((config.parents[1] / "plans.json").read_text())[config.stem]
    now = plan(box, config)
    assert len(now) == len(released) > 0
    for old, new in zip(released, now):
        assert new.partition("\n  tools: ")[0] == old.partition("\n  tools: ")[0]
        assert set(re.findall(r"(?m)^  (?!tools).*", new)) >= set(re.findall(r"(?m)^  (?!tools).*", old))


def test_the_config_that_init_wrote_still_refines_the_task(box, server, stands_by):
    config = (RELEASED / "1.0.0/configs/init.toml").read_text()
    box.commit(files={"login.py": "def login(): pass", "octomind.toml": config})
    server.script = ["Refined.", "Done."]
    assert box.run("run", "fix the login bug").out == "Done.\n"
    assert "1: def login" in server.sent(0)
    assert "=== Refined Task ===\nRefined." in server.sent(1)


def install(box, release, name):
    box.run("run", "-n", "s", "a task")
    return shutil.copy(RELEASED / release / f"sessions/{name}.jsonl", box.sessions()[0])


@pytest.mark.parametrize("release", ["1.0.0", "1.1.0", "1.2.0", "2.0.0"])
def test_a_session_resumes_with_all_that_the_user_said_and_the_last_answer(
    box, server, stands_by, protocol, bare, release
):
    """Those since 1.1.0 were compacted. The server checks that calls, results and thinking still agree."""
    path = install(box, release, protocol.partition("/")[0])
    saved = path.read_bytes()
    box.write("a.txt", "bye\n")  # for the check and the protected file that 2.0.0 saved
    box.write("keep.txt", "mine\n")
    box.run("run", "-r", "s", "--allow", "edit,shell", "and now?")
    messages = [record for record in map(json.loads, saved.splitlines()) if record["type"] == "message"]
    said = [message["text"] for message in messages if message["role"] == "user"]
    answers = [message["text"] for message in messages if message["role"] == "assistant"]
    for text in *said, answers[-1]:
        assert json.dumps(text, ensure_ascii=False)[1:-1] in json.dumps(server.requests[-1], ensure_ascii=False)
    assert path.read_bytes().startswith(saved)


@pytest.mark.parametrize("name", ["chat", "messages", "responses"])
def test_a_session_is_listed_with_its_task_its_cost_and_its_end(box, server, bare, name):
    install(box, "2.0.0", name)
    assert "fix grep bye a.txt" in box.run("sessions").out
    (listed,) = box.events("sessions")
    assert [listed[key] for key in ("name", "model", "calls", "verified", "exit_code")] == ["s", "mock:m", 12, False, 5]


def test_a_resumed_session_keeps_its_check_its_protected_file_and_its_image(box, server, bare):
    install(box, "2.0.0", "chat")
    box.commit(files={"a.txt": "bye\n", "keep.txt": "mine\n"})
    edits = call("edit", path="keep.txt", old="mine", new="yours"), call("edit", path="a.txt", old="bye", new="oops")
    server.script = ["x"] * len(server.requests) + [together(*edits), "Done."]
    assert "grep bye a.txt" in box.run("run", "-r", "s", "--allow", "edit", "and now?", code=5).err
    assert (box.root / "keep.txt").read_text() == "mine\n"
    assert "data:image/png;base64,iVBOR" in server.sent()


def test_a_rewound_session_opens_whole(box, server, bare):
    install(box, "1.0.0", "rewound")
    box.run("run", "-r", "s", "and now?", env=server.env("messages"))
    request = server.requests[-1]
    blocks = [block["type"] for message in request["messages"] for block in message["content"]]
    assert blocks == ["text", "thinking", "tool_use", "tool_result", "text", "text"]
    assert request["system"] == "Be brief."
    assert "1: hello" in server.sent()
    assert "forgotten" not in server.sent()


def test_a_session_that_was_capped_opens_whole(box, server, bare):
    path = install(box, "1.1.0", "capped")
    first = next(record for record in map(json.loads, path.read_text().splitlines()) if record["type"] == "message")
    box.run("run", "-r", "s", "and now?")
    assert first["text"] in server.sent()
