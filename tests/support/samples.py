"""Made-up source files, and what our output shows of them."""

import re

from support.sandbox import section


def function(name, length, word="value"):
    return f"def {name}():\n" + "".join(f"    {word} = compute({n}, {word})\n" for n in range(length - 1))


def shown_lines(code, path):
    own = re.split(r"\n--- |\nLeads:", code.partition(f"--- {path} (")[2])[0]
    return [int(number) for number in re.findall(r"(?m)^(\d+):", own)]


def code_for(box, *words):
    return section(box.run("context", *words).out, "Code")
