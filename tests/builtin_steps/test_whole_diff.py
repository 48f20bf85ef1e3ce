"""Our model gets a diff whole, or the run says no."""

import os
import shlex

import pytest

REVIEW = "review my uncommitted changes"


def module(part, word):
    return "".join(f"def f{part}_{n}():\n    return {word}({n})\n\n\n" for n in range(100))


@pytest.fixture
def changed(box):
    box.commit(files={f"part{n}.py": module(n, "old") for n in range(12)} | {"yarn.lock": "a\n"})
    for n in range(12):
        box.write(f"part{n}.py", module(n, "new"))
    box.write("yarn.lock", "".join(f"package {n}\n" for n in range(90_000)))


@pytest.mark.parametrize("steps", [None, ["builtin:diff", "builtin:excerpts"]], ids=["asked for", "a step"])
def test_every_change_is_sent_but_for_a_generated_file(box, server, changed, steps):
    if steps:
        box.pipeline(*steps)
    assert "Left out: yarn.lock" in box.run("run", REVIEW).err
    assert server.sent().count("+    return new(") == 1200
    assert "yarn.lock (shown in part)" in server.sent()


def test_the_code_around_it_gives_way_and_the_diff_does_not(box, server, changed):
    box.git("checkout", "yarn.lock")
    box.config(context_tokens=23_000)
    assert "gathered context are cut" in box.run("run", REVIEW).err
    assert server.sent().count("+    return new(") == 1200


def test_a_diff_that_cannot_fit_fails_unless_the_user_sets_a_size(box, server, changed):
    box.config(context_tokens=10_000)
    assert "pass --tokens N" in box.run("run", REVIEW, code=2).err
    assert not server.requests
    box.run("run", "--tokens", "2000", REVIEW)


@pytest.mark.skipif(os.geteuid(), reason="needs to give a folder away")
def test_a_folder_that_git_refuses_fails_with_gits_remedy(box, server, changed):
    box.env["PATH"] = "/usr/bin:/bin"  # a git that knows of owners
    os.chown(box.root, 12345, -1)
    assert f"--add safe.directory {box.root}" in box.run("run", REVIEW, code=1).err


def test_a_hook_of_commit_all_sees_what_is_being_committed(box, changed):
    box.script(".git/hooks/pre-commit", f"echo a task | {shlex.join(box.command)} step diff --staged > ../seen")
    box.git("commit", "-qam", "All")
    assert "+    return new(" in (box.folder / "seen").read_text()


@pytest.mark.parametrize("task", ["review all my changes", "Review the git diff", "any bugs in my changes?"])
def test_new_source_goes_whole_and_new_data_is_only_named(box, server, task):
    box.commit(files={"a.py": ""})
    box.write("src/external/api.py", "".join(module(n, "new") for n in range(12)))
    box.write("customers.json", '[{"name": "wombat"}]')
    box.write("dump.sql", "INSERT wombat")
    assert "customers.json (untracked data), dump.sql" in box.run("run", task).err
    assert server.sent().count("+    return new(") == 1200 and "wombat" not in server.sent()


@pytest.mark.parametrize("task, sent", [("review this branch", "ab"), ("review my last commit", "b")])
def test_committed_work_is_sent_if_the_task_asks_for_it(box, server, task, sent):
    box.commit(files={"base.py": "base = 1\n"})
    box.git("branch", "-M", "main")
    box.git("checkout", "-qb", "work")
    for name in "ab":
        box.commit(files={f"{name}.py": f"{name} = 1\n"})
    box.run("run", task)
    assert "".join(name for name in ("a", "b", "base") if f"\n+{name} = 1" in server.sent()) == sent


def test_a_review_outside_a_repository_fails(box, server):
    assert "there is no diff" in box.run("run", REVIEW, code=1).err


def test_such_data_is_not_excerpted_either_unless_the_task_names_it(box):
    box.commit(files={"a.py": "def invoice(): pass\n"})
    box.write("customers.json", '[{"customer": "wombat", "invoice": 12}]')
    assert "wombat" not in box.run("context", "the customer's invoice is wrong").out
    assert "wombat" in box.run("context", "the invoice in customers.json is wrong").out
