"""Every file in examples/ and scripts/, run in a project that has copied them."""

import json
import shutil

import pytest

import octomind
from support.host import Host
from support.sandbox import PRODUCT, ROOT
from support.wire import call


@pytest.fixture(autouse=True)
def project(box):
    files = {"src/login form.rs": "fn login_user() {}\n", "src/debug.rs": "fn debug() {}\n", "README.md": "A demo.\n"}
    box.commit("Add the form", files | {"login.py": "import os  # TODO: log in\n"})
    box.write(".git/info/exclude", "/examples\n/scripts\n/octomind.py\n")
    shutil.copy(PRODUCT, box.root)
    for folder in "examples", "scripts":
        shutil.copytree(ROOT / folder, box.root / folder)


def example(box, command, name, *args, **options):
    return box.run(command, "--config", f"examples/{name}.toml", *args, **options)


def test_the_context_pipeline_informs_the_refiner_and_the_main_model(box, server):
    server.script = ["The brief.", "The answer."]
    done = example(box, "run", "pipelines/context-pipeline", "developer", "fix the login bug")
    assert "Step 1/2: detect_files" in done.err and "Step 2/2: git_context" in done.err
    assert all(
        words in server.sent()
        for words in ("fix the login bug", "--- src/login form.rs ---", "Add the form", "The brief.")
    )
    assert "debug.rs" not in server.sent() and server.requests[1]["temperature"] == 0.3


@pytest.mark.parametrize("task, heading", [("fix the login bug", "Bug"), ("add a debug page", "Feature")])
@pytest.mark.parametrize("in_git", [True, False])
def test_the_smart_pipeline_takes_each_branch_and_keeps_the_task(box, task, heading, in_git):
    if not in_git:
        shutil.rmtree(box.root / ".git")
    output = example(box, "context", "pipelines/smart-pipeline", task).out
    assert output.startswith(f"{task}\nTYPE:{heading.upper()}\n\n=== {heading} Context ===\n") and "A demo." in output


@pytest.mark.parametrize("task", ["-n", "*", "a\\nb %s", "login $(touch made)"])
def test_the_scripts_keep_any_task_outside_git(box, task):
    shutil.rmtree(box.root / ".git")
    output = example(box, "context", "pipelines/context-pipeline", stdin=task).out
    assert output.startswith(f"{task}\n\n=== Detected Files ===\n") and "(no history" in output
    assert ("src/login form.rs" in output) == ("login" in task) and not (box.root / "made").exists()


def test_review_diff(box, server):
    box.write("src/debug.rs", "fn debug() { panic!() }\n")
    example(box, "run", "review-diff", "reviewer", "Review this diff", "-", stdin=box.git("diff"))
    assert "+fn debug() { panic!() }" in server.sent()
    assert "=== Code ===\n--- src/debug.rs" in server.sent()
    assert [tool["function"]["name"] for tool in server.requests[0]["tools"]] == ["read", "search"]


def test_lint_each_file(box):
    output = example(box, "context", "pipelines/lint-each-file", "fix the login bug").out
    assert output.startswith("fix the login bug\n") and "login.py:1:8: F401" in output


def test_propose_and_check(box, server):
    server.script = ["Plan A", "No.\nVERDICT: AGAIN", "Plan B", "VERDICT: GO", "Done."]
    assert example(box, "run", "workflows/propose-and-check", "fix the login bug").out == "Done.\n"
    assert "Plan A" in server.sent(2) and "Plan B" in server.sent(4)


def test_python_step(box):
    assert example(box, "context", "pipelines/python-step", "fix the login bug").out.endswith(
        "=== Open Notes ===\nlogin.py:1: import os  # TODO: log in\n"
    )


def test_remote_steps_with_local_stand_ins_for_docker_and_ssh(box):
    box.script("../bin/docker", 'shift 6; exec "$@"')
    box.script("../bin/ssh", "exit 255")
    done = example(box, "context", "pipelines/remote-steps", "a task", env={"PATH": f"{box.folder}/bin:/usr/bin:/bin"})
    assert done.out.startswith(("a task\nLinux", "a task\nDarwin")) and 'optional step "staging" failed' in done.err


def test_hook_settings_work_and_survive_a_wrong_path(box):
    settings = json.loads((ROOT / "examples/agents/hook-settings.json").read_text())
    box.command = ["sh", "-c", settings["hooks"]["UserPromptSubmit"][0]["hooks"][0]["command"]]
    event = json.dumps({"prompt": "fix the login bug", "cwd": str(box.root)})
    assert "login.py" in box.run(stdin=event, env={"CLAUDE_PROJECT_DIR": str(box.root)}).out
    assert box.run(stdin=event, env={"CLAUDE_PROJECT_DIR": "/no/such"}).out == ""


def test_guess_names(box, server):
    server.script = ["login_user", "Done."]
    example(box, "run", "workflows/guess-names", "people cannot get in")
    assert "=== guess ===\nlogin_user\n\n=== Detected Files ===\nsrc/login form.rs" in server.sent()


def test_tests_as_a_tool(box, server):
    box.write("test_it.py", "def test_it():\n    assert 1 + 1 == 3\n")
    server.script = [call("run_tests"), call("edit", path="test_it.py", old="3", new="2"), "I cannot."]
    example(box, "run", "tests-as-a-tool", "--allow", "edit", "a task", code=5)
    assert "1 failed" in server.sent(1) and "== 3" in (box.root / "test_it.py").read_text()


def test_fix_in_ci_prints_the_patch(box, server):
    box.commit(files={"calc.py": "SUM = 3\n", "tests/test_calc.py": "import calc\nassert calc.SUM == 2\n"})
    server.script = [call("edit", path="calc.py", old="3", new="2"), "Fixed."]
    box.command = ["examples/fix-in-ci.sh"]
    assert "fetch-depth" in box.run("python3 -m tests.test_calc", code=2).err
    box.git("update-ref", "refs/remotes/origin/main", "HEAD")
    patch = box.run("date > junit.xml; python3 -m tests.test_calc").out
    assert patch.endswith("-SUM = 3\n+SUM = 2\n") and patch.count("diff --git") == 1


@pytest.fixture
def branch(box):
    box.git("update-ref", "refs/remotes/origin/main", "HEAD")
    box.commit("Greet the user", {"login.py": "def greet(name):\n    print(nme)\n"})


def test_fix_in_ci_tells_the_model_what_the_branch_meant(box, server, branch):
    box.command = ["examples/fix-in-ci.sh"]
    box.run("false", code=5)
    assert "\n- Greet the user\n" in server.sent()
    assert "\n+def greet(name):\n" in server.sent()


def test_a_branchs_findings_are_json_whose_lines_exist(box, server, branch):
    server.script = [json.dumps({"findings": [{"path": "login.py", "line": n, "problem": "nme"}]}) for n in (9, 2)]
    done = example(box, "run", "review-branch", "reviewer", "Review this branch")
    assert json.loads(done.out)["findings"][0]["line"] == 2
    assert "do not exist: login.py:9" in server.sent()


def test_triage_gives_a_label_and_files(box, server):
    server.script = ['{"label": "crash", "files": []}', '{"label": "bug", "files": ["login.py"]}']
    assert json.loads(example(box, "run", "triage", "triager", stdin="login fails").out)["label"] == "bug"


def test_a_commit_message_has_a_short_subject(box, server):
    box.write("login.py", "staged = 1\n")
    box.git("add", "login.py")
    server.script = ["Long " * 20, "```\nStage it\n```", "Stage it\n\nWhy."]
    assert example(box, "run", "commit-message", "committer", "Write the message").out == "Stage it\n\nWhy.\n"
    assert "+staged = 1" in server.sent(0)


def test_with_nothing_staged_no_model_is_asked_for_a_message(box, server):
    assert "nothing is staged" in example(box, "run", "commit-message", "committer", "Write the message", code=1).err
    assert not server.requests


def servers_in(name):
    text = (ROOT / "examples/agents" / name).read_text()
    settings = octomind.toml_parser().loads(text) if name.endswith(".toml") else json.loads(text)
    return settings, (settings.get("mcpServers") or settings["mcp_servers"])["octomind"]


@pytest.mark.parametrize(
    "name", ["claude-code-mcp.json", "codex-config.toml", "cursor-mcp.json", "gemini-settings.json", "pi-mcp.json"]
)
def test_the_settings_for_other_agents_start_our_server(box, name):
    own = servers_in(name)[1]
    box.command = [word.replace("${workspaceFolder}", str(box.root)) for word in (own["command"], *own["args"][:-1])]
    with Host(box) as host:
        assert own["args"][-1] == "mcp" and "login.py" in host.text("find", task="login")


def test_geminis_hook(box):
    box.command = ["sh", "-c", servers_in("gemini-settings.json")[0]["hooks"]["BeforeAgent"][0]["hooks"][0]["command"]]
    event = json.dumps({"prompt": "fix the login bug", "hook_event_name": "BeforeAgent"})
    output = box.run(stdin=event, env={"GEMINI_PROJECT_DIR": str(box.root)}).out
    assert "login.py" in json.loads(output)["hookSpecificOutput"]["additionalContext"]


def test_the_guarded_role_formats_refuses_a_push_and_commits_only_its_own_work(box, server):
    box.env |= {f"GIT_{who}_{what}": "a@invalid" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    box.write("README.md", "mine\n")
    server.script = [
        call("edit", path="it's new.py", old="", new="x=( 1 )"),
        call("shell", command="git push"),
        call("shell", command="git rm login.py"),
        "Add x",
    ]
    example(box, "run", "guarded", "--allow", "edit,shell", "--verify", "true", "add x")
    assert "Leave pushing to the user." in server.sent()
    assert box.git("show", "--format=%s").decode().startswith("Add x\n")
    assert box.git("show", "HEAD:it's new.py") == b"x = 1\n"
    assert box.git("status", "--short") == b" M README.md\n"


def test_pre_commit_hands_fix_the_staged_names(box, server):
    box.write(".pre-commit-config.yaml", (ROOT / "examples/ci/pre-commit-config.yaml").read_text())
    box.write("my $new.py", "import sys\n")
    box.git("add", ".")
    server.script = [call("edit", path="my $new.py", old="import sys\n", new=""), "Mended."]
    box.command = ["pre-commit", "run"]
    assert "files were modified by this hook" in box.run(code=1).out
    assert "login.py:1" not in server.sent(0)
    box.git("add", ".")
    box.run()
