import signal

import pexpect
import pytest

from support.sandbox import is_running, read_pids
from support.server import fail, stall
from support.wire import call


@pytest.fixture
def start(box, server, bare):
    def session(*args):
        terminal = box.terminal("run", *args, env={"NO_COLOR": "1"})
        terminal.expect_exact("> ")
        return terminal

    return session


def say(terminal, text, *expected):
    terminal.sendline(text)
    for words in (*expected, "> "):
        terminal.expect_exact(words)


def ends_with(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


def user_texts(server):
    return [message["content"] for message in server.requests[-1]["messages"] if message["role"] == "user"]


def test_the_pipeline_does_not_run_on_a_follow_up(box, server, start):
    box.pipeline(box.script("s", "test -e ready && tr a-z A-Z"))
    terminal = start()
    say(terminal, "fails", "exited with code 1")
    box.write("ready")
    for text in "one", "/etc/two is text", "/pipeline three":
        say(terminal, text, "Cost:")
    assert user_texts(server) == ["ONE", "/etc/two is text", "THREE"]
    say(terminal, "/context", "[system]", "THREE")
    say(terminal, "/info", "300 in + 30 out")
    say(terminal, "/clear", "Cleared")
    say(terminal, "/model nonsense", "PROVIDER:MODEL")
    say(terminal, "/model mock:other", "Model: mock:other")
    say(terminal, "four", "Cost:")
    assert user_texts(server) == ["FOUR"] and server.requests[-1]["model"] == "other"
    say(terminal, "/hlep", "unknown command")
    say(terminal, "/help", "/undo")
    terminal.sendline("/exit")
    assert ends_with(terminal) == 0


@pytest.mark.parametrize(
    "keys", ["\x1b[200~one\rtwo\x1b[201~", "one\rtwo", "on\x01\x05e\rtwx\x7fo"], ids=["bracketed", "plain", "edited"]
)
def test_a_paste_is_one_message(server, start, keys):
    say(start(), keys, "Cost:")
    assert user_texts(server) == ["one\ntwo"] and len(server.requests) == 1


def test_ctrl_c_cancels_the_turn_and_keeps_the_session(box, server, start):
    box.pipeline(box.script("s", "test -e pids && exec cat; echo $$ > pids; exec sleep 300"))
    server.script = [stall("Thinking"), "Second answer"]
    terminal = start()
    terminal.sendline("in a step")
    pids = read_pids(box.root / "pids")
    terminal.sendintr()
    terminal.expect(r"(?s)Cancelled.*> ")
    assert not any(map(is_running, pids))
    terminal.sendline("in a stream")
    terminal.expect_exact("Thinking")
    terminal.sendintr()
    terminal.expect(r"(?s)Cancelled.*out tokens \(estimated\).*> ")
    say(terminal, "once more", "Second answer")
    assert user_texts(server) == ["in a stream", "once more"] and "Thinking" in server.sent()
    terminal.kill(signal.SIGTERM)
    assert ends_with(terminal) == 143


def test_a_message_that_got_no_answer_is_taken_back(server, start):
    server.script = ["ok", fail(400, "no"), "ok"]
    terminal = start()
    for text in "first", "too much", "less":
        say(terminal, text, "Cost:")
    assert user_texts(server) == ["first", "less"]


def test_approvals_and_undo(box, server, start):
    path = box.write("f", "old\r\n")
    edit, create = call("edit", path="f", old="old", new="new"), call("edit", path="g", old="", new="x")
    server.script = [call("shell", command="touch ran"), edit, create, "Done.", "Noted."]
    terminal = start("-q")  # what needs approval is shown even so
    terminal.sendline("change it")
    for shown, answer in ("touch ran", ""), ("+new", "y"), ("+x", "YES"):
        terminal.expect_exact(shown)
        terminal.expect_exact("[y/N] ")
        terminal.sendline(answer)
    terminal.expect(r"(?s)Done\..*> ")
    assert path.read_bytes() == b"new\r\n" and "declined" in server.sent() and not (box.root / "ran").exists()
    box.write("g", "mine now")
    say(terminal, "/undo", "g is not put back: someone else")
    assert path.read_bytes() == b"old\r\n" and (box.root / "g").read_text() == "mine now"
    say(terminal, "why?", "Noted.")
    assert "undid" in user_texts(server)[-2]


def test_a_diff_that_needs_no_approval_is_masked(box, server, start):
    box.write("f", "old\ntoken = 'ghp_" + "a1B2c3D4e5F6" * 3 + "'\n")
    server.script = [call("edit", path="f", old="old", new="new"), "Done."]
    terminal = start("--allow", "edit")
    terminal.sendline("change it")
    terminal.expect_exact("Done.")
    assert "token = '[REDACTED" in terminal.before


def test_welcome_ctrl_d_and_resume(box, server, bare, start):
    bare({"welcome": "Hello from {{ROLE}}"})
    terminal = start("-n", "s")
    assert "Hello from developer" in terminal.before
    say(terminal, "first", "Cost:")
    terminal.sendeof()
    assert ends_with(terminal) == 0 and "--resume s" in terminal.before
    resumed = start("--resume-recent")
    assert "You: first\r\nModel: ok" in resumed.before
    say(resumed, "second", "Cost:")
    assert user_texts(server) == ["first", "second"]


def test_undo_takes_back_a_turn_at_a_time_and_tells_the_model(box, server, start):
    path = box.write("f", "one")
    server.script = [
        call("edit", path="f", old="one", new="two"),
        "A.",
        call("edit", path="f", old="two", new="three"),
        "B.",
    ]
    terminal = start("--allow", "edit")
    for text in "first", "second":
        say(terminal, text, "Cost:")
    say(terminal, "/undo", "Put back f")
    assert path.read_text() == "two"
    say(terminal, "/undo", "Put back f")
    say(terminal, "/undo", "nothing to undo")
    for text in "third", "fourth":
        say(terminal, text, "Cost:")
    assert path.read_text() == "one" and server.sent().count("undid") == 2


def test_a_reason_always_live_output_diff_and_compact(box, server, start):
    box.commit(files={"f": "old\n"})
    waits = "echo so''far; until [ -e ../go ]; do sleep 0.02; done; seq 3000"
    server.script = [*(call("shell", command=command) for command in ("rm f", waits, "echo new > f")), "Done."]
    terminal = start()
    terminal.sendline("change it")
    for answer in "use git rm", "a":
        terminal.expect_exact("[y/N] ")
        terminal.sendline(answer)
    terminal.expect_exact("sofar")
    box.write("../go")
    terminal.expect_exact("[y/N] ")
    terminal.sendline("y")
    terminal.expect(r"(?s)Done\..*Changed: f.*> ")
    assert "says: use git rm" in server.sent() and "\n2000\n" in server.sent()
    say(terminal, "/diff", "-old", "+new")
    say(terminal, "/compact", "Compacted")
    say(terminal, "go on", "Cost:")
    assert "\n2000\n" not in server.sent()


def test_a_command_of_the_users_goes_with_the_next_message_only(box, server, start):
    terminal = start()
    say(terminal, "!echo out$((1 + 1)); false", "out2")
    say(terminal, "why?", "Cost:")
    say(terminal, "thanks", "Cost:")
    assert user_texts(server) == [
        "why?\n\nMy command `echo out$((1 + 1)); false` exited with code 1:\nout2\n",
        "thanks",
    ]


def test_tab_completes_commands_and_paths(box, server, start):
    box.write("src/time out.ts")
    terminal = start()
    say(terminal, "/inf\t", "Session:")
    say(terminal, "see @s\tt\t", "Cost:")
    assert user_texts(server)[0].strip() == 'see @"src/time out.ts"'


def test_history_lasts_across_runs_masked(box, server, start):
    terminal = start()
    say(terminal, "use ghp_" + "a1B2c3D4e5F6" * 3, "Cost:")
    terminal.sendeof()
    ends_with(terminal)
    later = start()
    later.send("\x1b[A")
    later.expect_exact("use [REDACTED")


def test_a_question_after_an_edit_says_nothing_of_commands(box, server, start):
    server.script = [call("edit", path="a", old="", new="x"), "Done."]
    terminal = start("--allow", "edit")
    say(terminal, "add a", "Ran: no command")
    terminal.sendline("why?")
    terminal.expect_exact("Cost:")
    assert "Ran:" not in terminal.before
