"""Assert that the brief and `find`'s result reach each host's model. `run`, beside this file, starts it offline."""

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

from model import FOUND, Model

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
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
    }
    write(home / ".gemini/settings.json", settings)
    env = {"GEMINI_API_KEY": "none", "GOOGLE_GEMINI_BASE_URL": url, "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    return [modules / ".bin/gemini", "-m", "mock", "-p", TASK], env, project


def opencode(modules, home, project, url):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"m": {}}}
    settings = {"provider": {"mock": provider}, "enabled_providers": ["mock"], "share": "disabled"}
    write(home / ".config/opencode/opencode.json", settings | {"model": "mock/m", "small_model": "mock/m"})
    for folder in home / ".config/opencode", project / ".opencode":  # or it would start an npm install there
        (folder / "node_modules").mkdir()
        write(folder / "package-lock.json", {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}})
    names = "AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE"
    program = min(modules.glob("opencode-linux-*/bin/opencode"), key=lambda path: len(str(path)))
    return [program, "run", TASK], {f"OPENCODE_DISABLE_{name}": "1" for name in names}, project / "src"


def pi(modules, home, project, url):
    provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "none", "models": [{"id": "m"}]}
    write(home / ".pi/agent/models.json", {"providers": {"mock": provider}})
    command = [modules / ".bin/pi", "--approve", "--provider", "mock", "--model", "m", "-p", TASK]
    return command, {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}, project


HOSTS = {host.__name__: host for host in (codex, gemini, opencode, pi)}


def make_project(project):
    write(project / "src/login.py", f"{BRIEF}(name):\n    return name\n")
    write(project / "src/quokka.py", f"{FOUND}(food):\n    return food\n")
    shutil.copy(ROOT / "octomind.py", project)
    for place, example in SETTINGS.items():
        write(project / place, (ROOT / "examples/agents" / example).read_text())
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    subprocess.run(["git", "add", "src"], cwd=project, check=True)
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@invalid", "commit", "-qm", "Start"], cwd=project)


def is_served(name, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as folder, ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        home, project = Path(folder, "home"), Path(folder, "my project")
        make_project(project)
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        command, env, cwd = HOSTS[name](scratch / "node_modules", home, project, url)
        env |= {"HOME": str(home), "PATH": os.environ["PATH"], "PWD": str(cwd)}
        done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=180)
        server.shutdown()
    arrived = {"the brief": BRIEF in "".join(server.requests), "find's result": FOUND in "".join(server.requests)}
    print(f"{name}:", ", ".join(f"{what} {'arrived' if has else 'is MISSING'}" for what, has in arrived.items()))
    if not all(arrived.values()):
        print((done.stdout + done.stderr).decode(errors="replace")[-3000:])
    return all(arrived.values())


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w")) and name != "erspan0"]:
        sys.exit("start this through tests/hosts/run, which takes the network away")
    results = [is_served(name, Path(sys.argv[1]).resolve()) for name in sys.argv[2:] or HOSTS]
    sys.exit(not all(results))
