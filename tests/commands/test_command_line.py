import json

import pytest

from support.sandbox import memory_cap


@pytest.mark.parametrize(
    "args, stdin, expected",
    [
        ([], "from stdin\n", "from stdin\n"),
        (["developer", "-"], "from stdin", "from stdin"),
        (["developer", "review"], "a\r\nb\n", "review\n\na\r\nb\n"),
        (["review this", "-"], "a diff", "review this\n\na diff"),
        ([], "\ufeffsaved on\r\nWindows\r\n", "saved on\nWindows\n"),
    ],
)
def test_where_the_task_comes_from(box, args, stdin, expected):
    box.pipeline("cat")
    assert box.run("context", *args, stdin=stdin).out == expected


@pytest.mark.parametrize(
    "args, words",
    [
        ([], "give a command"),
        (["contxt"], 'did you mean "context"'),
        (["context"], "task is empty"),
        (["context", "developer", " "], "task is empty"),
        (["context", "login"], "one-word task"),
        (["context", "fix", "the", "bug"], "in quotes"),
        (["context", "nobody", "a task"], "unknown role"),
        (["context", "--config", "gone.toml", "a task"], "gone.toml: cannot read"),
        (["context", "--config"], "needs a value"),
        (["--config", "--host", "-m", "run"], "needs a value"),
        (["rnu", "--bogus", "hook"], "unknown flag"),
        (["--verify=pytest -x", "context"], "unknown role"),
        (["context", "--format", "xml", "a task"], "unknown format"),
        (["run", "--allow", "all", "a task"], "edit, shell"),
        (["run", "-n", "a", "-r", "b"], "exclude each other"),
        (["step"], "detect-files"),
        (["step", "excerpts", "--top", "3"], "unknown flag"),
        (["step", "detect-files", "--top", "0"], "above 0"),
    ],
)
def test_bad_usage(box, args, words):
    done = box.run(*args, code=2)
    assert words in done.err and done.out == ""


def test_a_task_over_the_limit_or_in_utf_16_is_named(box):
    assert "limit of 32 MiB" in box.run("context", stdin=b"x" * (33 << 20), code=2, preexec_fn=memory_cap).err
    assert "UTF-16" in box.run("context", stdin="fix login".encode("utf-16"), code=2).err


def test_help_and_version(box):
    assert "context [ROLE] [TASK]" in box.run("--help").out
    assert box.run("--version").out.startswith("octomind.py 3.")


def test_a_first_try_without_a_model_prints_the_context(box):
    box.write("login.py")
    for flags in ["--allow", "edit"], ["--verify", "true"], ["--format", "plain"]:
        assert box.run("run", *flags, "fix the login bug", code=2).out == ""
    done = box.run("run", "fix the login bug", code=2)
    assert done.out == box.run("context", "fix the login bug").out and "OCTOMIND_MODEL" in done.err
    box.pipeline("touch ran")
    assert "no model is set" in box.run("run", "fix the login bug", code=2).err
    assert not (box.root / "ran").exists() and not box.sessions()


def test_which_model_wins(box, server, bare):
    bare({"model": "mock:role"}, model="mock:top")
    box.run("run", "-m", "mock:flag", "a task")
    box.run("run", "a task", env={"OCTOMIND_MODEL": "mock:env"})
    del box.env["OCTOMIND_MODEL"]
    box.run("run", "a task")
    bare(model="mock:top")
    box.run("run", "a task")
    assert [request["model"] for request in server.requests] == ["flag", "env", "role", "top"]


def test_hook_prints_the_sections_within_its_limit_and_ignores_the_folders_config(box):
    box.commit(
        files={f"login{n}.py": "def login():\n    pass\n" * 900 for n in range(12)}
        | {"AGENTS.md": "Rule.\n" * 3000, "here/AGENTS.md": "Mine."}
    )
    box.pipeline(box.script("s", "touch ran; cat; echo; echo added"))
    event = json.dumps({"prompt": "fix my login bug\n", "cwd": str(box.root / "here")})
    done = box.run("hook", stdin=event, cwd=box.folder, env={"OCTOMIND_CONFIG_PATH": "octomind.toml"})
    assert done.out.startswith("=== Detected Files ===") and "=== Project ===" in done.out and "fix my" not in done.out
    assert 8000 < len(done.out) <= 10_000 and done.out.endswith("Mine.\n") and "AGENTS.md is cut short" in done.err
    assert not (box.root / "ran").exists()
    assert box.run("hook", "--config", "octomind.toml", stdin=event).out == "added\n"


@pytest.mark.parametrize(
    "args, stdin",
    [
        (["--bad"], "{}"),
        (["--format", "jsonl"], "{}"),
        ([], "not json"),
        ([], '{"prompt": 3}'),
        ([], '{"prompt": ""}'),
        (["nobody"], '{"prompt": "a"}'),
        (["--config", "gone"], '{"prompt": "a"}'),
        ([], '{"prompt": "a", "cwd": "/no/such"}'),
        ([], '{"prompt": "a", "cwd": "\\ud800"}'),
    ],
)
def test_hook_reports_a_failure_but_exits_0(box, args, stdin):
    done = box.run("hook", *args, stdin=stdin)
    assert done.out == "" and "Error" in done.err


@pytest.mark.parametrize(
    "prompt", ["yes", "Thanks, now commit it!", "/compact", "/compact keep login", "go ahead", "2", "a wombat?"]
)
def test_hook_is_silent_on_a_prompt_that_is_not_about_the_code(box, prompt):
    box.commit(files={"login.py": "def login(): pass  # yes: commit it now, go ahead and compact 2"})
    assert box.run("hook", stdin=json.dumps({"prompt": prompt})).out == ""
    assert "1: def login" in box.run("hook", stdin=json.dumps({"prompt": "/login is slow; yes"})).out


def test_hook_answers_gemini_cli_in_json(box):
    box.commit(files={"login.py": "def login(): pass"})
    plain = box.run("hook", stdin=json.dumps({"prompt": "fix login", "hook_event_name": "UserPromptSubmit"})).out
    for prompt, expected in (
        ("fix login", {"hookEventName": "BeforeAgent", "additionalContext": plain[:-1]}),
        ("yes", None),
    ):
        output = box.run("hook", stdin=json.dumps({"prompt": prompt, "hook_event_name": "BeforeAgent"})).out
        assert json.loads(output).get("hookSpecificOutput") == expected


def test_a_short_flags_name_may_be_a_value(box):
    assert "-q: cannot read" in box.run("context", "--config", "-q", "a task", code=2).err


def test_a_flag_that_follows_one_without_its_value_still_counts(box):
    error = box.events("context", "a task", "--config", code=2)[-1]
    assert error["message"] == "--config needs a value"


@pytest.mark.parametrize("flags", [["--hots", "codex"], ["--config", "--host", "codex"], ["--config", "--host"]])
def test_a_mistake_before_the_word_hook_does_not_erase_the_prompt(box, flags):
    assert flags[0] in box.run(*flags, "hook", stdin="{}", code=0).err
