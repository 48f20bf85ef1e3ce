"""The ranking benchmark, on a history whose right answers are known."""

import json
import sys

from support.sandbox import ROOT


def test_tasks_are_drawn_from_history_and_scored_before_the_fix(box):
    box.commit(files={"zoo.py": "def feed_quokka():\n    return 'old leaves'\n", "shop.py": "price_in_cents = 1\n"})
    box.commit("zoo: give the quokka fresher food (#12)", {"zoo.py": "def feed_quokka():\n    return 'new leaves'\n"})
    box.commit("Add wombat support for later", {"shop.py": "price_in_cents = 'wombat'\n"})
    box.command = [sys.executable]
    drawn = box.run(ROOT / "tests/bench/tasks.py", box.root).out
    assert {(task["task"], task["file"], *task["lines"]) for task in map(json.loads, drawn.splitlines())} == {
        ("give the quokka fresher food", "zoo.py", 2),
        ("Add wombat support for later", "shop.py", 1),
    }
    table = box.run(ROOT / "tests/bench/localize.py", box.write("../tasks.jsonl", drawn), box.folder).out.splitlines()
    # "wombat" arrives with its own fix, so no method can find it.
    assert table[1].split()[:9] == ["octomind.py", "2", "2", *["50.0"] * 6]
    assert table[2].split()[:10] == ["the", "brief", "2", "2", *["50.0"] * 6]


def test_a_package_named_like_its_clone_is_not_taken_for_the_clone(box):
    name = box.root.name
    box.commit(files={f"{name}/zoo.py": "def feed_quokka():\n    return 'old leaves'\n"})
    commit = box.git("rev-parse", "HEAD").decode().strip()
    task = {"id": "1", "task": "feed the quokka", "file": f"{name}/zoo.py", "repo": f"{name}/{name}", "commit": commit}
    box.command = [sys.executable]
    done = box.run(ROOT / "tests/bench/localize.py", box.write("../tasks.jsonl", json.dumps(task)), box.folder)
    assert done.out.splitlines()[1].split()[:4] == ["octomind.py", "1", "0", "100.0"]
