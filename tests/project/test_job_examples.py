"""The examples that run a whole job: from an issue to a commit, a conversion file by file, and a CI matrix."""

import json
import re
import shutil

import pytest
import yaml

from support.calc import edit
from support.sandbox import PRODUCT, ROOT
from support.wire import call, together


def done(*calls, answer="Done."):
    return together(*calls, call("done", answer=answer))


def run_workflow(box, name, *args, **options):
    return box.run("run", "--config", ROOT / f"examples/workflows/{name}.toml", "--allow", "edit", *args, **options)


@pytest.fixture(autouse=True)
def project(box):
    box.env |= {f"GIT_{who}_{what}": "a@invalid" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    box.write("pytest.ini", "[pytest]\npythonpath = .\n")
    box.write("tests/test_one.py", "from calc import total\n\ndef test_one():\n    assert total([2]) == 2\n")
    box.commit(files={"calc.py": "def total(items):\n    return max(items)\n"})


ISSUE = "The total is wrong\n\nFor 2 and 3 it gives 3.\n"
NEW_TEST = "from calc import total\n\ndef test_two():\n    assert total([2, 3]) == 5\n"
WRITES_TEST = done(edit("", NEW_TEST, "tests/test_two.py"))


def ship(box, code=0):
    return run_workflow(box, "issue-to-commit", "issue", stdin=ISSUE, code=code)


def test_the_readmes_workflow_commits_its_own_work_and_nothing_else(box, server):
    box.write("octomind.toml", re.search(r"(?s)```toml\n(.*?)```", (ROOT / "README.md").read_text())[1])
    assert "?? octomind.toml" in box.run("run", "--allow", "edit", "issue", ISSUE, code=1).err
    box.commit()
    server.script = [WRITES_TEST, done(edit("max", "sum"))]
    box.run("run", "--allow", "edit", "issue", ISSUE)
    assert box.git("show", "--format=%s", "--name-only") == b"The total is wrong\n\ncalc.py\ntests/test_two.py\n"


def test_an_issue_becomes_a_commit_once_the_reviewer_approves(box, server):
    server.script = [WRITES_TEST, done(edit("max(items)", "sum(list(items))")), "Not APPROVED: drop the list."]
    server.script += [done(edit("list(items)", "items")), "APPROVED"]
    ship(box)
    assert "+    return sum(list(items))" in server.sent(2) and "+def test_two():" in server.sent(2)
    assert "drop the list" in server.sent(3)
    assert "+    return sum(items)" in server.sent(4) and "list(items)" not in server.sent(4)
    assert box.git("show", "--format=%s", "--name-only") == b"The total is wrong\n\ncalc.py\ntests/test_two.py\n"
    assert box.git("status", "--short") == b""
    assert len((ROOT / "examples/workflows/issue-to-commit.toml").read_text().splitlines()) < 30


def test_work_that_is_never_approved_is_not_committed(box, server):
    server.script = [WRITES_TEST]
    for old, new in ("max", "sum"), ("items)\n", "items) + 0\n"), ("+ 0", "- 0"):
        server.script += [done(edit(old, new)), "No."]
    assert "max_iterations" in ship(box, code=1).err
    assert box.git("log", "--format=%s") == b"Start\n"


def test_the_tester_cannot_break_the_source_to_get_a_failure(box, server):
    server.script = [edit("max", "len"), "I cannot."]
    assert 'step "tester"' in ship(box, code=5).err
    assert box.git("status", "--short") == b""


def test_the_users_uncommitted_work_stays_out_of_the_commit(box, server):
    box.write("notes.txt", "mine\n")
    assert "notes.txt" in ship(box, code=1).err
    assert not server.requests


OLD = """import unittest

class Sums(unittest.TestCase):
    def test_one(self):
        self.assertEqual(1 + 1, 2)

    def test_two(self):
        self.assertEqual(2 + 2, 4)
"""
NEW = "def test_one():\n    assert 1 + 1 == 2\n\ndef test_two():\n    assert 2 + 2 == 4\n"


@pytest.mark.parametrize(
    "wrong",
    [NEW.partition("\n\n")[0], NEW.replace("4", "5"), f"{OLD}# Converted.\n"],
    ids=["drops a test", "fails", "is not converted"],
)
def test_each_file_is_converted_and_one_that_goes_wrong_is_taken_back(box, server, wrong):
    replies = {"tests/test_a.py": NEW, "tests/test_b.py": wrong, "tests/deep/test_é c.py": NEW}
    box.commit(files=dict.fromkeys(replies, OLD))

    def convert(handler):
        messages = handler.body["messages"]
        path = re.search(r"(?m)^tests/.*", messages[1]["content"])[0]
        handler.say(done(edit(OLD, replies[path], path)) if len(messages) == 2 else "I cannot.")

    server.script = [convert]
    job = "convert-each-file", "convert", "Use plain asserts."
    assert "tests/test_b.py: " in run_workflow(box, *job, code=5).err.partition("1 item of step")[2]
    assert [(box.root / path).read_text() for path in replies] == [NEW, OLD, NEW]
    assert "Use plain asserts." in server.sent(0)

    replies["tests/test_b.py"] = NEW
    server.requests.clear()
    for _ in range(2):  # the second time, nothing is left to do
        run_workflow(box, *job)
        assert (box.root / "tests/test_b.py").read_text() == NEW and len(server.requests) == 1


def test_the_converter_may_change_only_tests_and_they_run_once(box, server):
    box.commit(files={"tests/test_a.py": OLD})
    server.script = [
        edit("max", "len"),
        edit(OLD, NEW, "tests/test_a.py"),
        call("done", answer="Ok.", as_intended=True),
    ]
    error = run_workflow(box, "convert-each-file", "convert", "Use plain asserts.").err
    assert box.git("status", "--short") == b" M tests/test_a.py\n"
    assert error.count("[Check: pytest") == 1


MATRIX = yaml.safe_load((ROOT / "examples/ci/github-matrix.yml").read_text())
NUMBERS = MATRIX["jobs"]["share"]["strategy"]["matrix"]["number"]


def run_job(box, name, number=0, code=0):
    """Run a job's own script as GitHub does, in a fresh clone. Return the folder of its artifacts."""
    clone, temp = box.folder / f"{name}-{number}", box.folder / f"temp-{name}-{number}"
    box.git("clone", "-q", ".", clone)
    (temp / "shares").mkdir(parents=True)
    for patch in box.folder.glob("temp-share-*/*.patch"):
        shutil.copy(patch, temp / "shares")
    [step] = [step for step in MATRIX["jobs"][name]["steps"] if "octomind.py" in step.get("run", "")]
    values = {"${{ matrix.number }}": str(number), "${{ strategy.job-total }}": str(len(NUMBERS))}
    env = {key: values.get(value, value) for key, value in (MATRIX["env"] | step["env"]).items()}
    env = {key: value for key, value in env.items() if key not in ("OCTOMIND_MODEL", "ANTHROPIC_API_KEY")}
    box.command = ["bash", "-e", "-c", step["run"]]
    box.run(cwd=clone, env=env | {"RUNNER_TEMP": str(temp)}, code=code)
    return temp


def cited(body):
    report = json.dumps(body["messages"][1]["content"]).replace("\\n", "\n").partition("=== Report ===")[2]
    return sorted(set(re.findall(r"(src/f \d\.py):\d", report.partition("\n\n=== ")[0])))


def fixer(skipped="", extra=lambda paths: []):
    def reply(handler):
        paths = [path for path in cited(handler.body) if path != skipped]
        edits = [edit('raise OSError("no")', 'text = "no"\nraise OSError(text)', path) for path in paths]
        handler.say(done(*edits, *extra(paths)) if edits and len(handler.body["messages"]) == 2 else "I cannot.")

    return reply


def sources(box, count):
    shutil.copy(PRODUCT, box.root)
    box.commit(files={f"src/f {number}.py": 'raise OSError("no")\n' for number in range(count)})


def join(box, server, code=0):
    """Run the last job, apply its artifact, and return the files that it had to ask about."""
    server.requests.clear()
    server.script = [fixer()]
    box.git("apply", run_job(box, "join", code=code) / "migration.patch")
    assert all("OSError(text)" in path.read_text() for path in box.root.glob("src/f*"))
    return [path for body in server.requests for path in cited(body)]


def test_the_matrix_gives_each_file_to_one_job_and_the_last_job_fixes_the_rest(box, server):
    sources(box, 6)
    server.script = [fixer(skipped="src/f 4.py")]
    for number in NUMBERS:
        run_job(box, "share", number)
    shares = [cited(body) for body in server.requests if len(body["messages"]) == 2]
    assert shares == [["src/f 0.py", "src/f 4.py"], ["src/f 1.py", "src/f 5.py"], ["src/f 2.py"], ["src/f 3.py"]]
    assert join(box, server) == ["src/f 4.py"]
    assert len(box.git("status", "--short").splitlines()) == 6


def test_the_matrix_copes_with_a_conflict_a_clean_share_and_an_empty_one(box, server):
    box.write("src/sound.py", "pass\n")
    sources(box, 2)
    server.script = [fixer(extra=lambda paths: [edit("", paths[0], "NEWS")])]
    for number in NUMBERS:
        run_job(box, "share", number)
    assert len(server.requests) == 2
    assert join(box, server) == ["src/f 1.py"]
    assert (box.root / "NEWS").read_text().strip() == "src/f 0.py"


def test_the_matrix_fails_if_the_tests_do_and_still_hands_over_its_patch(box, server):
    box.write("calc.py", "def total(items):\n    return 0\n")
    sources(box, 1)
    server.script = [fixer()]
    run_job(box, "share", 1)
    join(box, server, code=5)
    assert "1 failed" in server.sent()
