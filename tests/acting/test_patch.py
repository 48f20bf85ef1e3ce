"""--patch holds all that makes the check pass, and no ignored file."""

import pytest

from support.calc import ALLOW, CHECK, edit, shell

pytestmark = pytest.mark.usefixtures("calc")
PATCH = "--patch", "../out.patch"


def test_it_holds_what_the_checks_formatter_changed_but_not_its_report(box, server):
    box.commit(files={"other.py": "x=[ 1 ]\n"})
    server.script = [edit("max", "sum"), "Done."]
    check = f"date > report; ruff format -n --exit-non-zero-on-format && {CHECK}"
    box.run("fix", *ALLOW, *PATCH, check)
    box.git("reset", "-q", "--hard")
    box.git("clean", "-fdq")
    box.git("apply", "../out.patch")
    assert "Check: passed" in box.run("fix", *ALLOW, "--max-turns", "1", check).err
    assert (
        box.git("status", "--short").count(b"other.py") == 1
        and b"report" not in (box.folder / "out.patch").read_bytes()
    )
    assert b"+x = [1]" in (box.folder / "out.patch").read_bytes()


def test_it_holds_files_with_old_times(box, server):
    server.script = [
        shell("d=$(mktemp -d); echo old > $d/a; tar c -C $d --mtime=2001-01-01 a | tar x; rm -r $d"),
        "Ok.",
    ]
    box.run("run", *ALLOW, *PATCH, "a task")
    assert "+old\n" in (box.folder / "out.patch").read_text()


def test_it_holds_no_ignored_file(box, server):
    box.commit(files={".gitignore": ".env\n", ".env": "DB_PASSWORD=opensesame42\n"})
    server.script = [shell("echo A=1 >> .env"), edit("max", "sum"), "Done."]
    box.run("run", *ALLOW, *PATCH, "a task")
    patch = (box.folder / "out.patch").read_text()
    assert "calc.py" in patch and ".env" not in patch


def test_it_starts_from_the_first_version_though_the_user_saved_in_between(box, server):
    def after_a_save(handler):
        box.write("calc.py", (box.root / "calc.py").read_text() + "# a remark\n")
        handler.say(edit("min", "sum"))

    server.script = [shell("sed -i s/max/min/ calc.py"), after_a_save, "Done."]
    box.run("run", *ALLOW, *PATCH, "a task")
    final = (box.root / "calc.py").read_text()
    box.git("checkout", "calc.py")
    box.git("apply", "../out.patch")
    assert (box.root / "calc.py").read_text() == final and "sum" in final
    assert "the changes before theirs stay" in box.run("undo").err
