"""Against real Ollama, whose default window is 4,096 tokens, with a 135M model."""

import subprocess

import pytest

from support.llama import LIVE, free_port, running
from support.wire import call

OLLAMA = LIVE / "ollama/bin/ollama"
TEMPLATE = """{{- if .Tools }}<|im_start|>system
Call functions as JSON: {{ range .Tools }}{{ . }}{{ end }}<|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ range .ToolCalls }}
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
NOTES = "the cat sat on a mat. "  # seven tokens


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if (LIVE / "refused").exists():
        pytest.skip((LIVE / "refused").read_text())
    home = tmp_path_factory.mktemp("ollama")
    env = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_NO_CLOUD": "1", "PATH": "/usr/bin"}
    (home / "Modelfile").write_text(f'FROM {LIVE}/model.gguf\nTEMPLATE """{TEMPLATE}"""\nPARAMETER num_thread 2\n')
    with running([OLLAMA, "serve"], env, f"http://{env['OLLAMA_HOST']}"):
        subprocess.run([OLLAMA, "create", "smol"], cwd=home, env=env, check=True)
        yield env["OLLAMA_HOST"]
        subprocess.run([OLLAMA, "stop", "smol"], env=env, check=True)


@pytest.fixture(autouse=True)
def model(box, bare, host):
    box.env |= {"OCTOMIND_MODEL": "ollama:smol", "OLLAMA_HOST": host}
    bare({"system": "Be brief.", "tools": False, "temperature": 0}, max_tokens=20)


def usage(events):
    return [event["input_tokens"] for event in events if event["type"] == "usage"]


def test_a_conversation_past_the_default_window_is_read_whole(box):
    for _ in range(2):
        events = box.events("run", "-n", "s", NOTES * 350, code=(0, 4))
    assert usage(events)[0] > 4900


def test_a_message_past_the_models_own_window_is_refused(box):
    assert "context is too large" in box.run("run", NOTES * 2000, code=3).err


def test_its_chat_completions_cut_a_request_and_that_is_noticed(box, host):
    env = {"OLLAMA_API_URL": f"http://{host}/v1/chat/completions"}
    assert "read only" in box.run("run", NOTES * 2000, env=env, code=3).err


def test_a_history_with_a_call_and_its_result_is_taken(box, server, bare):
    bare({"system": "", "tools": "search", "temperature": 0}, max_tokens=20)
    server.script = [call("search", query="Paris"), "Nothing."]
    box.run("run", "-m", "mock:m", "-n", "s", "Find Paris.")
    assert usage(box.events("run", "-m", "ollama:smol", "-r", "s", "Say hello.", code=(0, 4)))[0] > 100
