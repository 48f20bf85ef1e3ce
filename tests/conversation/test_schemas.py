"""Our validator against the package jsonschema."""

import json
from typing import Literal, Optional, Union

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octomind

SEEDED = settings(max_examples=500, deadline=None, derandomize=True, database=None)
NAMES = st.sampled_from(["a", "b", "path", "line", "children"])
SCALARS = st.sampled_from([None, True, False, 0, 1, 1.0, 2, 2.5, -1, "", "a", "ab", "bug", "é"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner), max_leaves=6)
TYPES = st.sampled_from([*octomind.JSON_TYPES, "integer"])


def schemas(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    keywords = {
        **dict.fromkeys(octomind.BOUNDS, st.integers(0, 2)),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), several),
        **dict.fromkeys(("additionalProperties", "propertyNames", "items", "not"), inner),
        "type": TYPES | st.lists(TYPES, min_size=1, unique=True),
        "properties": st.dictionaries(NAMES, inner),
        "required": st.lists(NAMES, unique=True),
        "enum": st.lists(SCALARS, min_size=1),
        "const": VALUES,
        "pattern": st.sampled_from(["^a", "b$"]),
        "uniqueItems": st.booleans(),
    }
    entries = st.one_of(st.tuples(st.just(name), values) for name, values in keywords.items())
    return st.lists(entries, min_size=1, max_size=3).map(dict)


class Finding(pydantic.BaseModel, extra="forbid"):
    path: str = pydantic.Field(pattern="^a", max_length=2)
    line: Optional[int] = pydantic.Field(None, gt=0)
    a: Union[Literal["bug", "ab"], tuple[int, bool], set[int]] = "bug"
    b: dict[str, float] = {}
    children: list["Finding"] = []


# As zod 4's toJSONSchema writes it.
FROM_ZOD = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "path": {"type": "string", "minLength": 1},
        "line": {"anyOf": [{"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991}, {"type": "null"}]},
        "b": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
        "children": {"type": "array", "items": {"$ref": "#"}},
    },
    "required": ["path"],
    "additionalProperties": False,
}


def agree(schema, value):
    ours = not octomind.answer_mismatch(octomind.to_json(value), octomind.checked_schema(schema))
    assert ours == jsonschema.Draft202012Validator(schema).is_valid(value)


@SEEDED
@given(schemas(st.recursive(st.booleans(), schemas, max_leaves=4)), VALUES)
def test_any_schema(schema, value):
    agree(schema, value)


@SEEDED
@given(st.sampled_from([Finding.model_json_schema(), FROM_ZOD]), st.dictionaries(NAMES, VALUES, max_size=2))
def test_those_that_pydantic_and_zod_write(schema, fields):
    agree(schema, {"path": "a", "children": [{"path": "ab", **fields}]})


@pytest.mark.parametrize(
    "content, words",
    [
        ('{"properties": {"a": {"if": {}}}}', '"if" is not supported'),
        ('{"$ref": "other.json"}', "into the schema itself"),
        ('{"$ref": "#/$defs/gone"}', "points at nothing"),
        ('{"anyOf": [{"$ref": "#"}]}', "leads back to itself"),
        ('{"type": "text"}', "schema.type fits none"),
        ('{"pattern": "("}', "regular expression"),
        ('{"type": "object",}', "not valid JSON"),
        ("[]", "must be a JSON object"),
        ('{"anyOf": [3]}', "must be of type object, not 3"),
        ('{"properties": []}', "schema.properties"),
        ('{"minimum": true}', "schema.minimum"),
        ('{"required": [1]}', "schema.required"),
        pytest.param("{}" + " " * (1 << 20), "limit of 1 MiB", id="large"),
    ],
)
def test_a_schema_that_cannot_be_checked_is_refused_before_any_call(box, server, content, words):
    assert words in box.run("run", "--schema", box.write("s.json", content), "a task", code=2).err
    assert not server.requests


def test_a_deep_answer_is_checked_against_recursive_choices(box, server, bare):
    choices = [{"properties": {"a": {"$ref": "#"}}, "required": [name]} for name in "bca"]
    box.write("schema.json", json.dumps({"anyOf": [*choices, {"type": "null"}]}))
    server.script = ['{"a":' * 95 + "null" + "}" * 95]
    assert box.run("run", "--schema", "schema.json", "a task").out.strip() == server.script[0]
