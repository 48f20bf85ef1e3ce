"""The benchmarks' relay, between a real run and a player's shell commands."""

import json
import sys
from subprocess import TimeoutExpired
from urllib.parse import urlsplit

import pytest

from support.sandbox import PATIENCE, PRODUCT, ROOT

RELAY = ROOT / "tests/bench/relay.py"
READ = "@call read\n@path zoo.py\n@start 2\n"


class Game:
    def __init__(self, box):
        self.box = box
        self.processes = [box.spawn(RELAY, "serve", "0")]
        self.url = self.processes[0].stdout.readline().decode().strip()
        self.port = str(urlsplit(self.url).port)

    def start(self, task="feed the quokka", program=(PRODUCT,), allow="shell"):
        flags = ["-m", "relay:player", "--allow", allow, "--format", "jsonl"]
        self.processes.append(self.box.spawn(*program, "run", *flags, task, env={"RELAY_API_URL": self.url}))
        return self.play("next").out

    def play(self, action, *args, **options):
        return self.box.run(RELAY, action, self.port, *args, **options)

    def reply(self, number, text):
        return self.play("reply", str(number), stdin=text).out

    def finish(self, number):
        """Give the last answer, and return the run's usage events."""
        run = self.processes[-1]
        with self.box.write("../answer", "That is all.\n").open() as answer:
            # Not awaited, since it goes on to wait for another request.
            self.processes.append(self.box.spawn(RELAY, "reply", self.port, str(number), stdin=answer))
        events = map(json.loads, run.communicate(timeout=PATIENCE)[0].splitlines())
        return [event for event in events if event["type"] == "usage"]


@pytest.fixture
def game(box, bare):
    box.commit(files={"zoo.py": "class Zoo:\n    food = 'old leaves'\n"})
    box.command = [sys.executable]
    running = Game(box)
    yield running
    for process in running.processes:
        process.kill()
        process.wait()


def test_a_first_request_is_shown_whole(game):
    shown = game.start(allow="edit")
    assert shown.startswith("REQUEST 1: a NEW conversation\n")
    assert '{"name": "edit"' in shown
    assert "######## system\n" in shown
    assert "######## user\nfeed the quokka\n" in shown


def test_a_later_request_shows_only_what_is_new(game):
    game.start()
    shown = game.reply(1, READ)
    titles = [line for line in shown.splitlines() if line.startswith("########")]
    assert titles == ["######## result of read (call_1_0)", "######## end of request 2"]
    assert "old leaves" in shown


def test_a_new_player_can_see_the_whole_request(game):
    game.start()
    game.reply(1, READ)
    assert 'assistant\nread {"path": "zoo.py", "start": 2}\n' in game.play("next", "--full").out


def test_a_second_conversation_repeats_no_preamble_and_shares_no_cache(game):
    game.start()
    game.finish(1)
    assert "######## tools\nsame as before\n######## system\nsame as before\n" in game.start()
    assert game.finish(2)[0]["cached_tokens"] == 0


def test_code_needs_no_escaping(game, box):
    code = '    @property\n@cache\n    def food(self): return "caf\u00e9\\n"\n'
    edit = f"@call edit\n@path zoo.py\n@old\n    food = 'old leaves'\n@new\n{code}@@path\n"
    game.start(allow="edit")
    game.reply(1, f"Two calls.\n{edit}@call edit\n@path new.txt\n@old\n@new\nline\n\n")
    assert (box.root / "zoo.py").read_text(encoding="utf-8") == f"class Zoo:\n{code}@path\n"
    assert (box.root / "new.txt").read_text() == "line\n"


def test_malformed_replies_are_refused_and_not_counted(game):
    mistakes = {
        "\n": "the reply is empty",
        "@call fly\n": "there is no tool 'fly'",
        "@call search\n": "search needs @query",
        "@call read\n@path zoo.py\n@start two\n": "@start must be a JSON integer",
        "@call read\n@path zoo.py\n@from 2\n": "'@from 2' is none of read's",
        "@call read\n@path a\n@path b\n": "@path comes twice",
        "@read zoo.py\n": "outside a call",
        "  @call read\n  @path zoo.py\n": "outside a call",
    }
    game.start()
    for reply, complaint in mistakes.items():
        assert complaint in game.play("reply", "1", stdin=reply, code=1).err
    assert "request 7 is not waiting" in game.play("reply", "7", stdin="Hello.", code=1).err
    assert len(game.finish(1)) == 1


def test_usage_is_a_quarter_of_the_characters_with_the_shared_prefix_cached(game):
    game.start("a task " + "x" * 400)
    game.reply(1, READ)
    first, second = game.finish(2)
    game.start("a task " + "x" * 800)
    [longer] = game.finish(3)
    assert longer["input_tokens"] == first["input_tokens"] + 100
    assert second["cached_tokens"] == first["input_tokens"]
    assert second["output_tokens"] == len("That is all.") // 4


def test_a_slow_player_does_not_time_the_run_out(game):
    impatient = "import octomind; octomind.LONGEST_SILENCE = 3; exit(octomind.main())"
    game.box.env["PYTHONPATH"] = str(ROOT)
    game.start(program=("-c", impatient))
    with pytest.raises(TimeoutExpired):
        game.processes[-1].wait(4)


def test_the_player_hears_of_the_end_and_the_relay_stops(game):
    game.play("end")
    assert game.play("next").out == "ALL DONE\n"
    assert game.processes[0].wait(PATIENCE) == 0
