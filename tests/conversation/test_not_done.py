"""Work that was not done is exit 4."""

import pytest

from support.calc import ALLOW, CHECK, edit, shell
from support.server import fail
from support.wire import call, together

pytestmark = pytest.mark.usefixtures("calc")
GIVE_UP = call("done", answer="I cannot.", gave_up=True)


@pytest.mark.parametrize(
    "allow, replies, reason",
    [
        ([], [edit("max", "sum")], "though the model tried: not allowed without --allow edit\n"),
        ([], [shell("sed -i s/max/sum/ calc.py")], "not allowed without --allow shell"),
        (ALLOW, [edit("gone", "sum")], "old was not found"),
        (ALLOW, [edit("gone", "sum"), shell("/bin/touch .coverage")], "old was not found"),
        (ALLOW, [edit("", "a", "new.yaml"), shell(CHECK)], "then this failed"),
        (ALLOW, [shell(f"/bin/touch made.py; {CHECK}")], "then this failed"),
        (ALLOW, [edit("max", "min"), shell(CHECK)], f"then this failed: `{CHECK}`"),
        (ALLOW, [edit("max", "min"), shell(CHECK), shell("grep wombat calc.py")], "then this failed"),
        (ALLOW, ['<tool_call>{"name": "read"}</tool_call>'] * 2, "a tool call written as text"),
        (ALLOW, ['I will.\n```json\n{"name": "edit", "arguments": {}}\n```'] * 2, "written as text"),
        (ALLOW, ['[{"name": "read", "arguments": {}}]'] * 2, "written as text"),
        (ALLOW, ['<function_calls><invoke name="edit">'] * 2, "written as text"),
        (ALLOW, ['edit(path="calc.py", old="max", new="sum")'] * 2, "written as text"),
        (ALLOW, [call("write_file", path="calc.py")], 'though the model tried: unknown tool "write_file"'),
        ([], [shell("perl -pi -e s/max/sum/ calc.py")], "--allow shell"),
        ([], [shell("ruff format .")], "--allow shell"),
        ([], [shell("echo a > 'calc.py'")], "--allow shell"),
        ([], [shell("python -c \"open('a', 'w').write('')\"")], "--allow shell"),
        (["--verify", "true"], [edit("max", "sum")], "not allowed without --allow edit"),
        (ALLOW, [edit("):", ")"), edit("", "a", "b.txt"), shell("cat calc.py")], "calc.py can no longer be parsed"),
        (ALLOW, [GIVE_UP], "the model gave up"),
        (ALLOW, [together(shell("false"), GIVE_UP)], "the model gave up"),
        ([*ALLOW, "--verify", "true"], [GIVE_UP], "the model gave up"),
        (ALLOW, [fail(400, "m does not support tools")], "takes no tools"),
    ],
)
def test_the_reason_is_given(box, server, allow, replies, reason):
    server.script = [*replies, "Fixed it."]
    assert reason in box.run("run", *allow, "fix the total", code=4).err


@pytest.mark.parametrize(
    "flags, replies",
    [
        (ALLOW, [shell("grep wombat calc.py")]),
        (ALLOW, [shell(CHECK)]),
        (ALLOW, [shell(f"/bin/touch .coverage uv.lock; {CHECK}")]),
        (ALLOW, [edit("max", "sum"), shell("grep -c max calc.py")]),
        (ALLOW, [edit("max", "sum"), shell("which wombat")]),
        (ALLOW, [edit("def total", "type Prices = list[int]\n\ndef total")]),
        ([], [shell("ls 2>/dev/null | grep '>'")]),
        ([], [shell("sed -n 1,5p calc.py | grep -i total")]),
        (ALLOW, [shell(f'{CHECK} > "/dev/null"')]),
        (ALLOW, [edit("max", "sum"), shell("cd tests && cat ../calc.py | grep 'max;'")]),
        (ALLOW, [edit("):", ")"), shell("sed -i '1s/$/:/' calc.py")]),
        (ALLOW, [edit("):", ")"), shell("rm calc.py")]),
        (ALLOW, [edit("", "{}", "tsconfig.json"), edit("{", "{ // strict\n", "tsconfig.json")]),
        (ALLOW, [edit("gone", "sum"), edit("max", "sum")]),
        (ALLOW, [shell(CHECK), edit("max", "sum")]),
        (ALLOW, [edit("max", "sum"), shell("false"), shell(CHECK)]),
        (ALLOW, [edit("max", "sum"), shell("grep -rn max calc.py")]),
        ([*ALLOW, "--verify", CHECK], [edit("max", "sum"), shell("false")]),
    ],
)
def test_a_question_or_work_that_ended_well_is_exit_0(box, server, flags, replies):
    server.script = [*replies, "An answer."]
    assert box.run("run", *flags, "a task").out == "An answer.\n"


def test_a_model_that_gives_up_on_a_check_is_not_asked_again(box, server):
    server.script = [together(edit("max", "min"), GIVE_UP)]
    assert "the model gave up" in box.run("fix", *ALLOW, CHECK, code=5).err
    assert len(server.requests) == 1


def test_a_run_with_no_flags_lets_the_model_say_that_it_could_only_describe_the_change(box, server):
    server.script = [call("done", answer="Use sum.", gave_up=True)]
    done = box.run("run", "fix the total", code=4)
    assert "done" in [tool["function"]["name"] for tool in server.requests[0]["tools"]]
    assert done.out == "Use sum.\n" and "without --allow edit" in done.err
