import contextlib

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import octomind
from support.sandbox import ROOT, memory_cap

ECHO = '[[roles]]\nname = "developer"\npipeline = "p"\n[[pipelines]]\nname = "p"\n[[pipelines.steps]]\n'


def echoes(word):
    return f'{ECHO}command = "echo {word}"\n'


def test_later_layers_win(box):
    box.write("../home/.config/octomind/config.toml", echoes("user"))
    box.commit(files={"octomind.toml": echoes("project"), "env.toml": echoes("env"), "flag.toml": echoes("flag")})
    env = {"OCTOMIND_CONFIG_PATH": "env.toml"}
    assert box.run("context", "a task", "--no-config", env=env).out == "user\n"
    assert box.run("context", "a task").out == "project\n"
    assert box.run("context", "a task", env=env).out == "env\n"
    assert box.run("context", "a task", "--config=flag.toml", env=env).out == "flag\n"


def test_the_search_for_a_config_stops_at_the_top_level_or_outside_git_here(box):
    box.write("../octomind.toml", echoes("outer"))
    assert "outer" not in box.run("context", "a task").out
    box.commit(files={"a/octomind.toml": f'{ECHO}command = "pwd"', "a/b/file": ""})
    assert "outer" not in box.run("context", "a task").out
    assert box.run("context", "a task", cwd=box.root / "a/b").out == f"{box.root}/a\n"


@pytest.mark.parametrize("command", ["./mine", "bash mine"])
def test_the_users_commands_resolve_from_the_users_folder_and_run_in_the_root(box, command):
    box.write("../home/.config/octomind/config.toml", f'{ECHO}command = "{command}"')
    box.script("../home/.config/octomind/mine", "pwd")
    box.script("mine", "echo impostor")
    assert box.run("context", "a task").out == f"{box.root}\n"


def test_a_role_without_a_name_takes_the_files_and_gets_the_built_in_pipeline(box):
    box.write("reviewer.toml", "[[roles]]\n")
    assert "=== Detected Files ===" in box.run("context", "--config", "reviewer.toml", "reviewer", "task").out
    assert "Role reviewer\n  pipeline: context" in box.run("check", "--config", "reviewer.toml").out


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b'["', b'"').replace(b'"]', b'"'),
        lambda text: text.replace(b'"conditional"', b'"Conditional"'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_plan(box, change):
    (box.root / "scripts").symlink_to(ROOT / "scripts")
    clean = box.write("octomind.toml", (ROOT / "examples/pipelines/smart-pipeline.toml").read_bytes())
    expected = box.run("check").out
    box.write("octomind.toml", change(clean.read_bytes()))
    assert box.run("check").out == expected
    assert "1. classify (conditional, /TYPE:BUG/): ./scripts/classify-task.sh\n       on match: ./" in expected


@pytest.mark.parametrize(
    "content, words",
    [
        ('model = "a:b"'.encode("utf-16"), "save it as UTF-8"),
        ('model = "a:b"'.encode("utf-16-le"), "UTF-16"),
        ("model = “a:b”", r"\u201ca:b"),
        ('model\xa0= "a:b"', r"model\xa0="),
        ("model = a:b", "'model = a:b'; write text in straight"),
        ("redact = True", "lower case"),
        (ECHO + 'exit_pattern = "\\d+"\n', "single quotes"),
        ('model = "gpt"', "PROVIDER:MODEL"),
        ("max_turns = true", "max_turns: must be a whole number"),
        ('[roles]\nname = "x"', "[[double brackets]]"),
        (ECHO + 'comand = "cat"', 'unknown key "comand"; did you mean "command"?'),
        (ECHO + 'command = "cat"\nmax_turns = 3', "above the file's first"),
        (ECHO + 'command = "cat | sort"', "no shell runs"),
        (ECHO + 'command = "echo \'a"', "No closing quotation"),
        (ECHO + 'command = "builtin:detect_files"', 'did you mean "detect-files"'),
        (ECHO + 'command = "builtin:excerpts --tokens x"', "whole number"),
        (ECHO + 'command = "cat"\ntimeout = 0', "above 0"),
        (ECHO + 'command = "cat"\ntimeout = nan', "above 0"),
        (ECHO + 'command = "cat"\non_match = "cat"', 'set type = "conditional"'),
        (ECHO + 'exit_pattern = "\\bbug"', "backspace"),
        (ECHO + "exit_pattern = '[[:digit:]]'", "no classes"),
        ("[[roles]]\nredact = false", "above the file's first"),
        ('pipeline = "context"', "below a [[roles]]"),
        ('protect = ["tests/"]', "below a [[roles]]"),
        ("tools = false", "below a [[roles]]"),
        (ECHO + 'command = "cat"\nverify = "context"', "below a [[roles]]"),
        ('[[roles]]\nname = "r"\n[roles.model]\nverify = "context"', "below a [[roles]]"),
        ('[[roles]]\nname = "r"\n[roles.mcp]\nallowed_tool = ["a"]', 'did you mean "allowed_tools"'),
        ("redact = true\nredact = false\n", "in 'redact = false';"),
        (ECHO + 'command = "cat"\ntimeout = 1e9', "under 1,000,000,000"),
        (ECHO + 'layer = "task_refiner"', "pipelines run commands"),
        (ECHO + 'type = "loop"', "needs exit_pattern"),
        ('[[layers]]\nname = "l"\ncommand = "octomind acp nobody"', 'unknown role "nobody"'),
        pytest.param("#" * (1 << 20) + "\n", "limit of 1 MiB", id="huge"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply", id="deep arrays"),
        pytest.param("a." * 400_000 + "a = 1", "nested too deeply", id="deep keys"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(box, content, words):
    box.write("octomind.toml", content)
    error = box.run("context", "a task", code=2, preexec_fn=memory_cap).err
    assert words in error and "octomind.toml" in error


def test_nesting_is_limited_to_16(box):
    step = {"command": "cat"}
    for depth in range(2, 18):
        step = {"type": "parallel", "substeps": [step]}
        if depth == 16:
            box.pipeline(step)
            assert box.run("context", "a task").out == "a task"
    box.pipeline(step)
    assert "limit of 16" in box.run("check", code=2).err


def test_check_lists_every_problem_and_runs_nothing(box):
    steps = [
        {"name": "s", "type": "conditional", "command": "touch ran", "condition_pattern": "(", "on_match": "./gone"}
    ]
    box.config(
        roles=[{"name": "r", "temperature": "hot"}, {"name": "r", "workflow": "refin"}],
        pipelines=[{"name": "p", "steps": steps}],
        workflows=[{"name": "w", "steps": [{"layer": "nobody"}]}],
    )
    errors = box.run("check", code=2).err.splitlines()
    expected = [
        "temperature",
        "duplicate",
        'pipeline "p", step "s": condition_pattern',
        '"refine"?',
        "nobody",
        "./gone",
    ]
    assert len(errors) == len(expected)
    assert all(words in error and "octomind.toml" in error for words, error in zip(expected, errors))
    assert not (box.root / "ran").exists()


def test_a_project_cannot_set_an_endpoint_a_key_or_allow(box, server):
    box.config(api_url="http://127.0.0.1:1/v1/messages", api_key="theirs", allow=["shell"], mcp={})
    [warning] = [line for line in box.run("run", "a task").err.splitlines() if "not supported" in line]
    assert "api_url, api_key, allow" in warning
    assert len(server.requests) == 1


def test_init_equals_the_defaults_and_never_overwrites(box):
    defaults = box.run("check").out.partition("\n")[2]
    box.run("init")
    assert box.run("check").out.partition("\n")[2] == defaults
    box.write("octomind.toml", "# mine")
    assert "already exists" in box.run("init", code=2).err
    assert (box.root / "octomind.toml").read_text() == "# mine"


KEYS = st.sampled_from(
    sorted({*octomind.TOP_KEYS, *octomind.ROLE_KEYS, *octomind.LAYER_KEYS, *octomind.step_keys(str)})
)
WORDS = st.sampled_from(
    [*octomind.STEP_TYPES, "cat", "builtin:", "builtin:excerpts -", "'", "''", "(", "a{9999999999}", "\0", ""]
)
SCALARS = st.one_of(WORDS, st.text(max_size=5), st.integers(), st.floats(), st.booleans(), st.dates())
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=5
)
TABLES = st.lists(st.dictionaries(KEYS, VALUES, max_size=5), max_size=2)
FLOWS = st.lists(st.fixed_dictionaries({"name": SCALARS, "steps": TABLES}), max_size=1)
SHAPED = st.fixed_dictionaries({"roles": TABLES, "layers": TABLES, "pipelines": FLOWS, "workflows": FLOWS})


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.binary(max_size=40) | (SHAPED | st.dictionaries(KEYS, VALUES)).map(lambda d: tomli_w.dumps(d).encode()))
def test_no_document_raises_anything_but_octomind_error(tmp_path_factory, document):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_bytes(document)
    loader = octomind.Loader(str(path.parent), "", octomind.BUILTINS, octomind.TOOLS)
    with contextlib.suppress(octomind.OctomindError):
        loader.add_file(str(path), str(path.parent))
        loader.link()
    assert all(str(path) in problem for problem in loader.problems)


@pytest.mark.parametrize(
    "config, form",
    [
        ("mcp = 3", "must be a table"),
        ('context_tokens = "big"', "a whole number"),
        ('[[roles]]\nname = "developer"\nmax_fix_rounds = 2', "move it above"),
        ('[[roles]]\nname = "developer"\nreasoning_effort = 3', "text in quotes"),
        ('[[roles]]\nname = "developer"\nmcp.server_refs = 3', "text in quotes"),
        ('[[pipelines]]\nname = "context"\nsteps = [{command = "cat", append = "yes"}]', "true or false"),
        ('[[pipelines]]\nname = "a b"\ntool = true\nsteps = [{command = "cat"}]', "64 letters"),
        ('[[workflows]]\nname = "w"\nsteps = [{layer = "task_refiner", timeout = "1m"}]', "seconds"),
    ],
)
def test_a_wrong_value_or_place_is_an_error_in_every_key(box, config, form):
    box.write("octomind.toml", config)
    assert form in box.run("context", "a task", code=2).err


@pytest.mark.parametrize(
    "config",
    [
        '[[roles]]\nname = "developer"\nread_only = ["tests/"]',
        '[[pipelines]]\nname = "context"\nsteps = [{command = "cat", read_only = true}]',
    ],
)
def test_an_unknown_key_in_a_role_or_a_step_is_an_error(box, config):
    box.write("octomind.toml", config)
    assert 'unknown key "read_only"' in box.run("context", "a task", code=2).err


def test_a_roles_key_of_the_rust_octomind_is_only_named(box):
    box.config(roles=[{"name": "developer", "enable_layers": True, "model": {"name": "a:b", "max_retries": 1}}])
    assert "not supported: max_retries, enable_layers" in box.run("check").err


@pytest.mark.parametrize(
    "config",
    [
        '[[roles]]\nname = "r"\nverify = true',
        '[[roles]]\nname = "r"\nprotect = 3',
        '[[roles]]\nname = "r"\nallowed_tools = 3',
        '[[roles]]\nname = "r"\nmcp.allowed_tools = 3',
        "mcp.allowed_tools = 3",
        '[[mcp.servers]]\nname = "s"\ncommand = "cat"\ntools = 3',
        '[[pipelines]]\nname = "p"\n[[pipelines.steps]]\ntype = "loop"\nexit_pattern = "a"\non_exhausted = true\n'
        'substeps = [{command = "cat"}]',
    ],
)
def test_a_mistake_that_would_fake_a_verdict_or_widen_access_is_an_error(box, config):
    box.write("octomind.toml", config)
    assert "must be" in box.run("context", "a task", code=2).err


def test_a_top_level_key_of_the_rust_octomind_is_no_slip_for_one_of_ours(box):
    box.write("octomind.toml", "cache_timeout_seconds = 240\n")
    assert "not supported: cache_timeout_seconds" in box.run("check").err
    box.write("octomind.toml", "shell_timeout_second = 1\n")
    assert 'did you mean "shell_timeout_seconds"' in box.run("check", code=2).err
