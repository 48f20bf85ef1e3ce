"""--allow and the answer "always" can let some commands run, and not all."""

import pytest

from support.calc import edit, shell

pytestmark = pytest.mark.usefixtures("stands_by")

ALLOWED = "--allow", "shell:echo ran *", "--allow", "edit,shell:cat"


@pytest.mark.parametrize(
    "line, runs",
    [
        *((line, True) for line in ["echo ran", "echo ran 2>&1 | cat", "echo ran '$(a); b' && echo ran >/dev/null"]),
        *((f"echo ran {rest}", False) for rest in ["; id", "& id", "| sh", "\nid", "$(id)", '"`id`"', "> a", ">&a"]),
        *((f"echo ran {rest}", False) for rest in ["<(id)", "# it's\nid #'", "$'\\'' ; id #'", ">/dev/null.a"]),
        *((line, False) for line in ["echo random", "cat a", "A=1 echo ran"]),
    ],
)
def test_every_part_of_a_line_must_be_allowed(box, server, bare, line, runs):
    server.script = [shell(line), "Done."]
    box.run("run", *ALLOWED, "a task", code=(0, 4))
    told = server.requests[-1]["messages"][-1]["content"]
    assert (
        told.startswith("ran") if runs else told.endswith("run only these, with no $ or redirection: cat, echo ran *")
    )


def test_always_allows_that_program_and_its_subcommand(box, server):
    box.commit()
    server.script = [shell("git status -s"), shell("git status"), shell("git stash"), "Done."]
    terminal = box.terminal("run", "a task")
    terminal.expect_exact("(a: always allow git status *;")
    terminal.sendline("a")
    terminal.expect_exact("(a: always allow git stash *;")
    assert "working tree clean" in server.sent()


def test_a_line_may_go_on_after_a_backslash(box, server, bare):
    server.script = [shell("echo ran && \\\n  echo ran on"), shell("echo ran\\\ndom"), "Done."]
    box.run("run", *ALLOWED, "a task")
    assert "ran\nran on" in server.sent(1) and "not allowed" in server.requests[2]["messages"][-1]["content"]


def test_a_tool_may_follow_a_pattern(box, server, bare):
    server.script = [edit("", "a", "a.txt"), shell("echo a,b"), "Done."]
    box.run("run", "--allow", "shell:echo a,b,edit", "a task")
    assert (box.root / "a.txt").exists() and server.requests[-1]["messages"][-1]["content"] == "a,b\n"


def test_always_allows_the_commands_and_not_the_text_of_a_here_document(box, server, bare):
    server.script = [shell("cat <<'END' > notes\nrm -rf build\nEND"), shell("rm -rf notes"), "Done."]
    terminal = box.terminal("run", "a task")
    terminal.expect_exact("always allow cat *;")
    terminal.sendline("a")
    terminal.expect_exact("always allow rm *;")
    terminal.sendline("n")
    terminal.read()
    assert (box.root / "notes").exists()
