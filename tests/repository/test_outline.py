"""Where definitions begin and end, and what they are called."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octomind

CASES = [
    ("a.py", "class A:\n    @x\n    async def b(self):\n        c(1)\nD = 1\n", "A 1-4, A.b 3-4, D 5-5"),
    ("a.py", 'def a():\n    """\ndef not_one():\n"""\n    pass\n\n# next\nb()\n', "a 1-5"),
    ("a.go", "func (s *S) Run() {\n\tif x(1) {\n\t}\n}\ntype T struct {\n}\n", "S.Run 1-4, T 5-6"),
    ("a.go", "func A() {\n\tx := `\nfunction b() {\n}\n`\n}\n", "A 1-6"),
    (
        "a.rs",
        "impl<T> Show for Box<T>\nwhere T: X\n{\n    pub(crate) fn show(&self) {\n    }\n}\n",
        "Box 1-6, Box.show 4-5",
    ),
    ("a.c", "static int *\nparse(char *s,\n      int n)\n{\n  while (n) {\n  }\n}\nint proto(void);\n", "parse 2-7"),
    (
        "a.c",
        "void f(void) {\n  struct client *c;\n  FOREACH(c, all) {\n  }\nout:\n#if X\n  go();\n#endif\n}\n",
        "f 1-9",
    ),
    ("a.c", "#define A(x) \\\n  x\n#define B 1\nstruct s {\n  struct t *next;\n};\n", "A 1-2, B 3-3, s 4-6"),
    ("a.cc", "Status DB::Get(int a) const {\n}\n}  // namespace\n", "DB.Get 1-2"),
    ("a.ts", "export class A<T> {\n  private go<U extends B<T>>({ x }: P): Promise<U> {\n  }\n}\n", "A 1-4, A.go 2-3"),
    ("a.ts", "export function pick<T, K extends keyof T>(\n  a: T,\n): K {\n}\n", "pick 1-4"),
    ("a.js", "res.go = function () {\n};\ndescribe('x', function () {\n});\n", "go 1-2"),
    (
        "a.rb",
        "module M\n  def self.call(env)\n  rescue\n  end\n  def ok?\n  end\nend\n",
        "M 1-7, M.call 2-4, M.ok? 5-6",
    ),
    ("a.java", "class A {\n  /* void not() {\n */\n  int b()\n      throws E {\n  }\n}\n", "A 1-7, A.b 4-6"),
    ("a.rst", "Title\n=====\n\ntype of thing\n\nNext one\n--------\n\n    def code():\n", "Title 1-5, Next one 6-9"),
    ("a.md", "# Title\n```\n# a comment\n```\n## Use\nclass of things\n", "Title 1-4, Use 5-6"),
    ("a.txt", "class Notes\n", ""),
    ("a.c", "int a(void) {\n  return (1<<BITS);\n}\nint b(void) {\n}\n", "a 1-3, b 4-5"),
    ("a.rb", "def a\n  run(<<SQL)\ndef not_one\nSQL\nend\n", "a 1-5"),
    ("a.py", "def a():\n    pass\n\ntry:\n    def b():\n        pass\nexcept E:\n    pass\n", "a 1-2, b 5-6"),
    ("a.py", 'def a():\n    """x \\\\\\""" y\n    """\ndef b():\n    """z"""\n', "a 1-3, b 4-5"),
    ("a.js", "class A {\n  #b(x) {\n    c(x)\n  }\n}\n", "A 1-5, A.#b 2-4"),
]


@pytest.mark.parametrize("path, text, expected", CASES)
def test_names_and_ends(path, text, expected):
    found = octomind.definitions_in(path, text.removesuffix("\n"))
    assert ", ".join(f"{own.name} {own.start + 1}-{own.end}" for own in found) == expected


def blocks_of(path, text):
    return octomind.split_blocks(path, text, octomind.definitions_in(path, text))


def test_what_follows_a_definition_does_not_carry_its_name():
    blocks = blocks_of("a.py", "class A:\n    # why\n    def b(self):\n        pass\n\n    c = 1\n\nrun()\n")
    assert [(block.start + 1, block.name) for block in blocks] == [(1, "A"), (2, "A.b"), (5, "A"), (7, "")]


LINES = st.sampled_from([line for _, text, _ in CASES for line in text.split("\n")] + ["end = 1", "/*", "<<EOT", "\r"])


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(sorted({path for path, _, _ in CASES})), st.lists(LINES, max_size=30).map("\n".join))
def test_the_blocks_of_any_text_are_its_lines_in_order(path, text):
    blocks = blocks_of(path, text)
    assert "\n".join(block.text for block in blocks) == text.removesuffix("\n")
    assert [block.start for block in blocks] == [0, *(block.end for block in blocks[:-1])]


def test_a_short_function_is_one_unit_with_its_comment_and_the_blank_lines_below():
    text = "var a = 1;\n/* why */\n\nfunction b() {\n" + "  go();\n" * 40 + "}\n\nfunction c() {\n}\n"
    blocks = blocks_of("a.js", text)
    assert [(block.name, block.unit) for block in blocks] == [("a", 0), ("b", 1), ("b", 1), ("b", 1), ("c", 46)]


@pytest.mark.parametrize(
    "path, code",
    [
        ("a.py", "def first():\n    return \"'''\"\ndef second():\n    pass\ndef third():\n    pass  # '''\n"),
        ("a.js", "function first() {\n  f('`')\n}\nfunction second() {\n}\nfunction third() {\n  // `\n}\n"),
    ],
)
def test_a_stray_long_quote_in_a_string_or_a_comment_opens_nothing(path, code):
    assert [found.name for found in octomind.definitions_in(path, code)] == ["first", "second", "third"]
