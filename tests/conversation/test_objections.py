"""Facts that speak against "done" are told to the model once. Unless it fixes or overrules them, that is exit 4."""

import resource
import signal

import pytest

from support.calc import ALLOW, CHECK, edit, shell
from support.server import OBJECTION, fail
from support.wire import call, together

pytestmark = pytest.mark.usefixtures("calc")
GIVE_UP = call("done", answer="I cannot.", gave_up=True)
AS_INTENDED = call("done", answer="That is the point.", as_intended=True)
OBJECTED = [
    (ALLOW, [], "edits were allowed, and no file has changed"),
    ([*ALLOW, "--verify", "true"], [], "no file has changed"),
    (ALLOW, [call("write_file", path="calc.py")], "no file has changed"),
    ([], [edit("max", "sum")], "has not changed since: not allowed without --allow edit"),
    (ALLOW, [edit("gone", "sum"), edit("", "a", "b.txt")], "calc.py came to nothing"),
    ([*ALLOW, "--verify", "true"], [edit("gone", "sum"), edit("", "a", "b.txt")], "old was not found"),
    (ALLOW, [shell(f"touch made.py; {CHECK}")], "failed after the last change"),
    (ALLOW, [edit("max", "min"), shell(CHECK), shell("git diff")], f"`{CHECK}` failed after the last change"),
]


@pytest.mark.parametrize("flags, replies, fact", OBJECTED)
def test_an_objection_is_told_once_and_then_it_is_exit_4(box, server, flags, replies, fact):
    server.script = [*replies, "Fixed it."]
    assert fact in box.run("run", *flags, "fix the total", code=4).err
    assert len(server.requests) == len(replies) + 2
    assert fact in server.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("flags, replies, fact", OBJECTED)
@pytest.mark.parametrize("first", [["Fixed it."], []], ids=["when told", "unasked"])
def test_the_model_may_overrule_it_and_the_user_sees_that(box, server, flags, replies, fact, first):
    server.script = [*replies, *first, AS_INTENDED]
    done = box.run("run", *flags, "--format", "jsonl", "write a failing test")
    assert fact in done.out.splitlines()[-1].partition('"overruled"')[2]
    assert fact in done.err.partition("as intended: ")[2]
    assert len(server.requests) == len(server.script)


def test_a_failing_test_can_be_written_in_one_reply(box, server):
    server.script = [together(edit("== 5", "== 6", "tests/test_calc.py"), shell(CHECK), AS_INTENDED)]
    assert "failed after the last change" in box.run("run", *ALLOW, "write a failing test").err
    assert len(server.requests) == 1


def test_the_model_may_fix_what_it_is_told(box, server):
    server.script = ["Use sum.", edit("max", "sum"), "Done."]
    assert "overruled" not in box.events("run", *ALLOW, "fix the total")[-1]


def test_a_role_without_done_gets_it_with_the_objection(box, server, bare):
    bare({"tools": ["edit"]})
    server.script = ["It is right as it is.", AS_INTENDED]
    box.run("run", *ALLOW, "is the total right?")


@pytest.mark.parametrize(
    "allow, replies, reason",
    [
        (ALLOW, ['<tool_call>{"name": "read"}</tool_call>'] * 2, "a tool call written as text"),
        (ALLOW, ['I will.\n```json\n{"name": "edit", "arguments": {}}\n```'] * 2, "written as text"),
        (ALLOW, ['[{"name": "read", "arguments": {}}]'] * 2, "written as text"),
        (ALLOW, ['<function_calls><invoke name="edit">'] * 2, "written as text"),
        (ALLOW, ['edit(path="calc.py", old="max", new="sum")'] * 2, "written as text"),
        (ALLOW, [edit("):", ")"), edit("", "a", "b.txt"), AS_INTENDED, AS_INTENDED], "calc.py can no longer be parsed"),
        (ALLOW, [GIVE_UP], "the model gave up"),
        (ALLOW, [together(shell("false"), GIVE_UP)], "the model gave up"),
        ([*ALLOW, "--verify", "true"], [GIVE_UP], "the model gave up"),
        (ALLOW, [fail(400, "m does not support tools")], "takes no tools"),
    ],
)
def test_other_work_that_is_not_done(box, server, allow, replies, reason):
    server.script = [*replies, "Fixed it."]
    assert reason in box.run("run", *allow, "fix the total", code=4).err


@pytest.mark.parametrize(
    "flags, replies",
    [
        (["--allow", "shell"], [shell("grep -rn fmt tests")]),
        (["--allow", "shell"], [shell(CHECK)]),
        ([], [shell("ls")]),
        (ALLOW, [edit("def total", "type Prices = list[int]\n\ndef total")]),
        (ALLOW, [edit("):", ")"), shell("sed -i '1s/$/: # sum/' calc.py")]),
        (ALLOW, [edit("):", ")"), shell("rm calc.py")]),
        (ALLOW, [edit("", "{}", "tsconfig.json"), edit("{", "{ // strict\n", "tsconfig.json")]),
        (ALLOW, [edit("gone", "sum"), edit("max", "sum")]),
        (ALLOW, [shell(CHECK), edit("max", "sum")]),
        (ALLOW, [edit("max", "sum"), shell("ls ../made"), shell("touch ../made"), shell("ls ../made")]),
        ([*ALLOW, "--verify", CHECK], [edit("max", "sum"), shell("false")]),
    ],
)
def test_a_question_or_work_that_ended_well_meets_no_objection(box, server, flags, replies):
    server.script = [*replies, "An answer."]
    assert box.run("run", "--no-sandbox", *flags, "a task").out == "An answer.\n"
    assert OBJECTION not in server.sent()


def test_a_full_disk_leaves_no_empty_file(box, server, bare):
    def no_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    server.script = [edit("", "a = 1\n", "new.py"), "Done."]
    box.run("run", *ALLOW, "a task", preexec_fn=no_room, code=4)
    assert not (box.root / "new.py").exists()


def test_a_model_that_gives_up_on_a_check_is_not_asked_again(box, server):
    server.script = [together(edit("max", "min"), GIVE_UP)]
    assert "the model gave up" in box.run("fix", *ALLOW, CHECK, code=5).err
    assert len(server.requests) == 1


def test_a_run_with_no_flags_lets_the_model_say_that_it_could_only_describe_the_change(box, server):
    server.script = [call("done", answer="Use sum.", gave_up=True)]
    done = box.run("run", "fix the total", code=4)
    assert done.out == "Use sum.\n" and "without --allow edit" in done.err
