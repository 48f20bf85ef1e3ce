"""--agent has another program do the work. The rounds, the second run, the queue and undo stay ours."""

import pytest

from support.calc import CHECK, outcome
from support.trees import tree

pytestmark = pytest.mark.usefixtures("calc")


def test_it_gets_the_task_and_the_context_and_needs_no_model(box):
    before = tree(box.root)
    agent = "cat > ../input; echo $MY_API_KEY > ../key; sed -i s/max/sum/ calc.py; echo Fixed."
    done = box.run("run", "--agent", agent, "--verify", CHECK, "fix the total", env={"MY_API_KEY": "k7Qz0pLm3vXs8RtY"})
    assert done.out == "Fixed.\n" and "tokens unknown" in done.err and "tokens unknown" in box.run("sessions").out
    assert (box.folder / "input").read_text().startswith("fix the total\n\n=== Code ===\n--- calc.py")
    assert (box.folder / "key").read_text() == "k7Qz0pLm3vXs8RtY\n"
    box.run("undo")
    assert tree(box.root) == before


def test_a_later_round_has_the_task_again_with_the_report(box):
    agent = "cat > ../input; sed -i 's/min/sum/; s/max/min/' calc.py"
    assert outcome(box, "run", "--agent", agent, "--verify", CHECK, "fix the total") == (["calc.py"], True)
    given = (box.folder / "input").read_text()
    assert given.startswith("fix the total") and "AssertionError" in given and "max(items)" not in given


def test_it_cannot_weaken_a_test(box):
    before = tree(box.root)
    box.run("fix", "--agent", "sed -i s/5/3/ tests/test_calc.py", CHECK, code=5)
    assert tree(box.root) == before


@pytest.mark.parametrize("agent, words", [("echo Please log in. >&2; exit 1", "Please log in."), ("gone", "not found")])
def test_its_failure_is_exit_3_with_its_last_lines(box, agent, words):
    assert words in box.run("fix", "--agent", agent, CHECK, code=3).err


def test_it_takes_the_parts_of_a_queue_one_at_a_time(box):
    box.commit(files={f"src/f{number}.py": "stale()\n" * 30 for number in range(6)})
    work = r"grep -o '^src/f.\.py' | sort -u | xargs sed -i s/stale/fresh/"
    done = box.run("fix", "--agent", f"mkdir ../busy && {work} && sleep 0.1 && rmdir ../busy", "! git grep -n stale")
    assert done.out == "The check passes, after 6 parts.\n"


def test_a_role_may_name_it_and_a_step_may_be_that_role(box, server):
    roles = [{"name": "issue", "workflow": "w"}, {"name": "helper", "agent": "sed -i s/max/sum/ calc.py; echo Fixed."}]
    box.config(roles=roles, workflows=[{"name": "w", "steps": [{"role": "helper", "verify": CHECK}]}])
    assert box.run("run", "issue", "fix the total").out == "Fixed.\n" and not server.requests
