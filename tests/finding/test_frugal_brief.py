"""The main model's brief: all that an edit needs where the place is sure, and a few names where it is not."""

import re

import pytest

from support.samples import function
from support.sandbox import section

OTHERS = "".join(function(f"other_{n}", 30) for n in range(12))
COUPON = f"""import datetime

GRACE_DAYS = 3
{OTHERS}
def today():
    return datetime.date.today()

{OTHERS.replace("other", "more")}
def expire_coupon(coupon):
    return (today() - coupon.end).days > GRACE_DAYS
{OTHERS.replace("other", "last")}"""


def sent(box, server, task):
    box.run("run", task)
    return server.requests[-1]["messages"][-1]["content"]


@pytest.fixture
def shop(box):
    box.commit(
        files={
            "shop/offers.py": COUPON,
            "shop/cart.py": OTHERS + "def checkout(cart):\n    if expire_coupon(cart.coupon):\n        pass\n" + OTHERS,
            "tests/coupon_data.py": "EXPIRE_COUPON = 'expire the coupon early'\n",
            "tests/test_sales.py": "from shop.offers import expire_coupon\n\ndef test_it():\n    expire_coupon(1)\n",
        }
    )


def test_a_sure_place_comes_with_its_imports_helpers_and_test(box, server, shop):
    message = sent(box, server, "expire_coupon is a day early")
    for needed in "\nimport datetime\n", "\nGRACE_DAYS = 3\n", "\ndef today():\n", "> GRACE_DAYS\n":
        assert needed in message
    assert "Nearest test: tests/test_sales.py" in message
    assert len(message) < 2000


def test_only_the_main_model_goes_without_numbers_and_not_where_a_line_is_cited(box, server, shop):
    task = "expire_coupon is a day early"
    assert re.search(r"\[lines \d+-\d+\]\n(.*\n){0,2}def expire_coupon", sent(box, server, task))
    assert ": def expire_coupon" in box.run("context", "--brief", task).out
    assert ": def expire_coupon" in sent(box, server, f"{task}, see line 727")


def test_an_unsure_place_gets_a_few_names_and_no_code(box, server):
    box.commit(files={f"part{n}.py": "".join(function(f"f{m}", 60, "cart") for m in range(9)) for n in range(10)})
    title, *leads = section(sent(box, server, "the cart is wrong"), "Code").splitlines()
    assert title == "Leads:" and 2 <= len(leads) <= 4


def test_an_excerpt_never_ends_in_the_comment_above_some_code(box, server):
    # The function is cut into blocks of 20 lines, and the words of the task end one of them.
    comment = ["# quokka limit"] * 4 + ["# and so on"] * 6
    lines = ["def run():", *["value += 1"] * 195, *comment, "faulty()", *["value += 1"] * 193]
    box.commit(files={"a.py": "\n    ".join(lines) + "\n"})
    assert "faulty()" in sent(box, server, "the quokka limit")


def test_a_constant_of_the_class_comes_too(box, server):
    methods = "".join(f"    {line}\n" for line in OTHERS.splitlines())
    basket = (
        f"class Basket:\n    LIMIT = 10\n{methods}    def add_item(self):\n        return self.size <= self.LIMIT\n"
    )
    box.commit(files={"basket.py": basket, "tests/conftest.py": "", "tests/test_basket.py": "def test_it(): pass\n"})
    message = sent(box, server, "Basket.add_item allows one too many")
    assert "LIMIT = 10" in message and "Nearest test: tests/test_basket.py" in message
