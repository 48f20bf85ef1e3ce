"""scripts/review.py, and the formats that its findings become."""

import json
import re
import shutil
import sys

import pytest

from support.sandbox import PRODUCT, ROOT
from support.server import fail

FINDING = {"path": "a, b.py", "line": 2, "severity": "medium", "problem": "100% wrong\n::stop-commands::x"}


@pytest.fixture(autouse=True)
def branch(box):
    shutil.copy(PRODUCT, box.root)
    box.commit(files={"a, b.py": "".join(f"old{n} = 1\n" for n in range(50))})
    box.git("update-ref", "refs/remotes/origin/trunk", "HEAD")
    box.commit(files={"a, b.py": (box.root / "a, b.py").read_text().replace("old1 =", "new1 =")})
    box.env["GITHUB_BASE_REF"] = "trunk"
    box.command = [sys.executable, ROOT / "scripts/review.py"]


def answer(*findings):
    return json.dumps({"findings": findings})


@pytest.mark.parametrize("flags, code", [([], 0), (["--fail-on", "medium"], 1), (["--fail-on", "never"], 0)])
def test_a_finding_must_lie_in_the_diff_and_fails_the_job_from_a_level(box, server, flags, code):
    server.script = [answer(FINDING | {"line": 40}), answer(FINDING)]
    assert json.loads(box.run(*flags, code=code).out) == {"findings": [FINDING]}
    assert "not in the patch: a, b.py:40" in server.sent()
    assert "+new1 = 1" in server.sent(0)


def test_a_large_diff_is_reviewed_whole_in_parts(box, server):
    lines = [f"++ b/line{n} = {n}" for n in range(600)]
    box.commit(files={"big.py": "\n".join(lines), "yarn.lock": "locked\n"})
    server.script = [answer()]
    box.run("--part-tokens", "1000")
    sent = "".join(request["messages"][-1]["content"] for request in server.requests)
    assert re.findall(r"(?m)^\+(\+\+ b/line.*)", sent) == lines and "+locked" not in sent
    for start, first in re.findall(r"\+(\d+),\d+ @@\n\+\+\+ b/line(\d+)", sent):
        assert int(start) == int(first) + 1
    assert 3 < len(server.requests) < 7


def test_gitlabs_base_is_taken_and_no_change_costs_no_call(box, server):
    env = {"CI_MERGE_REQUEST_DIFF_BASE_SHA": box.git("rev-parse", "HEAD").decode().strip()}
    assert json.loads(box.run(env=env).out) == {"findings": []}
    assert not server.requests


def test_a_review_that_cannot_be_finished_is_no_pass(box, server):
    server.script = [fail(401, "no")]
    assert box.run(code=3).out == ""
    assert "cannot compare" in box.run("--base", "gone", code=2).err


def test_the_formats(box):
    box.command = [sys.executable, ROOT / "scripts/convert_findings.py"]
    github, gitlab, sarif = (box.run(name, stdin=answer(FINDING)).out for name in ("github", "gitlab", "sarif"))
    assert github == "::warning file=a%2C b.py,line=2::100%25 wrong%0A::stop-commands::x\n"
    assert json.loads(gitlab)[0]["location"] == {"path": "a, b.py", "lines": {"begin": 2}}
    assert json.loads(sarif)["runs"][0]["results"][0]["level"] == "warning"
    assert "did review.py fail?" in box.run("sarif", code=1).err


def test_source_that_is_named_like_a_lock_file_is_reviewed_and_unreadable_text_fails(box, server):
    box.commit(files={"file-lock.py": "held = 1\n", "package-lock.json": "{}\n"})
    server.script = [answer()]
    assert "Skipped: package-lock.json" in box.run().err
    assert "+held = 1" in server.sent()
    box.commit(files={"a.sql": "DROP TABLE a;".encode("utf-16")})
    assert "UTF-16" in box.run(code=2).err


@pytest.mark.parametrize("name", ["prod.tfvars", "chart/templates/secret.yaml", ".env"])
def test_a_secret_file_fails_the_gate_until_it_is_skipped(box, server, name):
    box.commit(files={name: "size = hidden\n"})
    server.script = [answer()]
    assert f"{name} (may hold secrets)" in box.run(code=2).err
    box.run("--skip", name)
    assert "+new1 = 1" in server.sent() and "hidden" not in server.sent()


def test_a_manifest_that_is_named_like_a_lock_file_is_reviewed(box, server):
    box.commit(files={"k8s/distributed-lock.yaml": "ttl: 0\n"})
    server.script = [answer()]
    box.run()
    assert "+ttl: 0" in server.sent()


def test_many_images_pass_and_do_not_hide_a_script(box, server):
    box.commit(files={f"assets/icons/a-rather-long-name-{n}.png": b"\x89PNG\0" for n in range(60)})
    server.script = [answer()]
    box.run()
    box.commit(files={"setup.ps1": "rm -r C:".encode("utf-16")})
    assert "setup.ps1 (UTF-16" in box.run(code=2).err


def test_of_a_renamed_file_only_the_change_is_reviewed(box, server):
    box.git("mv", "a, b.py", "c.py")
    box.commit(files={"d.py": "d = 1\n"})
    server.script = [answer()]
    box.run()
    assert "+++ b/c.py" in server.sent() and "+new1 = 1" in server.sent() and "+old30" not in server.sent()


def test_without_variables_the_base_is_origins_default_branch(box, server):
    box.git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/trunk")
    server.script = [answer()]
    box.run(env={"GITHUB_BASE_REF": ""})
    assert "+new1 = 1" in server.sent()
