"""`read` by name, and what `search` says of its hits."""

import pytest

DOCSTRING = '        """Add it all up.\n\n' + "".join(f"        Remark {n}.\n" for n in range(40)) + '        """\n'
CART = f"class Cart:\n    @cached\n    def add_up(self):\n{DOCSTRING}        return sum(self.items)\n\n    x = 1\n"


@pytest.fixture(autouse=True)
def shop(box):
    files = {"shop/cart.py": CART, "tests/test_cart.py": "def add_up():\n    return 0\n"}
    box.commit(files=files | {"web.js": "res.redirect = function (url) {\n  go(url)\n}\nredirect(1)\n"})


@pytest.mark.parametrize("name", ["Cart.add_up", "shop.cart.Cart.add_up", "Cart#add_up", "`Cart::add_up()`"])
def test_a_definition_is_read_whole_with_its_docstring_folded(use, name):
    assert use("read", name=name) == (
        "--- shop/cart.py: Cart.add_up 3-47 ---\n2:     @cached\n3:     def add_up(self):\n"
        '4:         """Add it all up.\n5:\n6:         Remark 0.\n[lines 7-45: more of the docstring]\n'
        '46:         """\n47:         return sum(self.items)\n'
    )


def test_of_several_the_best_is_shown_and_the_rest_are_listed(use):
    result = use("read", name="add_up")
    assert result.startswith("--- shop/cart.py")
    assert result.endswith("Others of that name:\ntests/test_cart.py: add_up 1-2")


@pytest.mark.parametrize(
    "arguments, start",
    [
        ({"name": "add_up", "path": "tests"}, "--- tests/test_cart.py"),
        ({"name": "add_up", "path": "wrong.py"}, "--- shop/cart.py"),
        ({"name": "Basket.add_up"}, "--- shop/cart.py"),
        ({"name": "res.redirect"}, "--- web.js: redirect 1-3"),
        ({"name": "items"}, "Error: no definition is called items. Lines with that name:\nshop/cart.py:47:"),
    ],
)
def test_a_path_narrows_and_a_wrong_guess_costs_no_call(use, arguments, start):
    assert use("read", **arguments).startswith(start)


def test_a_hit_names_its_definition_and_the_range(use):
    assert use("search", query="self.items") == "shop/cart.py:47: return sum(self.items)  [in Cart.add_up 3-47]"


def test_a_file_past_the_limit_is_named_as_not_searched(box, use):
    box.write("huge.log", "a wombat\n" * 4_000_000)
    assert use("search", query="wombat").endswith("[not searched: huge.log (over 32 MiB)]")


def test_each_hit_in_a_large_file_comes_once_with_its_own_number(box, use):
    lines = ["x" * 99] * 40_000
    places = [0, 10_484, 10_485, 10_486, 20_972, 39_999]
    for place in places:
        lines[place] = "wombat".ljust(99, "x")
    box.write("large.log", "\n".join(lines))
    assert [int(hit.split(":")[1]) - 1 for hit in use("search", query="wombat").split("\n")] == places
