"""The names and ends of definitions, against tree-sitter.

usage: labels.py TREE... [--details]    (needs tree-sitter, and tree-sitter-LANGUAGE for each of LANGUAGES)
"""

import importlib
import random
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import tree_sitter

import tasks
from measure import ROOT

sys.path.append(str(ROOT))
import octomind  # noqa: E402

LANGUAGES = {
    **{".py": "python", ".go": "go", ".rs": "rust", ".c": "c", ".cc": "cpp", ".java": "java", ".rb": "ruby"},
    **{".php": "php", ".cs": "c_sharp", ".js": "javascript", ".ts": "typescript", ".kt": "kotlin", ".ex": "elixir"},
}
DEFINES = re.compile(
    r".*_(definition|declaration|item|spec|specifier|def|signature)|(singleton_)?method|class|module|type_alias"
)
BINDS = {"variable_declarator": "name", "assignment": "left", "assignment_expression": "left", "pair": "key"}
FILES_EACH = 150


def parser_for(language):
    module = importlib.import_module(f"tree_sitter_{language}")
    grammar = getattr(module, "language", None) or getattr(module, f"language_{language}")
    return tree_sitter.Parser(tree_sitter.Language(grammar()))


def name_node(node):
    """The node that names a definition, or None if this is no definition."""
    field = node.child_by_field_name
    if node.type == "call" and re.fullmatch(rb"def(p|macrop?|module)?", node.children[0].text) and node.child_count > 1:
        return node.children[1]  # Elixir
    if node.type in BINDS:
        return field(BINDS[node.type])
    if not DEFINES.fullmatch(node.type) or (node.type.endswith("_specifier") and not field("body")):
        return None
    if node.type == "impl_item":
        return field("type")
    inner = field("name") or field("declarator")
    while inner and inner.type.endswith("declarator") and inner.named_children:
        inner = inner.child_by_field_name("declarator") or inner.named_children[0]
    return inner


def last_word(name):
    return "".join(re.findall(r"\w+", re.split(r"(?<=[\w?!])[(<\s]", name)[0])[-1:])


def reference(root):
    """The name, first line and last line of each definition."""
    pending = [root]
    while pending:
        node = pending.pop()
        pending += node.named_children
        if name := name_node(node):
            last = node.start_point[0] + node.text.rstrip().count(b"\n")
            yield last_word(name.text.decode(errors="replace")), node.start_point[0], last, node


def compare(path, text, root):
    """Yield what was checked, whether it agrees, and the line."""
    known, lines = list(reference(root)), text.split("\n")
    spans = defaultdict(list)
    for name, first, last, _ in known:
        spans[name].append((first, last))
    found = list(octomind.definitions_in(path.name, text))
    for block in octomind.split_blocks(path.name, text, octomind.definitions_in(path.name, text)):
        if block.name:  # its first lines may be the comments above the definition
            at = next((n for n in range(block.start, block.end) if lines[n].strip()), block.start)
            at = max(at, next((own.start for own in found if own.name == block.name and own.end > at), 0))
            yield "labels", any(first <= at <= last for first, last in spans[last_word(block.name)]), at
    for own in found:
        ends = [last for first, last in spans[last_word(own.name)] if first <= own.start <= last]
        if ends:
            yield "ends", own.end - 1 in ends, own.start
    for name, first, last, node in known:
        if re.search("function|method", node.type) and node.child_by_field_name("body"):
            yield "found", any(first <= own.start <= last and last_word(own.name) == name for own in found), first


def main(trees, details):
    paths = defaultdict(list)
    for tree in trees:
        for name in filter(tasks.is_source, tasks.git(tree, "ls-files", "-z").split("\0")):
            paths[LANGUAGES.get(Path(name).suffix)].append(Path(tree, name))
    print("language      labels  agree   ends agree   functions found")
    for language in filter(paths.get, LANGUAGES.values()):
        parser, checked, agreed = parser_for(language), Counter(), Counter()
        for path in random.Random(0).sample(paths[language], min(FILES_EACH, len(paths[language]))):
            text = path.read_text("utf-8-sig", "replace")
            root = parser.parse(text.encode()).root_node
            # Where macros defeat the reference, there is nothing to compare with.
            for what, agrees, line in () if root.has_error else compare(path, text, root):
                checked[what] += 1
                agreed[what] += agrees
                if details and not agrees:
                    print(language, what, f"{path}:{line + 1}:", text.split("\n")[line][:100], file=sys.stderr)
        shares = "".join(f"{100 * agreed[what] / max(1, checked[what]):12.1f}" for what in ("labels", "ends", "found"))
        print(f"{language:12}{checked['labels']:8}{shares}")


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if word != "--details"] or sys.exit(__doc__), "--details" in sys.argv)
