"""@shot.png in a task sends the image, in the form that each official SDK's types describe."""

import base64
import random

import anthropic.types
import openai.types.chat
import openai.types.responses
import pytest
from pydantic import TypeAdapter

from support.server import fail

PNG = b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(900_000)
TYPES = {
    "chat/completions": ("messages", openai.types.chat.ChatCompletionContentPartParam),
    "messages": ("messages", anthropic.types.ContentBlockParam),
    "responses": ("input", openai.types.responses.ResponseInputContentParam),
}


def test_an_image_is_sent_and_survives_a_resume(box, server, bare, protocol):
    box.write("my shot.png", PNG)
    box.run("run", "-n", "s", r"why is @my\ shot.png red?")
    (box.root / "my shot.png").unlink()
    box.run("run", "-r", "s", "and now?")
    key, kind = TYPES[protocol]
    for request in server.requests:
        parts = next(message["content"] for message in request[key] if message["role"] == "user")
        assert len([TypeAdapter(kind).validate_python(part) for part in parts]) == 2
        assert base64.b64encode(PNG).decode() in str(parts) and "image/png" in str(parts)


@pytest.mark.parametrize(
    "data, words", [(None, "no image"), (b"text", "must be a PNG"), (PNG * 5, "3.5 MiB")], ids=range(3)
)
def test_a_bad_image_is_refused_before_any_call(box, server, data, words):
    if data:
        box.write("shot.png", data)
    assert words in box.run("run", "look at @shot.png.", code=2).err
    assert not server.requests


def test_a_model_that_takes_none_gives_a_clear_error_and_the_session_goes_on(box, server, bare):
    box.write("shot.png", PNG)
    server.script = ["Hello.", fail(400, "unknown variant `image_url`, expected `text`"), "Fine."]
    box.run("run", "-n", "s", "a task")
    assert "takes no images" in box.run("run", "-r", "s", "look at @shot.png", code=3).err
    box.run("run", "-r", "s", "it is red")
    assert "image_url" not in server.sent()


def test_a_screenshot_as_macos_names_it_is_sent(box, server, bare):
    box.write("Shot at 3.04\u202fPM.png", PNG)
    box.run("run", "why is @Shot\\ at\\ 3.04\u202fPM.png red?")
    assert "data:image/png" in server.sent()


@pytest.mark.parametrize("refusal", [fail(413, "request_too_large"), fail(400, "this model takes no image input")])
def test_old_images_give_way_before_the_users_words(box, server, bare, refusal):
    box.write("shot.png", PNG)
    server.script = ["Red.", refusal, "Fine."]
    box.run("run", "-n", "s", "look at @shot.png")
    box.run("run", "-r", "s", "and now?")
    box.run("run", "-r", "s", "and then?")
    assert "look at @shot.png" in server.sent() and "data:image" not in server.sent()
    assert len(server.requests) == 4


@pytest.mark.parametrize("mention", ['@"my shot.png"', "(@a.png)", "`@a.png`"])
def test_a_name_may_stand_in_quotes_or_brackets(box, server, bare, mention):
    box.write("my shot.png", PNG)
    box.write("a.png", PNG)
    box.run("run", f"why is {mention} red, and not `@assets/logo.png`?")
    assert server.sent().count("data:image/png") == 1
