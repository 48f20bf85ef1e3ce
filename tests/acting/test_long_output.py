"""A command's long output says each thing once, unless it is text that the model asked to see."""

import re

import pytest

ROWS = "".join(f"row {number} costs {number * 7} coins\n" for number in range(300))


def test_a_passing_run_is_short_and_can_be_read_whole(box, use):
    box.write("test_a.py", "".join(f"def test_{number}(): pass\n" for number in range(400)))
    result = use("shell", command="python3 -m pytest -v -p no:cacheprovider")
    assert len(result) < 2000 and "400 passed" in result and "lines like this" in result
    assert "test_222 PASSED" in use("read", path=re.search(r"output:\w+", result)[0], start=200, end=250)


def test_so_is_any_other_programs(use):
    assert len(use("shell", command="seq -f 'processed item %g of the batch' 500")) < 500


@pytest.mark.parametrize(
    "command",
    ["cat rows", "cat ignored.log", "git show HEAD:rows", "git show", "grep -rn coins rows .gitignore", "nl rows"],
)
def test_a_file_a_diff_or_a_search_stays_whole(box, use, command):
    box.commit(files={"rows": ROWS, ".gitignore": "*.log\n", "ignored.log": ROWS.replace("row", "line")})
    assert use("shell", command=command).count("coins") == 300


def test_a_linters_list_keeps_every_place(box, use):
    box.write("a.py", "".join(f"import module_{number}\n" for number in range(100)))
    assert use("shell", command="ruff check -n --select F401 --output-format concise").count("F401") == 100


@pytest.mark.parametrize("folder", ["node_modules/left-pad", ".venv/lib/python3.12/site-packages/pad"])
def test_an_installed_package_is_read_and_searched_only_by_its_path(box, use, folder):
    box.commit(
        files={".gitignore": "node_modules\n.venv\n", f"{folder}/a.py": "def pad(): pass\n", f"{folder}/.env": "pad=1"}
    )
    assert use("read", path=f"{folder}/a.py") == "1: def pad(): pass\n"
    assert use("search", query="pad", path=folder) == f"{folder}/a.py:1: def pad(): pass"
    assert use("search", query="def pad").startswith("No line")
