"""`fix` shows the cited code for the real output of compilers, linters and test runners, kept in reports/."""

import shlex
from pathlib import Path

import pytest

from support.sandbox import section

FAULTY = {
    "shop/cart.py": "pytest mypy ruff python",
    "app/orders/[id]/page.tsx": "tsc tsc-pretty",
    "app/orders/[id]/total.js": "eslint jest mocha vitest",
    "cart/cart.go": "go-build go-vet go-test",
    "src/lib.rs": "cargo-build cargo-test",
    "src/cart.c": "gcc",
    "src/Cart.java": "javac java",
    "lib/cart.rb": "ruby",
    "src/cart.php": "php",
}
FILLER = "other = 1\n"


@pytest.mark.parametrize("path, tool", [(path, tool) for path in FAULTY for tool in FAULTY[path].split()])
def test_the_cited_line_is_shown(box, server, path, tool):
    box.commit(files={name: FILLER * 11 + f"the line of {name}\n" + FILLER * 4000 for name in FAULTY})
    report = (Path(__file__).parent / f"reports/{tool}.txt").read_text().replace("/project", str(box.root))
    box.write("../report", report)
    box.run("fix", "--allow", "edit", f"cat {shlex.quote(str(box.folder))}/report; false", code=5)
    assert f"\n12: the line of {path}\n" in section(server.sent(0), "Code")


def test_a_piped_list_of_errors_gets_its_lines_too(box, server):
    box.commit(files={"app/(shop)/a.js": FILLER * 401 + "the fault\n" + FILLER * 4000})
    box.run("run", "mend these", stdin=f"{box.root}/app/(shop)/a.js\n  402:9  error  'x' is unused  no-unused-vars\n")
    assert "\n402: the fault\n" in server.sent()


@pytest.mark.parametrize(
    "report",
    [
        "{}\n  402:9  error  unused",
        "./{}\n402:9  Error: unused",
        "web:lint: {}\nweb:lint:   402:9  error  unused",
        "::error file={},line=402,col=9::unused",
    ],
)
def test_other_ways_to_give_a_place(box, server, report):
    box.commit(files={"routes/+page.svelte": FILLER * 401 + "the fault\n" + FILLER * 4000})
    box.write("../report", report.format("routes/+page.svelte") + "\n")
    box.run("fix", "--allow", "edit", "cat ../report; false", code=5)
    assert "\n402: the fault\n" in server.sent(0)


def test_a_cited_file_outranks_its_kind(box):
    sources = {f"src/part{n}.py": "def render(post):\n    raise KeyError('title')\n" for n in range(12)}
    box.commit(files=sources | {"examples/web/blog.py": "def render(post):\n    return post['title']\n"})
    trace = "Traceback:\n  File \"examples/web/blog.py\", line 2, in render\n    return post['title']\nKeyError: title"
    assert box.detect(f"it crashes\n{trace}")[0] == "examples/web/blog.py"
