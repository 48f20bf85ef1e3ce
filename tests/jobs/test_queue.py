"""`fix` splits a long list of errors into parts, and the check judges each."""

import json
import re
import threading

import pytest

from support.calc import FIX, edit
from support.sandbox import wait_until
from support.server import fail
from support.trees import tree
from support.wire import call, together

CHECK = "! git grep -n stale -- src"
DONE = call("done", answer="Ok.")


def source(name, errors):
    return "".join(f"stale('{name}', {number})\n" for number in range(errors))


@pytest.fixture(autouse=True)
def project(box):
    box.commit(files={f"src/f{number:02}.py": source(number, 10) for number in range(15)} | {"AGENTS.md": "Be kind."})


def report_in(body):
    message = next(message for message in reversed(body["messages"]) if message["role"] == "user")
    return json.dumps(message["content"]).replace("\\n", "\n").partition("=== Report ===")[2].partition("\n\n=== ")[0]


def cited(body):
    return re.findall(r"(?m)^(src/\S+):\d+: ?(stale.*)", report_in(body))


def fixes(body, skipped=""):
    return [edit(text, text.replace("stale", "fresh"), path) for path, text in cited(body) if path != skipped]


def worker(handler):
    handler.say(together(*fixes(handler.body), DONE))


def is_left(box):
    return sorted(path.name for path in box.root.glob("src/*") if "stale" in path.read_text())


def test_each_part_is_one_fresh_conversation_and_the_whole_is_one_run(box, server):
    before = tree(box.root)
    server.script = [worker]
    *events, last = box.events(*FIX, "--note", "Use fresh.", "--patch", "../all.patch", CHECK)
    assert [len(cited(body)) for body in server.requests] == [30] * 5
    assert all(len(body["messages"]) == 2 for body in server.requests)
    starts = {body["messages"][1]["content"].partition("=== Report ===")[0] for body in server.requests}
    assert len(starts) == 1 and all(words in starts.pop() for words in ["Use fresh.\n\n=== Project ===\n--- AGENTS"])
    assert "150 errors in 15 files" in server.sent(0) and "In all" not in server.sent(1)
    assert [event["errors"] for event in events if event["type"] == "queue"] == [150, 120, 0]
    assert (len(last["changed"]), last["verified"]) == (15, True)
    assert [session["calls"] for session in box.events("sessions")] == [5]
    box.run("undo")
    assert tree(box.root) == before
    box.git("apply", "../all.patch")
    assert not is_left(box)


def test_what_the_parts_share_is_marked_for_the_cache(box, server):
    box.env |= server.env("messages")
    server.script = [worker]
    box.run(*FIX, CHECK)
    [shared] = {json.dumps(body["messages"][0]["content"][0]) for body in server.requests}
    assert "cache_control" in shared and "Be kind." in shared


def test_progress_shows_what_is_left_and_an_estimate(box, server):
    server.script = [worker]
    error = box.run(*FIX, CHECK).err
    assert re.search(r"\[Queue: 120 errors left in 12 files; [\d,]+ tokens so far\]", error)
    assert "the rest will take about" in error and "edit: " not in error


def test_a_long_file_takes_several_parts_in_turn(box, server):
    box.commit(files={"src/f00.py": source(0, 100)})
    server.script = [worker]
    box.run(*FIX, CHECK)
    assert max(map(len, map(cited, server.requests))) <= 40 and sum(map(len, map(cited, server.requests))) == 240


def test_one_cause_of_many_errors_costs_one_part(box, server):
    server.script = [together(edit("", "", "lib.py"), DONE)]
    box.run(*FIX, f"test -e lib.py || {{ {CHECK}; }}")
    assert len(server.requests) == 1


@pytest.mark.parametrize("flags, at_once", [([], 4), (["--jobs", "2"], 2)])
def test_parts_wait_for_the_model_at_once_and_share_a_check(box, server, flags, at_once):
    barrier = threading.Barrier(at_once)

    def together_with_others(handler):
        barrier.wait(30)
        worker(handler)

    server.script = [worker, together_with_others]
    box.run(*FIX, *flags, f"echo >> ../runs; {CHECK}")
    assert len((box.folder / "runs").read_text()) == 2 + 4 // at_once


def test_a_part_gets_its_rounds_and_then_its_files_are_set_aside(box, server):
    server.script = [lambda handler: handler.say(together(*fixes(handler.body, "src/f04.py"), DONE))]
    assert "10 errors left, in src/f04.py (10)" in box.run(*FIX, CHECK, code=5).err
    assert is_left(box) == ["f04.py"]
    [second_round] = [body for body in server.requests if len(body["messages"]) > 2]
    assert {path for path, _ in cited(second_round)} == {"src/f04.py"}
    server.script = [worker]
    box.run(*FIX, CHECK)


STOPS_EARLY = f"if git grep -n BROKEN -- src; then exit 1; fi; {CHECK}"
SPREADS = "! { git grep -q BROKEN && seq -f 'src/f14.py:%g: bad call' 100; git grep -n stale -- src; } | grep ."


@pytest.mark.parametrize(
    "check, damage",
    [
        (STOPS_EARLY, "BROKEN"),
        (f"if git grep -q BROKEN; then echo crash; exit 2; fi; {CHECK}", "BROKEN"),
        (SPREADS, "BROKEN"),
        (CHECK, "stale()\n" * 50),
        (CHECK, "def ("),
        (f"ruff --version; {CHECK}", "x = 1  # noqa"),
    ],
    ids=["stops early", "crashes", "spreads", "adds errors", "cannot be parsed", "silences"],
)
def test_a_part_that_leaves_things_worse_is_taken_back_and_the_rest_goes_on(box, server, check, damage):
    def careless(handler):
        work = fixes(handler.body) if len(handler.body["messages"]) == 2 else []
        if ("src/f04.py", "stale('4', 0)") in cited(handler.body) and work:
            work.append(edit("fresh('4', 0)", f"fresh('4', 0)\n{damage}", "src/f04.py"))
        handler.say(together(*work, DONE))

    box.commit(files={f"src/g{number:02}.py": source(number, 10) for number in range(15)})
    before = tree(box.root)
    server.script = [careless]
    error = box.run(*FIX, check, code=5).err
    assert is_left(box) == ["f03.py", "f04.py", "f05.py"] and tree(box.root)["src/f04.py"] == before["src/f04.py"]
    box.git("apply", re.search(r"git apply (\S+)", error)[1])
    assert "fresh('3', 9)" in (box.root / "src/f03.py").read_text()


def test_a_part_may_repair_its_own_damage(box, server):
    def careless(handler):
        work = fixes(handler.body)
        if ":BROKEN" in report_in(handler.body):
            work = [edit("BROKEN\n", "", "src/f04.py")]
        elif ("src/f04.py", "stale('4', 0)") in cited(handler.body):
            work.append(edit("fresh('4', 0)", "BROKEN\nfresh('4', 0)", "src/f04.py"))
        handler.say(together(*work, DONE))

    box.commit(files={f"src/g{number:02}.py": source(number, 10) for number in range(15)})
    server.script = [careless]
    box.run(*FIX, STOPS_EARLY)
    assert len(server.requests) == 11


def test_a_short_failure_may_hide_a_long_list_and_another_may_follow_it(box, server):
    box.commit(files={"src/a.py": "BROKEN\n", "result": "wrong\n"})
    server.script = [
        together(edit("BROKEN", "pass", "src/a.py"), DONE),
        *[worker] * 5,
        edit("wrong", "right", "result"),
        "Ok.",
    ]
    assert box.run(*FIX, STOPS_EARLY, "--verify", "grep right result").out == "Ok.\n"
    assert not is_left(box)


def test_the_second_run_judges_the_end(box, server):
    box.commit(files={"tests/test_a.py": "old\n"})
    server.script = [
        worker,
        lambda handler: handler.say(together(*fixes(handler.body), edit("old", "new", "tests/test_a.py"), DONE)),
        worker,
        worker,
        worker,
        "No.",
    ]
    box.run(*FIX, "--jobs", "1", CHECK, "--verify", "grep -q new tests/test_a.py", code=5)
    assert (box.root / "tests/test_a.py").read_text() == "old\n" and not is_left(box)


def test_revert_on_fail_is_all_or_nothing(box, server):
    before = tree(box.root)
    server.script = [lambda handler: handler.say(together(*fixes(handler.body, "src/f04.py"), DONE))]
    box.run(*FIX, "--revert-on-fail", CHECK, code=5)
    assert tree(box.root) == before


@pytest.mark.parametrize(
    "flags, reply, code",
    [(["--max-session-tokens", "10"], worker, 4), ([], fail(401, "no"), 3), ([], fail(429, "insufficient_quota"), 3)],
    ids=["budget", "key", "quota"],
)
def test_no_part_starts_after_a_limit_and_a_new_run_goes_on(box, server, flags, reply, code):
    server.script = [worker, reply]
    assert "120 errors left" in box.run(*FIX, "--jobs", "1", *flags, CHECK, code=code).err
    assert len(is_left(box)) == 12 and len(server.requests) <= 2
    server.requests.clear()
    server.script = [worker]
    box.run(*FIX, CHECK)
    assert len(server.requests) == 4


def test_after_a_kill_nothing_is_paid_for_twice(box, server):
    def stubborn(handler):
        handler.say(together(*fixes(handler.body, "src/f00.py"), DONE))

    server.script = [stubborn, stubborn, stubborn, lambda handler: handler.server.closing.wait()]
    with box.spawn(*FIX, "--jobs", "1", CHECK) as process:
        wait_until(lambda: len(server.requests) == 4)
        process.kill()
    server.requests.clear()
    server.script = [worker]
    box.run(*FIX, CHECK, code=5)
    assert sum(map(len, map(cited, server.requests))) == 90 and is_left(box) == ["f00.py"]


def test_our_own_earlier_changes_are_not_sent_as_the_users(box, server):
    box.commit(files={"a.py": "one\n", "b.py": "one\n", "c.py": "one \n"})
    box.write("a.py", "one\nmine\n")
    check = "sed -i 's/ $//' c.py; false"
    server.script = [together(edit("one", "ours", "a.py"), edit("one", "ours", "b.py"), DONE), "No."]
    for _ in range(2):
        box.run(*FIX, check, code=5)
    intended = server.sent().partition("=== Uncommitted Work ===")[2]
    assert "+mine" in intended and not re.search(r"ours|b\.py|c\.py", intended.partition('"}')[0])


def test_a_rate_limit_slows_every_part(box, server):
    import time

    times = []

    def timed(handler):
        times.append(time.monotonic())
        worker(handler)

    def slow_reader(handler):
        time.sleep(0.3)
        handler.say(call("read", path="AGENTS.md"))

    def limited(handler):
        times.append(time.monotonic())
        fail(429, "slow down", {"retry-after": "1.5"})(handler)

    server.script = [worker, limited, slow_reader, timed]
    box.run(*FIX, "--jobs", "2", CHECK)
    assert min(times[1:]) - times[0] >= 1.5


def test_failed_tests_are_no_queue_and_each_line_is_said_once(box, server):
    tests = "".join(f"def test_{number}():\n    lib.total({number})\n" for number in range(500))
    box.commit(files={"lib.py": "def total(n):\n    return {}['price']\n", "test_lib.py": f"import lib\n{tests}"})
    box.run(*FIX, "python3 -m pytest -p no:cacheprovider", code=5)
    report = report_in(server.requests[0])
    assert len(server.requests) == 1 and report.count("lib.py:2: KeyError") <= 2 and "[500 times]" in report
    assert "500 failed" in report and len(report) < 4000


def test_a_check_takes_more_names_than_fit_in_one_argument(box, server):
    names = [f"a folder/it's a rather long name of a file {number}.py" for number in range(4000)]
    box.run("fix", "--allow", "edit", "printf '%s\\n' > ../names", "--", *names)
    assert (box.folder / "names").read_text().splitlines() == names


def test_an_error_on_a_functions_first_line_shows_all_of_it(box, server):
    body = "".join(f"    step_{number}()\n" for number in range(20))
    box.commit(files={"a.py": "".join(f"def untyped_{number}():\n{body}    return {number}\n" for number in range(50))})
    server.script = ["I cannot."]
    box.run("fix", "--allow", "edit", "! git grep -n untyped_", code=5)
    assert ":     return 7\n" in server.sent(0) and "the test command" not in server.sent(0)


def test_a_fix_that_uncovers_a_long_list_ends_verified(box, server):
    def reply(handler):
        handler.say(together(*(fixes(handler.body) or [edit("", "", "parses")]), DONE))

    server.script = [reply]
    assert box.events(*FIX, f"test -e parses && {CHECK}")[-1]["verified"] is True
    assert len(server.requests) == 6


def test_an_edit_that_comes_with_the_json_answer_is_checked_too(box, server):
    box.write("../schema.json", "{}")
    server.script = [*[worker] * 5, edit("", "stale()", "src/late.py"), "{}"]
    box.run(*FIX, "--schema", "../schema.json", "! grep -rn stale src", code=5)


def test_errors_that_keep_coming_back_end_the_run(box):
    """Each part fixes its own file, and brings the errors of the other one back."""
    box.commit(files={"loop/a.py": source("a", 41), "loop/b.py": ""})
    swap = "mv loop/a.py t; mv loop/b.py loop/a.py; mv t loop/b.py"
    assert "41 errors left" in box.run("fix", "--agent", swap, "! git grep -n stale -- loop", code=5).err
