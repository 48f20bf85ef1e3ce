"""Through a real gateway: the LiteLLM proxy in front of llama.cpp."""

import json

import pytest

from support.llama import KEY, LIVE, free_port, running
from support.wire import PROTOCOLS

GATEWAY_KEY = "sk-gateway-test-key"


@pytest.fixture(scope="module")
def gateway(llama, tmp_path_factory):
    home = tmp_path_factory.mktemp("litellm")
    behind = {"model": "hosted_vllm/smollm2", "api_base": f"{llama}/v1", "api_key": KEY}
    config = {
        "model_list": [{"model_name": "small", "litellm_params": behind}],
        "general_settings": {"master_key": GATEWAY_KEY},
        "litellm_settings": {"telemetry": False},
    }
    (home / "config.yaml").write_text(json.dumps(config))
    port = free_port()
    command = [LIVE / "gateway/bin/litellm", "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
    # With these it downloads none of its tables.
    tables = "MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"
    env = {"HOME": str(home), **{f"LITELLM_LOCAL_{name}": "True" for name in tables}}
    with running(command, env, f"http://127.0.0.1:{port}/health/liveliness"):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(autouse=True, params=PROTOCOLS)
def settings(box, gateway, request):
    box.env |= {"OCTOMIND_MODEL": "litellm:small", "LITELLM_API_KEY": GATEWAY_KEY}
    box.env["LITELLM_API_URL"] = f"{gateway}/v1/{request.param}"


def test_a_tool_call_makes_its_round_trip(box, bare):
    bare({"system": "", "tools": "search", "temperature": 0}, max_tokens=150)
    box.write("cities.txt", "Paris is sunny.")
    events = box.events("run", "Call the function search with query Paris.")
    [result] = [event for event in events if event["type"] == "tool_result"]
    assert "cities.txt:1: Paris is sunny." in result["text"]
    assert events[-1]["text"].strip()
    assert not events[-2]["estimated"]


def test_the_key_may_travel_in_a_header_of_the_gateways_own(box, bare):
    bare({"system": "You are a helpful assistant.", "tools": False, "temperature": 0}, max_tokens=100)
    del box.env["LITELLM_API_KEY"]
    box.run("run", "What is the capital of France?", code=3)
    box.env["LITELLM_CUSTOM_HEADERS"] = f"x-litellm-api-key: Bearer {GATEWAY_KEY}"
    assert "Paris" in box.run("run", "What is the capital of France?").out


def test_an_overflow_and_a_cut_off_answer_are_known_through_it(box, bare):
    bare({"tools": False, "temperature": 0}, max_tokens=3)
    assert "context is too large" in box.run("run", "many words " * 10_000, code=3).err
    assert "cut off" in box.run("run", "Tell a long story.", code=4).err
