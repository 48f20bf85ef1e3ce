"""Try each agent as a host of our hook and our `find`, and as the worker of `fix --agent`.

`run`, beside this file, starts this offline.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

from model import ANSWER, FOUND, Call, Model, call_find

ROOT = Path(__file__).resolve().parents[2]
TASK = "fix the login bug"
BRIEF = "def login_user"
SETTINGS = {
    ".codex/hooks.json": "codex-hooks.json",
    ".codex/config.toml": "codex-config.toml",
    ".gemini/settings.json": "gemini-settings.json",
    "opencode.json": "opencode.json",
    ".opencode/plugins/octomind.js": "opencode-plugin.js",
    ".pi/mcp.json": "pi-mcp.json",
    ".pi/extensions/octomind.js": "pi-extension.js",
}
CODEX_FEATURES = "plugins remote_plugin apps daemon_auto_start daemon_updates in_app_updates api_key_model_discovery"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def codex(modules, home, project, url):
    lines = ['model_provider = "mock"', "check_for_update_on_startup = false"]
    lines += ["analytics.enabled = false", "feedback.enabled = false"]
    lines += [f'otel.{name} = "none"' for name in ("exporter", "trace_exporter", "metrics_exporter")]
    lines += [f"features.{name} = false" for name in CODEX_FEATURES.split()]
    lines += [f'model_providers.mock = {{ name = "mock", base_url = "{url}/v1", wire_api = "responses" }}']
    write(home / ".codex/config.toml", "\n".join([*lines, f'[projects."{project}"]', 'trust_level = "trusted"']))
    return [modules / ".bin/codex", "exec", "--dangerously-bypass-hook-trust", TASK], {}, project / "src"


def gemini(modules, home, project, url):
    settings = {
        "model": {"name": "mock"},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
    }
    write(home / ".gemini/settings.json", settings)
    env = {"GEMINI_API_KEY": "none", "GOOGLE_GEMINI_BASE_URL": url, "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    return [modules / ".bin/gemini", "-p", TASK], env, project


def opencode(modules, home, project, url):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"m": {}}}
    settings = {"provider": {"mock": provider}, "enabled_providers": ["mock"], "share": "disabled"}
    write(home / ".config/opencode/opencode.json", settings | {"model": "mock/m", "small_model": "mock/m"})
    for folder in home / ".config/opencode", project / ".opencode":  # or it would start an npm install there
        (folder / "node_modules").mkdir(parents=True)
        write(folder / "package-lock.json", {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}})
    names = "AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE"
    program = min(modules.glob("opencode-linux-*/bin/opencode"), key=lambda path: len(str(path)))
    return [program, "run", TASK], {f"OPENCODE_DISABLE_{name}": "1" for name in names}, project / "src"


def pi(modules, home, project, url):
    provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "none", "models": [{"id": "m"}]}
    write(home / ".pi/agent/models.json", {"providers": {"mock": provider}})
    write(home / ".pi/agent/settings.json", {"defaultProvider": "mock", "defaultModel": "m"})
    return [modules / ".bin/pi", "--approve", "-p", TASK], {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}, project


HOSTS = {set_up.__name__: set_up for set_up in (codex, gemini, opencode, pi)}
CHECK = "python3 -B test_calc.py"
BROKEN, FIXED = "TOTAL = max([2, 3])", "TOTAL = sum([2, 3])"
PATCH = f"*** Begin Patch\n*** Update File: calc.py\n@@\n-{BROKEN}\n+{FIXED}\n*** End Patch"
# The command for --agent, and the call of that agent's own editing tool that fixes the check.
WORKERS = {
    "codex": (
        "codex exec --sandbox workspace-write",
        Call("exec", f"text(await tools.apply_patch({json.dumps(PATCH)}))"),
    ),
    "gemini": (
        "gemini --approval-mode auto_edit",
        Call("replace", {"file_path": "calc.py", "instruction": "Add up.", "old_string": BROKEN, "new_string": FIXED}),
    ),
    "pi": ("pi -p", Call("edit", {"path": "calc.py", "edits": [{"oldText": BROKEN, "newText": FIXED}]})),
}


def commit(project, files):
    for name, content in files.items():
        write(project / name, content)
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    subprocess.run(["git", "add", *files], cwd=project, check=True)
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@invalid", "commit", "-qm", "Start"], cwd=project)


class Trial:
    """A new project and home folder, in which one agent is set up to use a scripted model."""

    def __init__(self, name, scratch, folder, server):
        home, self.project = folder / "home", folder / "my project"
        self.project.mkdir()
        shutil.copy(ROOT / "octomind.py", self.project)
        self.server = server
        modules = scratch / "node_modules"
        url = f"http://127.0.0.1:{server.server_port}"
        self.command, self.env, self.cwd = HOSTS[name](modules, home, self.project, url)
        self.env |= {"HOME": str(home), "PATH": f"{modules}/.bin:{os.environ['PATH']}"}
        self.output = ""

    def run(self, command, cwd):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace"}
        done = subprocess.run(command, cwd=cwd, env=self.env | {"PWD": str(cwd)}, timeout=180, **options)
        self.output += done.stdout + done.stderr
        return done

    def was_sent(self, text):
        return any(text in body for body in self.server.requests)


def host(name, trial):
    sources = {
        "src/login.py": f"{BRIEF}(name):\n    return name\n",
        "src/quokka.py": f"{FOUND}(food):\n    return food\n",
    }
    commit(trial.project, sources)
    for place, example in SETTINGS.items():
        write(trial.project / place, (ROOT / "examples/agents" / example).read_text())
    trial.server.choose_call = call_find
    trial.run(trial.command, trial.cwd)
    return {"the brief arrives": trial.was_sent(BRIEF), "find's result arrives": trial.was_sent(FOUND)}


def worker(name, trial):
    agent, edit = WORKERS[name]
    commit(trial.project, {"calc.py": f"{BROKEN}\n", "test_calc.py": "import calc\nassert calc.TOTAL == 2 + 3\n"})
    trial.server.choose_call = lambda body: None if FIXED in body else edit
    done = trial.run([sys.executable, "octomind.py", "fix", CHECK, "--agent", agent], trial.project)
    fixed = (trial.project / "calc.py").read_text()
    trial.run([sys.executable, "octomind.py", "undo"], trial.project)
    return {
        "the report and the code arrive": trial.was_sent("AssertionError") and trial.was_sent(f"1: {BROKEN}"),
        "the check passes": done.returncode == 0 and fixed == f"{FIXED}\n",
        "stdout is the answer": done.stdout == f"{ANSWER}\n",
        "undo works": fixed != (trial.project / "calc.py").read_text() == f"{BROKEN}\n",
    }


def passes(part, name, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as folder, ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        trial = Trial(name, scratch, Path(folder), server)
        facts = part(name, trial)
        server.shutdown()
    print(
        f"{name} as a {part.__name__}:",
        ", ".join(fact if holds else f"NOT SO: {fact}" for fact, holds in facts.items()),
    )
    if not all(facts.values()):
        print(trial.output[-3000:])
    return all(facts.values())


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w")) and name != "erspan0"]:
        sys.exit("start this through tests/hosts/run, which takes the network away")
    scratch, names = Path(sys.argv[1]).resolve(), sys.argv[2:] or HOSTS
    results = [passes(host, name, scratch) for name in names]
    results += [passes(worker, name, scratch) for name in names if name in WORKERS]
    sys.exit(not all(results))
