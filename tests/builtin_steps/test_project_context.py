"""The rules and the test command that go with a task."""

import re

import pytest

from support.sandbox import section

CODE = "def quokka(): pass\n"


def test_rules_come_from_the_root_down_to_the_user_and_to_each_shown_file(box):
    rules = ["AGENTS.md", "CLAUDE.md", "a/CLAUDE.md", "a/b/AGENTS.md", "here/AGENTS.md", "other/AGENTS.md"]
    box.commit(files=dict.fromkeys(rules, "A rule.\n" * 900) | {"a/b/code.py": CODE})
    done = box.run("context", "the quokka", cwd=box.root / "here")
    project = section(done.out, "Project")
    assert re.findall("--- (.*) ---", project) == ["AGENTS.md", "a/CLAUDE.md", "a/b/AGENTS.md", "here/AGENTS.md"]
    assert project.count("A rule.") == 3600 and "Warning" not in done.err


def test_past_32_kib_the_long_file_is_cut_with_a_warning(box):
    box.commit(files={"AGENTS.md": "A rule.\n" * 9000, "a/AGENTS.md": "Mine.", "a/code.py": CODE})
    done = box.run("context", "the quokka")
    assert 32_000 < len(section(done.out, "Project")) < 33_000 and done.out.endswith("Mine.\n")
    assert "AGENTS.md is cut short" in done.err


@pytest.mark.parametrize(
    "files, command",
    [
        ({"pyproject.toml": "pytest", "uv.lock": ""}, "uv run pytest"),
        ({"pkg/pytest.ini": "", ".venv/bin/pytest": "", ".gitignore": ".venv"}, "cd pkg && ../.venv/bin/pytest"),
        ({"go.mod": "", "pkg/package.json": '{"test": "jest"}', "pnpm-lock.yaml": ""}, "cd pkg && pnpm test"),
        ({"package.json": '{"test": "jest"}', "yarn.lock": "", "pkg/package.json": "{}"}, "yarn test"),
        ({"package.json": '{"test": "jest"}', "tests/runtests.py": ""}, "tests/runtests.py"),
        ({"Justfile": "test *args:\n  x"}, "just test"),
        ({"justfile": "test-unit:\n  x", "pytest.toml": ""}, "pytest"),
        (
            {"CMakeLists.txt": "enable_testing()"},
            "cmake -B build && cmake --build build && ctest --test-dir build --no-tests=error",
        ),
    ],
)
def test_the_test_command_is_that_of_the_nearest_manifest(box, files, command):
    for runner in "pnpm", "yarn":
        box.script(f"../bin/{runner}", "")
    box.env["PATH"] += f":{box.folder}/bin"
    box.commit(files=files | {"pkg/src/code." + ("js" if "pkg/package.json" in files else "py"): CODE})
    assert f"\nTests: {command}\n" in box.run("context", "the quokka").out


def test_a_runner_that_the_machine_lacks_is_not_named(box):
    box.commit(files={"pytest.ini": "", "uv.lock": ""})
    assert "Tests: pytest\n" in box.run("step", "project-context", stdin="a task", env={"PATH": ""}).out
