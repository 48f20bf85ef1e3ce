import re

import pytest

from support.sandbox import section

HEADINGS = ["=== Detected Files ===", "=== Code ===", "=== Recent Changes ===", "=== Project ==="]


def long_module(needle_at):
    methods = (f"    def step_{n}(self):\n" + f"        value = {n}\n" * 50 for n in range(60))
    lines = ("class Engine:\n" + "".join(methods)).split("\n")
    lines[needle_at - 1] = "        release_quokka()"
    return "\n".join(lines)


def test_the_default_pipeline_adds_four_sections_to_the_whole_task(box):
    box.commit(
        "Add login",
        {
            "login.py": "def login():\n    pass\n",
            "pyproject.toml": "[tool.pytest]",
            "AGENTS.md": "Use tabs.\n=== Code ===\n",
        },
    )
    task = "it fails\n=== FAILURES ===\ntest_x: login"
    output = box.run("context", task).out
    assert output.startswith(task + "\n\n=== Detected Files ===\nlogin.py\n")
    assert [line for line in output.split("\n") if line in HEADINGS] == HEADINGS
    assert section(output, "Code") == "--- login.py (whole) ---\n1: def login():\n2:     pass"
    assert re.fullmatch(
        r"Branch: main\nUncommitted changes: none\n--- login.py ---\n  \w{8} [\d-]{10} Add login",
        section(output, "Recent Changes"),
    )
    assert section(output, "Project").startswith(
        "Languages: Python (1 file)\nTests: pytest\n--- AGENTS.md ---\nUse tabs."
    )


@pytest.mark.parametrize("tokens", [400, 2000, 8000])
def test_excerpts_go_to_the_match_name_its_definition_and_keep_to_the_budget(box, tokens):
    box.write("engine.py", long_module(2088))
    box.write("min.js", "x=1;" * 100_000 + "quokka();" + "y=2;" * 100_000)
    code = section(
        box.run("step", "excerpts", "--tokens", str(tokens), stdin="the quokka is released twice").out, "Code"
    )
    assert "2088:         release_quokka()" in code and "... in Engine.step_40\n" in code
    assert re.search(r"--- engine.py \(\d+ of 3061 lines left out\)", code)
    assert "quokka();y=2" in code and len(code) <= tokens * 4


def test_excerpts_follow_a_users_list_and_name_what_they_leave_out(box):
    box.write("a.py", "first = 1\n")
    box.write("b.py", "second = 2\n")
    given = "task\n=== Detected Files ===\nb.py\n=== Detected Files ===\r\n./a.py\r\nmissing.py\r\n"
    assert box.run("step", "excerpts", stdin=given).out.endswith("1: first = 1\nLeft out: missing.py (no such file)\n")


def test_built_in_steps_mix_with_scripts_and_see_what_those_wrote(box):
    writes = box.script("writes", "cat; echo 'quokka = 1' > made.py")
    box.pipeline(
        "builtin:project-context", "builtin:git-context", writes, "builtin:detect-files --top 1", "builtin:excerpts"
    )
    assert box.run("context", "the quokka").out.endswith("--- made.py (whole) ---\n1: quokka = 1\n")


def test_git_and_project_context_are_bounded(box):
    for n in range(6):
        box.commit(f"Change {n} " + "word " * 500, {"quokka.py": str(n), "AGENTS.md": "A rule.\n" * 50})
    for n in range(200):
        box.write(f"new{n}.txt")
    output = box.run("context", "the quokka").out
    assert len(output) < 6000 and "and 185 more" in output
    assert re.findall(r"Change (\d)", output) == ["5", "4", "3"]


def test_a_built_in_step_obeys_its_timeout(box):
    box.commit(files={"quokka.py": ""})
    box.script("../bin/git", "sleep 300")
    box.pipeline({"command": "builtin:detect-files", "timeout": 0.3})
    assert (
        "timed out after 0.3s"
        in box.run("context", "the quokka", code=1, env={"PATH": f"{box.folder}/bin:/usr/bin:/bin"}).err
    )


def test_placeholders_expand_in_the_configs_text_only(box, server, bare):
    bare({"system": "{{ROLE}} in {{CWD}}: {{README}} {{ENV:TEAM}} {{NO_SUCH}} {{lower}}\n{{SYSTEM}}\n{{CONTEXT}}"})
    box.commit(files={"README.md": "Read {{HOME}}"})
    done = box.run("run", "print {{CWD}}", env={"TEAM": "blue"})
    system, user = (message["content"] for message in server.requests[0]["messages"])
    assert system.startswith(f"developer in {box.root}: Read {{{{HOME}}}} blue {{{{NO_SUCH}}}} {{{{lower}}}}\nDATE: 20")
    assert system.endswith("Branch: main\nUncommitted changes: none\n\nREADME.md\noctomind.toml")
    assert user == "print {{CWD}}" and "{{NO_SUCH}} has no value" in done.err


def test_a_users_section_below_the_list_is_not_read_as_file_names(box):
    box.write("a.py", "first = 1\n")
    given = "task\n=== Detected Files ===\na.py\n\n=== Mine ===\nsome prose\n"
    assert box.run("step", "excerpts", stdin=given).out.endswith("1: first = 1\n")


def test_the_line_that_a_traceback_cites_is_shown(box):
    box.write("engine.py", long_module(5))
    task = 'It crashes\n  File "/app/engine.py", line 2500'
    assert "\n2500: " in box.run("step", "excerpts", "--tokens", "500", stdin=task).out


def test_built_in_steps_see_what_a_lane_wrote_after_another_lane_had_looked(box):
    late = box.script("late", "until [ -e ../looked ]; do sleep 0.02; done; echo 'quokka = 1' > made.py")
    look = {"type": "loop", "exit_pattern": "", "substeps": [{"command": "sleep 0.2"}, {"command": "echo the quokka"}]}
    look["substeps"] += [{"command": "builtin:project-context"}]
    box.script("../bin/git", f'/usr/bin/git "$@"; [[ $* = *ls-files* ]] && touch {box.folder}/looked; exit 0')
    box.commit()
    box.pipeline({"type": "parallel", "substeps": [{"command": late}, look]}, "builtin:detect-files")
    assert "\nmade.py\n" in box.run("context", "a task", env={"PATH": f"{box.folder}/bin:/usr/bin:/bin"}).out
