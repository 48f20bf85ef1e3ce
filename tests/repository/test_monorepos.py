"""Large and nested repositories."""

import json
import os

import pytest

from support.wire import call

CART = "def cart_total(items):\n    return sum(items)  # cart total\n"


@pytest.fixture
def shop(box):
    files = {"packages/admin/cart.py": CART * 3, "packages/admin/src/util.py": "def round_price(): pass  # cart"}
    box.commit(
        files=files | {"packages/shop/basket.py": "# the cart\ntotal = 1\n", "packages/shop/src/util.py": "a = 1"}
    )
    return box.root / "packages/shop"


@pytest.mark.parametrize(
    "task, best",
    [
        ("the cart total is wrong", "shop/basket.py"),
        ("tidy src/util.py", "shop/src/util.py"),
        ("tidy util.py", "shop/src/util.py"),
        ("tidy ../admin/src/util.py", "admin/src/util.py"),
        ("round_price breaks the cart", "admin/src/util.py"),
    ],
)
def test_the_users_package_comes_first_unless_the_task_names_another_place(box, shop, task, best):
    assert box.detect(task, cwd=shop)[0] == f"packages/{best}"
    event = json.dumps({"prompt": task, "cwd": str(shop)})
    assert box.run("hook", stdin=event).out.startswith(f"=== Detected Files ===\npackages/{best}\n")


def test_installed_packages_that_nobody_ignored_are_left_out(box):
    box.commit(files={"cart.py": CART, "kept/node_modules/cart.js": CART})
    for name in (
        "web/node_modules/a/cart.js",
        ".venv/lib/cart.py",
        "env3/pyvenv.cfg",
        "env3/cart.py",
        "__pycache__/cart",
    ):
        box.write(name, CART)
    done = box.run("context", "the cart total")
    assert "Uncommitted changes: none" in done.out and "Python (1 file), JavaScript (1 file)" in done.out


def test_the_output_is_the_same_on_one_core(box):
    box.commit(files={f"p{n}/cart{n}.py": CART * n + "x = 1\n" * 9000 for n in range(30)})
    alone = box.run(
        "context", "the cart total", preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    )
    assert box.run("context", "the cart total").out == alone.out and "p29/cart29.py" in alone.out


def test_a_search_sees_what_an_edit_and_a_command_made(box, server):
    box.commit(files={"cart.py": CART})
    work = [call("edit", path="cart.py", old="sum", new="wombat"), call("shell", command="echo wombat > new")]
    server.script = [*work, call("search", query="wombat"), "Done."]
    box.run("run", "--allow", "edit,shell", "the cart")
    assert "cart.py:2: return wombat" in server.sent() and "new:1: wombat" in server.sent()


def test_in_a_huge_tree_the_right_file_is_found(box):
    files = {f"p{n}/part.py": "# the cart\n" + f"run({n}, {2**300})\n" * 15_000 for n in range(26)}
    box.commit(files=files | {"z/sum.py": CART, "z/named.py": "y = 2\n"})
    assert box.detect("the cart total is wrong")[0] == "z/sum.py" and box.detect("tidy named.py")[0] == "z/named.py"
