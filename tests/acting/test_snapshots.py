"""How the ledger tells from its snapshots that a file was written, and by whom."""

import os
import time

import pytest
from test_ledger import REVERT, ledger_for

import octomind
from support.wire import call

LONG_AGO = 1_600_000_000
YEAR = 365 * 24 * 3600


@pytest.fixture
def ledger(box, monkeypatch):
    monkeypatch.setenv("HOME", str(box.home))
    box.commit(files={"a.py": "a = 1\n", "tests/test_a.py": "assert True\n"})
    return ledger_for(box, protected=[f"{box.root}/tests/"])


def check(ledger):
    with ledger.acting(octomind.CHECK):
        pass


def test_a_glob_may_be_an_absolute_path(box, ledger):
    with ledger.acting(octomind.MODEL):
        box.write("tests/test_a.py", "")
    assert ledger.breaches() == {"tests/test_a.py"}


def test_a_protected_file_that_is_saved_unchanged_is_no_breach(box, ledger):
    check(ledger)
    box.write("tests/test_a.py", "assert True\n")
    check(ledger)
    assert ledger.breaches() == set()


def test_an_edit_does_not_hide_someone_elses_change_to_a_runners_settings(box, ledger):
    box.write("setup.cfg", "[metadata]\n")
    check(ledger)
    spoilt = box.write("setup.cfg", "[tool:pytest]\naddopts = --co\n[metadata]\n").read_bytes()
    ledger.edit("setup.cfg", spoilt, spoilt + b"name = shop\n")
    check(ledger)
    assert ledger.breaches() == {"setup.cfg"}


def test_an_edit_that_is_edited_back_is_no_breach(box, ledger):
    before = box.write("setup.cfg", "[metadata]\n").read_bytes()
    check(ledger)
    ledger.edit("setup.cfg", before, before + b"name = shop\n")
    ledger.edit("setup.cfg", before + b"name = shop\n", before)
    check(ledger)
    assert ledger.breaches() == set()


def test_a_file_stays_watched_once_it_is_ignored(box, ledger):
    box.write("notes", "mine\n")
    with ledger.acting(octomind.MODEL):
        box.write(".gitignore", "notes\n")
    with ledger.acting(octomind.MODEL):
        box.write("notes", "the model's\n")
    assert list(ledger.changed()) == [".gitignore", "notes"]


def test_an_edited_file_stays_watched_once_it_is_ignored(box, ledger):
    check(ledger)
    ledger.edit("gen.txt", None, b"one\n")
    ledger.edit(".gitignore", None, b"gen.txt\n")
    with ledger.acting(octomind.MODEL):
        box.write("gen.txt", "two\n")
    assert octomind.revert(ledger, str(box.folder / "attempt.patch")).paths == [".gitignore", "gen.txt"]


def test_a_file_deep_in_a_folder_that_was_ignored_is_not_taken_for_new(box, server):
    box.commit(files={".gitignore": "data/\n", "data/top": "", "data/deep/notes": "precious\n"})
    server.script = [call("shell", command="rm .gitignore; echo more >> data/deep/notes"), "Done."]
    box.run(*REVERT, "false", code=5)
    assert (box.root / "data/deep/notes").read_text() == "precious\nmore\n"


def test_a_new_file_below_a_folder_that_holds_only_a_link_is_reverted(box, server):
    box.commit(files={"a.py": ""})
    (box.root / "src/deep").mkdir(parents=True)
    (box.root / "src/link").symlink_to("nowhere")
    server.script = [call("shell", command="echo new > src/deep/b.py"), "Done."]
    box.run(*REVERT, "false", code=5)
    assert not (box.root / "src/deep/b.py").exists()


def test_a_write_within_one_tick_of_a_coarse_clock_is_seen(box, ledger, monkeypatch):
    exact_stamp = octomind.stamp_of
    tick = time.time_ns() + 3600 * octomind.SECOND  # stays recent however slow the test is

    def coarse_stamp(path):
        stamp = exact_stamp(path)
        return stamp and stamp._replace(ctime=tick, mtime=tick)

    monkeypatch.setattr(octomind, "stamp_of", coarse_stamp)
    box.write("new.py", "b = 1\n")
    with ledger.acting(octomind.MODEL):
        box.write("new.py", "b = 2\n")
    assert list(ledger.changed()) == ["new.py"]


@pytest.mark.parametrize("old_time", [LONG_AGO, time.time() + YEAR], ids=["long ago", "by a wrong clock"])
def test_an_edited_file_gets_the_present_time(box, ledger, old_time):
    os.utime(box.root / "a.py", (old_time, old_time))
    ledger.edit("a.py", b"a = 1\n", b"a = 2\n")
    assert (box.root / "a.py").stat().st_mtime == pytest.approx(time.time(), abs=3600)


def test_undo_leaves_the_edits_of_earlier_turns(ledger):
    ledger.edit("first", None, b"1\n")
    ledger.begin_turn()
    ledger.edit("second", None, b"2\n")
    assert ledger.undo() == ["second"]


def test_a_file_that_a_check_made_is_no_change_when_the_model_runs_that_check(box, ledger):
    with ledger.acting(octomind.CHECK):
        box.write("timings.dat", "1\n")
    with ledger.acting(octomind.MODEL):
        box.write("timings.dat", "2\n")
    assert ledger.changed() == {}


def test_a_checks_write_is_its_own_while_the_model_has_only_touched_a_file(box, ledger):
    with ledger.acting(octomind.MODEL):
        (box.root / "a.py").touch()
    with ledger.acting(octomind.CHECK):
        box.write("tests/test_a.py", "assert True  # formatted\n")
    assert ledger.breaches() == set()


def test_a_file_that_the_model_put_back_is_the_users_again(box, ledger):
    ledger.edit("a.py", b"a = 1\n", b"a = 2\n")
    ledger.edit("a.py", b"a = 2\n", b"a = 1\n")
    box.write("a.py", "mine\n")
    assert ledger.changed() == {}


def test_a_new_file_that_a_check_has_formatted_is_reverted(box, ledger):
    ledger.edit("data.json", None, b"{ }\n")
    with ledger.acting(octomind.CHECK):
        box.write("data.json", "{}\n")
    assert octomind.revert(ledger, str(box.folder / "attempt.patch")).paths == ["data.json"]


def test_source_that_a_build_generates_is_no_change(box, ledger):
    ledger.edit("a.py", b"a = 1\n", b"a = 2\n")
    with ledger.acting(octomind.CHECK):
        box.write("generated.py", "b = 1\n")
    assert list(ledger.changed()) == ["a.py"]


@pytest.mark.parametrize("path", ["tests/helper.py", "pytest.ini"])
def test_protected_source_or_settings_that_appear_during_a_check_are_a_breach(box, ledger, path):
    ledger.edit("a.py", b"a = 1\n", b"a = 2\n")
    with ledger.acting(octomind.CHECK):
        box.write(path, "# written by the model's code\n")
    assert ledger.breaches() == {path}


def test_source_that_a_check_generated_is_the_models_once_it_rewrites_it(box, ledger):
    with ledger.acting(octomind.CHECK):
        box.write("generated.py", "b = 1\n")
    with ledger.acting(octomind.MODEL):
        box.write("generated.py", "b = 2\n")
    assert list(ledger.changed()) == ["generated.py"]


def test_a_file_named_like_a_report_that_no_check_wrote_is_the_models(box, ledger):
    with ledger.acting(octomind.MODEL):
        box.write("report.txt", "findings\n")
    assert list(ledger.changed()) == ["report.txt"]
