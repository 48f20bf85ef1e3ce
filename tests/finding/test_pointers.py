"""A brief that is enough to edit from."""

import re

import pytest

import octomind
from support.samples import code_for, function, shown_lines
from support.sandbox import section

NOISE = {f"shop/part{n}.py": function("cart_total_is_wrong", 8, "cart") for n in range(6)}
DOCSTRING = '        """Add it up.\n' + "        Remark.\n" * 30 + '        """\n'
CART = (
    "import os\n\n\ndef tidy(price):\n    return round(price)\n\n\n"
    + function("unrelated", 9)
    + f"\n\nclass Cart:\n    def add_up(self):\n{DOCSTRING}"
    + "        value = tidy(value)\n" * 90
)


@pytest.mark.parametrize("name", ["Cart.add_up", "add_up()", "`add_up`"])
def test_a_named_definition_is_whole_with_its_docstring_folded(box, name):
    box.commit(files=NOISE | {"shop/cart.py": CART})
    code = code_for(box, "--brief", f"the cart total is wrong in {name}")
    assert set(shown_lines(code, "shop/cart.py")) >= {20, 21, 22, 23, *range(52, 143)}
    assert "\n[lines 24-51: more of the docstring]\n" in code


@pytest.mark.parametrize(
    "declaration, use, task",
    [
        (
            {"errors.js": "const codes = {\n  ERR_NO_CART: make(\n    'The cart %s has expired'\n  )\n}\n"},
            "ERR_NO_CART",
            'users see "The cart 12 has expired"',
        ),
        (
            {"errors.py": 'MESSAGES = {\n    "W0611": (\n        "Stale",\n        "stale-basket",\n    ),\n}\n'},
            "'stale-basket'",
            "false W0611",
        ),
        (
            {"en.json": '{\n  "cart.gone": "Your cart has expired",\n  "b": "c"\n}\n'},
            "t('cart.gone')",
            "Error: Your cart has expired",
        ),
        (
            {"errors.py": 'class GoneError(Exception):\n    text = "your cart has expired"\n'},
            "GoneError",
            "why 'your cart has expired'?",
        ),
    ],
    ids=["message", "code", "translation", "class"],
)
def test_a_quoted_message_or_code_leads_to_the_function_that_gives_it_out(box, declaration, use, task):
    box.commit(
        files=NOISE | declaration | {"deep/inside.py": f"def settle(order):\n    if order.old:\n        out({use})\n"}
    )
    assert shown_lines(code_for(box, "--brief", task), "deep/inside.py") == [1, 2, 3]


def test_no_fragment_is_only_imports_or_a_docstring(box):
    imports = "".join(f"from quokka import wombat{n}\n" for n in range(15))
    others = "".join(function(f"other{n}", 69) for n in range(20))
    about = '"""The quokka and the wombat.\n\nA quokka feeds a wombat."""\n'
    box.commit(files={"a.py": about + imports + others + function("feed", 9, "quokka")})
    assert 4 not in shown_lines(code_for(box, "--brief", "the quokka and the wombat"), "a.py")


def test_a_lead_starts_at_a_definition_and_bears_its_name(box):
    text = "import os\n" + "".join(f"\n# About it.\n@mark\n{function(f'f{n}', 25, 'cart')}" for n in range(30))
    box.commit(files={f"part{n}.py": text for n in range(3)})
    leads = re.findall(r"(?m)^\S+:(\d+)-\d+  (\w+)", code_for(box, "--brief", "the cart is wrong"))
    assert leads
    assert [text.split("\n")[int(start) - 1] for start, _ in leads] == [f"def {name}():" for _, name in leads]


@pytest.mark.parametrize(
    "source, test, text",
    [
        ("a/quokka.py", "a/t/test_quokka.py", ""),
        ("quokka.js", "test/zoo.js", "it(quokka)"),
        ("quokka.go", "quokka_test.go", ""),
    ],
)
def test_the_nearest_test_is_named(box, source, test, text):
    box.commit(files={source: "", test: text})
    assert f"\nNearest test: {test}\n" in box.run("context", "the quokka").out


def test_the_main_model_gets_no_list_subjects_or_shares_but_steps_and_layers_do(box, server):
    box.commit("Open the shop", NOISE)
    steps = [f"builtin:{name}" for name in ("detect-files", "excerpts", "git-context", "project-context")]
    box.pipeline(*steps, {"name": "mine", "command": ["sh", "-c", "tee ../seen | grep Languages:"], "append": True})
    box.run("run", "--workflow", "refine", "the cart total")
    for words in "=== Detected Files ===", "Open the shop", "=== Project ===\nLanguages:":
        assert words in (box.folder / "seen").read_text()
        assert words in server.sent(0)
        assert words not in server.sent(1)
    assert section(server.sent(1), "mine") == "Languages: Python (6 files)"


def test_a_list_that_stands_alone_or_that_a_step_has_changed_stays(box, server):
    box.commit(files=NOISE)
    box.pipeline("builtin:detect-files")
    box.run("run", "the cart total")
    assert "=== Detected Files ===" in server.sent()
    box.pipeline("builtin:detect-files", ["sh", "-c", "cat; echo mine.py"], "builtin:excerpts")
    box.run("run", "the cart total")
    assert "part5.py\nmine.py\n" in server.sent()


def test_a_quoted_message_is_found_after_a_short_string_on_its_line():
    code = 'if cart["n"] == 0: raise ValueError("cart has no items left")'
    assert list(octomind.quoted_literals(code, "cart has no items left")) == [code.index('"cart has')]
