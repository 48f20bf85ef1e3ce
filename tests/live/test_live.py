"""Against a real server: llama.cpp with a 135M model. It proves the plumbing, not the answers."""

import json

import pytest

from support.llama import KEY, serve
from support.sandbox import ROOT
from support.wire import PROTOCOLS


@pytest.fixture(autouse=True)
def model(box):
    box.env |= {"OCTOMIND_MODEL": "local:smollm2", "LOCAL_API_KEY": KEY}


def test_the_example_pipeline_in_a_clone_of_this_project(box):
    box.write("../home/.gitconfig", "[safe]\ndirectory = *\n")  # CI's checkout may have another owner
    box.git("clone", "-q", ROOT, ".")
    # A model this small calls tools at random and may ramble for ever, so the server allows one sentence.
    config = (ROOT / "examples/pipelines/context-pipeline.toml").read_text()
    box.write("octomind.toml", config.replace("[[roles]]", "[[roles]]\ntools = false"))
    task = "the retry wait ignores the deadline"
    with serve(box.home, "--grammar", 'root ::= [A-Z] [a-z ,]{20,200} "."') as url:
        done = box.run("run", "developer", task, env={"LOCAL_API_URL": f"{url}/v1/chat/completions"})
    assert all(
        words in done.err
        for words in ("1/2: detect_files", "2/2: git_context", "1/1: refine", "[Model: local:smollm2]")
    )
    assert done.out.strip() and "estimated" not in done.err
    records = map(json.loads, box.sessions()[0].read_text().splitlines())
    sent = next(record["text"] for record in records if record["type"] == "message")
    best = sent.partition("=== Detected Files ===\n")[2].partition("\n")[0]
    assert sent.startswith(task) and box.git("log", "-1", "--format=%s", "--", best).decode() in sent
    assert sent.partition("=== Refined Task ===\n")[2].strip()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_answer_streams(box, llama, bare, protocol):
    bare({"system": "You are a helpful assistant.", "tools": False, "temperature": 0}, max_tokens=100)
    events = box.events("run", "What is the capital of France?", env={"LOCAL_API_URL": f"{llama}/v1/{protocol}"})
    texts = [event["text"] for event in events if event["type"] == "text"]
    assert len(texts) > 1 and "".join(texts) == events[-1]["text"]
    assert events[-2]["input_tokens"] > 0 and not events[-2]["estimated"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_tool_call_makes_its_round_trip(box, llama, bare, protocol):
    bare({"system": "", "tools": "search", "temperature": 0}, max_tokens=150)
    box.write("cities.txt", "Paris is sunny.")
    events = box.events(
        "run", "Call the function search with query Paris.", env={"LOCAL_API_URL": f"{llama}/v1/{protocol}"}
    )
    [result] = [event for event in events if event["type"] == "tool_result"]
    assert result["ok"] and "cities.txt:1: Paris is sunny." in result["text"] and events[-1]["type"] == "result"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_real_failures(box, llama, bare, protocol):
    box.env["LOCAL_API_URL"] = f"{llama}/v1/{protocol}"
    bare({"tools": False, "temperature": 0}, max_tokens=3)
    assert "check LOCAL_API_KEY" in box.run("run", "a task", env={"LOCAL_API_KEY": "wrong"}, code=3).err
    assert "context is too large" in box.run("run", "many words " * 10_000, code=3).err
    assert "cut off" in box.run("run", "Tell a long story.", code=4).err


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_conversation_overflows_a_small_window_compacts_and_goes_on(box, bare, protocol):
    bare({"system": "Be brief.", "tools": False, "temperature": 0})
    with serve(box.home, "-c", "1024", "--grammar", 'root ::= [A-Z] [a-z ,]{20,60} "."') as url:
        box.env["LOCAL_API_URL"] = f"{url}/v1/{protocol}"
        runs = [box.run("run", "-n", "s", f"Note {n}: " + f"the cat {n} sat on a mat. " * 30) for n in range(6)]
    assert all(run.out.strip() for run in runs) and any("Compacted" in run.err for run in runs)
