"""The brief, who gets it, and what a task says outright."""

import json
import re

import pytest

from support.samples import code_for, function, shown_lines
from support.sandbox import section

SIZES = pytest.mark.parametrize("size", [[], ["--brief"]], ids=["full", "brief"])


@pytest.fixture
def shop(box):
    others = "".join(function(f"other_{n}", 30) for n in range(30))
    files = {f"src/part{n}.py": function("cart_total", 30, "cart") + others for n in range(8)}
    files["src/coupon.py"] = others + function("expire_coupon", 60) + others
    box.commit("Open the shop", files | {"tests/test_coupon.py": function("test_it", 5)})


def test_a_clear_task_gets_one_whole_function_and_leads(box, shop):
    output = box.run("context", "--brief", "expire_coupon forgets the cart").out
    code = section(output, "Code")
    assert shown_lines(code, "src/coupon.py") == list(range(901, 961)) and code.count("\n--- ") == 0
    leads = re.findall(r"(?m)^(\S+):(\d+)-(\d+)  \w+$", code)
    assert leads and all(0 <= int(end) - int(start) < 120 for _, start, end in leads)
    assert (
        section(output, "Recent Changes") == "Branch: main\nUncommitted changes: none\nLatest commits:\n  Open the shop"
    )


def test_a_doubtful_task_gets_mostly_leads(box):
    box.commit(files={f"part{n}.py": "".join(function(f"f{m}", 60, "cart") for m in range(9)) for n in range(10)})
    code = code_for(box, "--brief", "the cart is wrong")
    assert code.count("\n--- ") == 0  # one function, since the code is never empty
    assert len(code.partition("\nLeads:\n")[2].split("\n")) >= 8


@pytest.mark.parametrize(
    "config, flags, brief",
    [
        ({}, [], True),
        ({}, ["--tokens", "8000"], False),
        ({"roles": [{"name": "developer", "tools": False}]}, [], False),
        ({"roles": [{"name": "developer", "tools": False}]}, ["--brief"], True),
        ({"pipelines": [{"name": "context", "steps": [{"command": "builtin:excerpts --tokens 8000"}]}]}, [], False),
    ],
)
def test_the_size_fits_the_reader_unless_it_is_chosen(box, server, shop, config, flags, brief):
    box.config(**config)
    box.run("run", *flags, "expire_coupon forgets the cart")
    assert brief == (len(server.sent()) < 20_000)


def test_the_hook_gets_the_brief_and_steps_in_a_pipe_agree_with_context(box, shop):
    text = task = "expire_coupon forgets the cart"
    for step in ["detect-files"], ["excerpts", "--brief"], ["git-context", "--brief"], ["project-context"]:
        text = box.run("step", *step, stdin=text).out
    assert text == box.run("context", "--brief", task).out
    assert text == f"{task}\n\n" + box.run("hook", stdin=json.dumps({"prompt": task})).out
    assert "Leads:" not in box.run("context", task).out


@SIZES
def test_a_named_file_is_shown_whole_if_it_fits(box, shop, size):
    box.write("web/app.py", "".join(function(f"f{n}", 30) for n in range(20)))
    assert "--- web/app.py (whole) ---" in code_for(box, *size, "tidy app.py and its cart")
    assert "--- src/coupon.py (whole)" not in code_for(box, *size, "expire_coupon in src/coupon.py")
    assert "(whole)" not in code_for(box, *size, "--tokens", "900", "tidy app.py")


@SIZES
@pytest.mark.parametrize("place", [":4001-4060", "#L4001-L4060", "#L4001C3-L4060C2"])
def test_named_lines_are_shown_exactly(box, size, place):
    box.commit(files={"web/main.js": "".join(f"function f{n}() {{\n  main(web)\n}}\n" for n in range(3000))})
    assert shown_lines(code_for(box, *size, f"explain web/main.js{place}."), "web/main.js") == list(range(4001, 4061))


def test_a_notebook_is_its_cells_and_a_utf_16_file_is_named(box):
    cell = {"cell_type": "code", "source": ["def quokka():\n", "    pass"], "outputs": [{"image/png": "A" * 3_000_000}]}
    box.commit(files={"a.ipynb": json.dumps({"cells": [cell]}), "b.sql": "select quokka".encode("utf-16")})
    done = box.run("context", "the quokka")
    assert section(done.out, "Code") == "--- a.ipynb (whole) ---\n1: # %% [code]\n2: def quokka():\n3:     pass"
    assert "b.sql: save it as UTF-8, not UTF-16" in done.err


@pytest.mark.parametrize("path", ["app/[id]/page.tsx", "app/(shop)/page.tsx", "routes/$id.tsx", "my app/page.tsx"])
def test_lines_of_a_path_with_odd_characters(box, path):
    box.commit(files={path: "".join(f"function f{n}() {{\n  page()\n}}\n" for n in range(3000))})
    assert shown_lines(code_for(box, "--brief", f'explain "{path}:200-202"'), path) == [200, 201, 202]
    assert 2002 in shown_lines(code_for(box, "--brief", f'explain "{path}:2002"'), path)


def test_the_history_follows_the_size_that_a_config_gives_wherever_its_step_stands(box, server, shop):
    box.pipeline("builtin:detect-files", "builtin:git-context", "builtin:excerpts --tokens 500")
    box.run("run", "expire_coupon forgets the cart")
    assert "--- src/coupon.py ---" in server.sent()


def test_the_brief_stops_at_2500_tokens_of_code_however_much_is_likely(box):
    box.commit(files={"shop.py": "".join(function(f"f{n}", 50, "cart") for n in range(10))})
    code = code_for(box, "--brief", "the cart is wrong").partition("Leads:\n")[0]
    assert "def f" in code
    assert len(code) / 4 <= 2500


def test_a_text_that_is_never_closed_is_no_crash(box):
    box.commit(files={"a.php": "<?php\nfunction quokka() {\n  $a = <<<TEXT\n  b\n"})
    assert "function quokka" in code_for(box, "the quokka")
