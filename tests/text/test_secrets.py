"""What is masked or never read, and what must not be."""

import json
import sys

import pytest

import octomind
from support import credentials
from support.sandbox import PRODUCT
from support.server import KEY, fail
from support.wire import call

mask = octomind.Masker().mask
BODY = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC"
HEADER = "-----BEGIN PRIVATE " + "KEY-----"
# Built from halves, so that scanners do not flag this file.
SECRETS = [
    "ghp_" + "a1" * 18,
    "sk-" + "ant-api03-" + "k7Qz" * 8,
    "AKIA" + "A1" * 8,
    "xoxb-" + "1" * 20,
    "AIza" + "b7" * 17 + "Q",
    KEY,
]


def test_credentials_reach_no_model_session_context_or_hook(box, server):
    lines = [f'token = "{secret}"' for secret in SECRETS] + [
        "url = 'postgres://app:hunter2@db/x'",
        f'k = """{HEADER}',
        BODY,
        BODY,
        '-----END PRIVATE KEY-----"""',
        "last_token = 1",
    ]
    box.commit(files={"token.py": "\n".join(lines)})
    server.script = [call("read", path="token.py", start=9), call("shell", command="cat token.py; env"), "done"]
    task = f"rotate the token {SECRETS[0]}"
    context = box.run("context", task)
    assert "12: last_token = 1" in context.out and "postgres://app:[REDACTED" in context.out and "masked" in context.err
    outputs = [
        context.out,
        box.run("hook", stdin=json.dumps({"prompt": task})).out,
        box.run("run", "--allow", "shell", task).err,
    ]
    for output in [*outputs, json.dumps(server.requests), box.sessions()[0].read_text()]:
        assert "REDACTED" in output
        assert not [secret for secret in [*SECRETS, "hunter2", BODY] if secret in output]


def test_redaction_can_be_turned_off_but_not_for_the_providers_key(box, server):
    box.pipeline("cat", redact=False)
    assert box.run("context", f"{SECRETS[0]} {KEY}").out == f"{SECRETS[0]} {octomind.MASK}"


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com:8080/a@b",
        "postgres://user:${PASSWORD}@db",
        "task-runner-configuration-v2-file",
        "sk-learn-is-not-a-token-at-all",
        f'if line == "{HEADER}":\n    start()',
        "git@github.com:a/b",
        "docker://alpine:3.19@sha256:abc",
        "http://localhost:3000?email=bob@example.com",
        "mysql://user:password@localhost postgres://postgres:postgres@db amqp://guest:guest@mq",
        "sk-" + "x" * 40 + " sk-your-key-here-0123456789abcdef ghp_" + "X" * 36,
        "github_pat_expiration_warning_enabled ASIAPACIFICREGIONONE AKIA" + "IOSFODNN7EXAMPLE",
        "password: changeme\npassword = request.form.get('password2')\ntoken: ${{ secrets.GITHUB_TOKEN }}",
        "cache_key = 'user_profile_v2'\nsecretKey: base64UrlEncodedValue",
        'DATE_KEY = "%Y-%m-%dT%H:%M:%S"\nS3_KEY = "data/2024/01/v1.csv"\nexistingSecret: pg-auth-v2-eu1',
        "secret: Ed25519KeyPair\ntoken = _ctx->u8Tok;\nx://a:$ghToken@b http://localhost:$PORT/@vite/client",
        "<th>Password1:</th><td><ul id=1> {password:!0,image:!0,b2:1} array{password: string|null}>",
        "sk-folding-cube-wrapper-2",
        f"keys with {HEADER} are rejected by PemPrivateKeyLoader, as is -----END",
    ],
)
def test_what_only_resembles_a_credential_stays(text):
    assert mask(text) == text


@pytest.mark.parametrize(
    "text",
    [
        f"-{HEADER}\n-{BODY}\n-{BODY}\n------END PRIVATE KEY-----",
        f'{{"key": "{HEADER}\\n{BODY}\\n{BODY}\\n-----END PRIVATE KEY-----\\n"}}',
        f"{HEADER}\r\nProc-Type: 4,ENCRYPTED\r\n\r\n{BODY}\r\n-----END PRIVATE KEY-----",
        f'k = ("{HEADER}\\n"\n     "{BODY * 2}\\n"\n     "{BODY * 2}\\n"',
        f"{HEADER} {BODY * 2} {BODY * 2}",
    ],
    ids=["diff", "json", "encrypted", "quoted without a footer", "on one line"],
)
def test_a_key_block_is_masked_as_people_paste_it_and_no_more(text):
    masked = mask(f"{text}\nso please accept it")
    assert (
        BODY not in masked and masked.endswith("\nso please accept it") and masked.count("\n") == text.count("\n") + 1
    )


def test_prepare_masks_a_key_in_the_error_of_a_failing_step(box):
    box.pipeline(["sh", "-c", "echo $MOCK_API_KEY >&2; exit 1"])
    box.command = [
        sys.executable,
        "-c",
        "import octomind\ntry: octomind.prepare('a')\nexcept Exception as e: print(repr(e))",
    ]
    printed = box.run(env={"MOCK_API_KEY": KEY, "PYTHONPATH": str(PRODUCT.parent)}).out
    assert octomind.MASK in printed and KEY not in printed


@pytest.mark.parametrize("key", ["lm-studio", "not-needed", "sk-no-key-required", "ollama", "token-abc123"])
def test_a_well_known_stand_in_for_a_key_is_no_secret(box, server, bare, key):
    server.script = [fail(404, f"no model {key}")]
    done = box.run("run", "-m", f"mock:{key}/m", f"set up {key}", env={"MOCK_API_KEY": key}, code=3)
    assert "REDACTED" not in done.err + server.sent() + box.sessions()[0].read_text()


@pytest.mark.parametrize("kind", credentials.KINDS)
def test_each_kind_of_credential(kind):
    assert sum(credentials.is_masked(mask, kind, seed) for seed in range(100)) >= 90


@pytest.mark.parametrize(
    "path, is_secret",
    [
        *((path, True) for path in ("env.production", "app.env.bak", ".dev.vars", ".flaskenv", ".envrc", "tls.key")),
        *((path, True) for path in (".envs/.production/.postgres", ".envlocal", "api-eu.key", "wg.key", "a/b.key")),
        *((path, True) for path in ("a/.aws/credentials", ".docker/config.json", "ops/kubeconfig", ".kube/config")),
        *((path, False) for path in (".environment.ts", "en.key", "pt-BR.key", "env.py", "kubeconfig.go", "a.env.ts")),
    ],
)
def test_which_files_are_secret(box, path, is_secret):
    box.commit(files={path: "quokka\n"})
    assert (path not in box.detect("quokka")) == is_secret


def test_the_values_in_secret_files_are_masked_wherever_they_turn_up(box, server):
    env = "DB_PASSWORD='correct horse battery'\nexport SIGNING=k7Qz0pLm3vXs8RtY1bNc\nHOST=localhost\nMODE=production\n"
    deep = "/".join("abcdefg") + "/.env"
    box.commit(
        files={
            ".gitignore": ".env",
            ".env": env,
            deep: "API_TOKEN=opensesame42\n",
            "db.py": "db('correct horse battery')",
        }
    )
    server.script = [call("shell", command=f"cat .env {deep} | cut -d= -f2"), "Done."]
    done = box.run("run", "--allow", "shell", "the db")
    everything = server.sent() + done.err + box.sessions()[0].read_text()
    assert not [value for value in ("horse", "k7Qz", "opensesame") if value in everything]
    assert "localhost\nproduction\n" in server.sent() and "\ndb('[REDACTED" in server.sent()


def test_a_model_sees_its_own_arguments_as_it_wrote_them(box, server, protocol):
    server.script = [call("edit", path="a.py", old="", new=f"fake = '{SECRETS[0]}'"), "Done."]
    box.run("run", "--allow", "edit", "a task")
    assert SECRETS[0] in server.sent() and SECRETS[0] not in box.sessions()[0].read_text()


@pytest.mark.parametrize("piece", ["eyJ-", "sk-", "://a:", "://a:b/", "token=", "password:'", HEADER, "Bearer ", "SG."])
def test_no_run_of_one_thing_stalls_the_masking(box, piece):
    box.pipeline("cat")
    assert box.run("context", stdin=piece * (2_000_000 // len(piece))).out


@pytest.mark.parametrize(
    "line, shown",
    [
        ("SORT_KEY=created_at", None),
        ("AUTH_TOKEN_HEADER=Authorization\nBYPASS_MODE=strict_mode\nPRIVATE_KEY=config/jwt.pem", None),
        ("LLM_MODEL=gpt-4o-mini-2024-07-18\nIMAGE_TAG=k7Qz0pLm3vXs8RtY1bNc\nQUEUE=jobs-eu-2024-07-v12b", None),
        ("B_PASS=sunshinedog\n# a sunshinedog", "B_PASS=*\n# a sunshinedog"),
        ("E_PASSWORD=*Kd93kfLq02xY", "E_PASSWORD=*"),
        ("DSN=https://k7Qz0pLm3vXs8RtY1bNc@errors.invalid/1", "DSN=https://*@errors.invalid/1"),
        ('TOKEN="first line 1\nsecond line 2"', 'TOKEN="*\n*"'),
        ('{"auths":{"x":{"auth":"Ym9iOmh1bnRlcjI="}}}', '{"auths":{"x":{"auth":"*"}}}'),
    ],
)
def test_which_values_of_a_secret_file_look_secret(box, line, shown):
    box.write(".env", line)
    box.pipeline("cat")
    assert box.run("context", stdin=line).out.replace(octomind.MASK, "*") == (shown or line)


def test_a_secret_file_that_a_command_made_is_known_by_the_next_check(box, server):
    box.commit(files={".gitignore": ".env\n"})
    box.write("../vault", "DB_PASSWORD=opensesame42\n")
    server.script = [call("shell", command="cp ../vault .env"), "Done."]
    done = box.run("run", "--allow", "shell", "--verify", "cut -d= -f2 .env; false", "set it up", code=5)
    assert "\n[REDACTED" in server.sent()
    assert "opensesame" not in server.sent() + done.err + box.sessions()[0].read_text()


def test_a_secret_file_behind_many_folders_is_known_before_a_command_prints_it(box, server):
    box.commit(files={f"part{n}/README": "" for n in range(300)} | {".gitignore": ".env\n"})
    box.write("services/db/.env", "DB_PASSWORD=opensesame42\n")
    server.script = [call("shell", command="cut -d= -f2 services/db/.env"), "Done."]
    box.run("run", "--allow", "shell", "a task")
    assert "[REDACTED" in server.sent()
    assert "opensesame" not in server.sent()


@pytest.mark.parametrize(
    "whole",
    ["opensesame42-and-more7", "z9-before-opensesame42", f"{SECRETS[0]}!and-more7"],
    ids=["starts with another", "ends with another", "starts with a token"],
)
def test_a_secret_that_holds_another_is_masked_whole(box, whole):
    box.write(".env", f"DB_PASSWORD=opensesame42\nADMIN_PASSWORD={whole}\n")
    box.pipeline("cat")
    assert box.run("context", f"try {whole} here").out == "try [REDACTED by octomind] here"
