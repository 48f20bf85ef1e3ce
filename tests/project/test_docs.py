"""The manual's commands run, its TOML loads, its links lead somewhere, and it names every key."""

import re
import shutil
import sys

import pytest

import octomind
from support.sandbox import PRODUCT, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", MANUAL)


@pytest.fixture
def project(box):
    box.commit(files={"login.py": "def login(): pass\n"})
    shutil.copy(PRODUCT, box.root)


# Blocks marked `console` install, benchmark or run this suite, so they are left to their own tests.
@pytest.mark.parametrize("commands", blocks("sh"))
def test_commands(box, server, stands_by, project, commands):
    env = {"ANTHROPIC_API_URL": f"{server.url}/v1/messages", "ANTHROPIC_API_KEY": "stand-in"}
    box.command = ["bash", "-euo", "pipefail", "-c", commands]
    assert box.run(env=env).out.strip()


@pytest.mark.parametrize("code", blocks("python"))
def test_python(box, project, code):
    box.command = [sys.executable, "-c", code]
    assert "login.py" in box.run().out


@pytest.mark.parametrize("config", blocks("toml"))
def test_toml(box, config):
    box.write("octomind.toml", config)
    assert box.run("check").err == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()


def test_every_key_flag_event_and_signal_is_documented():
    keys = {*octomind.SETTINGS, *octomind.ROLE_KEYS, *octomind.LAYER_KEYS, *octomind.step_keys(str)}
    names = {*keys, *octomind.FLAGS, *octomind.JSON_FIELDS, *octomind.WEIGHTS} - {"--help", "--version"}
    assert not {name for name in names if f"`{name}" not in MANUAL}
