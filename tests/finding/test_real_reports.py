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


@pytest.mark.parametrize(
    "path, report",
    [
        ("my app/a b.py", 'File "/elsewhere/my app/a b.py", line {}, in total'),
        ("my app/cart.py", "my app/cart.py:{}:9: F821 Undefined name"),
        ("my app/cart.py", "error in my app/cart.py:{}"),
        ("app/café au lait.mjs", "    at total (file:///elsewhere/app/caf%C3%A9%20au%20lait.mjs:{}:9)"),
        ("app/[id]/a (copy).ts", "app/[id]/a (copy).ts({},9): error TS2304"),
        ("shop/cart.py", 'File "/elsewhere/shop/cart.py", line {}, in total'),
    ],
)
def test_a_cited_path_is_told_from_its_namesake_whatever_it_holds(box, server, path, report):
    box.commit(files={path: FILLER * 401 + "the fault\n" + FILLER * 4000, "cart.py": FILLER * 4000})
    box.write("../report", "\n".join(map(report.format, range(402, 4000, 300))))  # a list, so nothing is guessed
    box.run("fix", "--allow", "edit", "cat ../report; false", code=5)
    assert "\n402: the fault\n" in server.sent(0)


def test_a_cited_file_outranks_its_kind(box):
    paths = ["examples/web/blog.py", *(f"src/part{n}.py" for n in range(12))]
    box.commit(files=dict.fromkeys(paths, "def render(post):\n    return post['title']\n"))
    trace = "Traceback:\n  File \"examples/web/blog.py\", line 2, in render\n    return post['title']\nKeyError: title"
    assert box.detect(f"it crashes\n{trace}")[0] == "examples/web/blog.py"
