"""The rules that keep octomind.py readable from top to bottom."""

import ast
import re

from support.sandbox import PRODUCT

SOURCE = PRODUCT.read_text()
BANNERS = [(SOURCE.count("\n", 0, m.start()), m[1]) for m in re.finditer(r"(?m)^# --- ([\w -]+):", SOURCE)]
STATEMENTS = [node for node in ast.parse(SOURCE).body if node.lineno > BANNERS[0][0]]


def section(node):
    return sum(line < node.lineno for line, _ in BANNERS) - 1


def defined(node):
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return [node.name]
    targets = getattr(node, "targets", None) or [getattr(node, "target", ast.Pass())]
    return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]


def used(node):
    """The names that a statement reads and does not bind itself."""
    names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
    local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name.id for name in names} - local - {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}


HOMES = {name: section(node) for node in STATEMENTS for name in defined(node)}


def test_each_section_uses_only_those_above_it():
    assert len(BANNERS) > 9
    assert not [(node.lineno, name) for node in STATEMENTS for name in used(node) if HOMES.get(name, 0) > section(node)]


def test_only_progress_and_the_commands_print_prompt_or_exit():
    titles = [title for _, title in BANNERS]
    outer = {titles.index("Progress"), *range(titles.index("Usage"), len(titles))}
    inner = [ast.unparse(node) for node in STATEMENTS if section(node) not in outer]
    assert not re.findall(r"\b(?:print|input|exit)\(|sys\.std\w+", "\n".join(inner))


def test_the_header_maps_the_ten_parts_by_names_that_lie_in_them():
    parts = re.split(r"(?m)^# === Part \d+\. ", SOURCE)[1:]
    rows = re.split(r"(?m)^ +\d+ ", ast.get_docstring(ast.parse(SOURCE)).partition("To follow")[0])[1:]
    assert len(parts) == len(rows) == 10
    for part, row in zip(parts, rows):
        assert row.startswith(part.partition(":")[0])
        for name in re.findall(r"`(\w+)", row):
            assert re.search(rf"(?m)^(?:def |class )?{name}\b", part)


def test_every_name_is_defined_once_and_used():
    assert len(HOMES) == sum(len(defined(node)) for node in STATEMENTS)
    assert set(HOMES) - set().union(*map(used, STATEMENTS)) == {"__all__", "prepare"}
