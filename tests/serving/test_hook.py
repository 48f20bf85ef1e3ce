"""The hook and our MCP server, as hosts really use them."""

import json
import os
import shutil

import pytest

from support.host import Host
from support.samples import function
from support.sandbox import PRODUCT, ROOT

LOGIN = function("login", 9, "session")


@pytest.fixture(autouse=True)
def project(box):
    box.commit(files={"login.py": LOGIN, "AGENTS.md": "Use spaces.\n", "types.py": "raise SystemExit('shadowed')\n"})


def hook(box, prompt, *flags, env=None, **event):
    return box.run("hook", *flags, stdin=json.dumps({"prompt": prompt, **event}), env=env).out


def test_within_a_session_only_what_has_changed_is_printed_again(box):
    assert "Use spaces." in hook(box, "fix the login", session_id="a")
    again = hook(box, "the login session is lost", session_id="a")
    assert "=== Code ===\nlogin.py:1-9\n" in again
    assert "Use spaces." not in again and "\nAGENTS.md\n" in again
    box.write("login.py", LOGIN.replace("compute(7", "changed(7"))
    assert "9:     session = changed(7" in hook(box, "fix the login", session_id="a")
    assert "1: def login" in hook(box, "fix the login", session_id="b")


def test_only_hashes_are_kept_and_they_expire(box):
    hook(box, "fix the login", session_id="a")
    [memory] = box.home.glob(".local/state/octomind/hooks/[!.]*")
    assert set(memory.read_text()) <= set("0123456789abcdef\n")
    os.utime(memory, (0, 0))
    assert "1: def login" in hook(box, "fix the login", session_id="a")


@pytest.mark.parametrize("event, env", [({}, {}), ({"session_id": "a"}, {"XDG_STATE_HOME": "/dev/null/state"})])
def test_without_an_id_or_a_writable_folder_all_is_printed(box, event, env):
    hook(box, "fix the login", env=env, **event)
    assert "1: def login" in hook(box, "fix the login", env=env, **event)


@pytest.mark.parametrize("host, is_sent", [("codex", False), ("copilot", False), ("claude", True), ("gemini", True)])
def test_the_rules_that_a_host_loads_are_left_out(box, host, is_sent):
    assert ("Use spaces." in hook(box, "fix the login", "--host", host)) == is_sent


@pytest.mark.parametrize("prompt, event", [("fix the login", {"source": "system"}), ("<task-notification>login", {})])
def test_a_prompt_that_no_person_typed_gets_nothing(box, prompt, event):
    assert hook(box, prompt, **event) == ""


CART = "def total(items):\n    # no other way to change the session price\n    return sum(items)\n"


@pytest.mark.parametrize(
    "prompt, is_served",
    [
        ("no, do it the other way", False),
        ("why did you change that?", False),
        ("make the return value simple", False),
        ("is that the same price you computed?", False),
        ("fix the login bug", True),
        ("can you please fix the price?", True),
        ("I think this login is broken", True),
        ("no, the total price of the items is wrong", True),
        ("no, it is that one in cart.py", True),
        ("you broke it in `total()` again", True),
        ("fix the exception", True),
        ("I think we have a wrong price total", True),
        ("I think the price is wrong", True),
        ("why is the price wrong? please fix it", True),
        ("the error handler is wrong", True),
        ("now open a pull request", False),
        ("where is the return value?", True),
        ("where did you put the return value?", False),
    ],
)
def test_a_follow_up_gets_nothing_unless_it_points_at_code(box, prompt, is_served):
    box.commit(files={"cart.py": CART, "exceptions.py": "class Failed(Exception):\n    handler = request\n"})
    assert ("=== Code ===" in hook(box, prompt)) == is_served


def test_less_is_taken_for_a_follow_up_before_a_session_has_had_context(box):
    box.commit(files={"cart.py": CART})
    prompt = "it still has that total price"
    assert "def total" in hook(box, prompt, session_id="new")
    hook(box, "fix the login", session_id="old")
    assert hook(box, prompt, session_id="old") == ""


@pytest.mark.parametrize(
    "event", [{"prompt": "/compact now"}, {"hook_event_name": "SessionStart", "source": "compact"}]
)
def test_after_the_host_has_compacted_all_is_printed_again(box, event):
    hook(box, "fix the login", session_id="a")
    done = box.run("hook", stdin=json.dumps({"session_id": "a", **event}))
    assert done.out + done.err == ""
    assert "1: def login" in hook(box, "fix the login", session_id="a")


def test_only_the_hook_holds_context_back(box):
    box.commit(files={"cart.py": CART})
    assert "def total" in box.run("context", "why did you change that?").out


def commands_in(value):
    if isinstance(value, dict):
        return [value[key] for key in ("command", "bash") if key in value] + commands_in(list(value.values()))
    return [found for item in value for found in commands_in(item)] if isinstance(value, list) else []


@pytest.mark.parametrize(
    "name, event, start",
    [
        ("hook-settings.json", {}, "=== Detected"),
        ("codex-hooks.json", {}, "=== Detected"),
        ("gemini-settings.json", {"hook_event_name": "BeforeAgent"}, '{"hookSpecificOutput"'),
        ("copilot-hooks.json", {"transformedPrompt": "T"}, '{"modifiedTransformedPrompt": "T\\n\\n=== Detected'),
    ],
)
def test_the_examples_cache_bytecode_outside_a_project_whose_path_has_a_space(box, name, event, start):
    shutil.copy(PRODUCT, box.root)
    box.commit()
    box.root = box.root.rename(box.folder / "my project")
    [command] = set(commands_in(json.loads((ROOT / "examples/agents" / name).read_text())["hooks"]))
    box.command = ["sh", "-c", command]
    env = dict.fromkeys(("CLAUDE_PROJECT_DIR", "GEMINI_PROJECT_DIR"), str(box.root))
    assert box.run(stdin=json.dumps({"prompt": "fix the login", **event}), env=env).out.startswith(start)
    assert list(box.home.glob(".cache/octomind/**/octomind.*.pyc"))
    assert box.git("status", "--short", "--ignored") == b""


def test_find_is_marked_so_that_hosts_offer_it(box):
    with Host(box) as host:
        assert "find" in host.ask({"id": 1, "method": "initialize"})["result"]["instructions"]
        [tool] = host.ask({"id": 2, "method": "tools/list"})["result"]["tools"]
    assert tool["annotations"] == {"readOnlyHint": True}
    assert tool["_meta"] == {"anthropic/alwaysLoad": True}


@pytest.mark.parametrize("way, words", [("flag", "login.py"), ("variable", "login.py"), ("none", "mcp --root DIR")])
def test_started_at_home_the_server_needs_to_be_told_the_project(box, way, words):
    (box.home / "login notes.txt").write_text("private")
    flags = ["--root", str(box.root)] if way == "flag" else []
    if way == "variable":
        box.env["CLAUDE_PROJECT_DIR"] = str(box.root)
    box.root = box.home
    with Host(box, *flags) as host:
        result = host.text("find", task="login")
    assert words in result
    assert "private" not in result


def test_telling_a_new_task_from_a_follow_up_is_a_step(box):
    assert box.run("step", "new-task", stdin="fix the login").out == "fix the login"
    assert box.run("step", "new-task", stdin="no, do it the other way").out == ""


def test_the_limit_is_in_bytes(box):
    box.write("login.py", "".join(f"def login{n}():\n    return '{'登录会话' * 18}'\n" for n in range(40)))
    assert 5000 < len(hook(box, "fix login.py", "--host", "codex").encode()) <= 9000


def test_an_empty_project_gets_nothing(box):
    (box.home / "empty").mkdir()
    assert hook(box, "fix the login", cwd=str(box.home / "empty")) == ""
