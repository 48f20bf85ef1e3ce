"""Each way out passes the one masker, and paths and settings stay true."""

import pytest

from octomind import MASK
from support.wire import call

VALUE = "wJalr9XUtnFEMI7K7MDENGbPxRfiCY3x"


def everything(box, server, done):
    return server.sent() + done.out + done.err + "".join(path.read_text() for path in box.sessions())


def test_the_warning_of_an_optional_step(box):
    box.write(".env", "DB_PASSWORD=opensesame42\n")
    box.pipeline({"command": ["sh", "-c", "cut -d= -f2 .env; false"], "optional": True})
    done = box.run("context", "--format", "jsonl", "a task")
    assert MASK in done.err
    assert "opensesame" not in done.out + done.err


@pytest.mark.parametrize(
    "name", ["AWS_SECRET_ACCESS_KEY", "DB_PASSWORD", "PGPASSWORD", "CI_JOB_TOKEN", "STRIPE_WEBHOOK_SECRET"]
)
def test_a_credential_in_the_environment(box, server, name):
    done = box.run("fix", "--allow", "edit", f"echo got ${name}; false", env={name: VALUE}, code=5)
    assert f"got {MASK}" in server.sent()
    assert VALUE not in everything(box, server, done)


def test_a_secret_that_pytest_has_shortened(box, server):
    box.write("test_a.py", "import os\ndef test():\n    assert os.environ['DB_PASSWORD'] == 'a' * 40\n")
    done = box.run("fix", "--allow", "edit", "pytest -q", env={"DB_PASSWORD": VALUE + "Zk81mQw04LpT"}, code=5)
    assert f"'{MASK}...{MASK}'" in server.sent()
    assert VALUE[:8] not in everything(box, server, done)


@pytest.mark.parametrize(
    "claim",
    ["key == 'nope'", "'Bearer of ' + key + ' ' == 'Bearer of ' + key", "'a' + key * 2 == 'b' + key * 2"],
    ids=["twice", "to its end", "to its start"],
)
def test_no_long_piece_is_left_of_a_secret_that_pytest_has_shortened(box, server, claim):
    secret = VALUE + "Zk81mQw0"
    box.write("test_a.py", f"import os\ndef test_a():\n    key = os.environ['DB_PASSWORD']\n    assert {claim}\n")
    done = box.run("fix", "--allow", "edit", "pytest -q", env={"DB_PASSWORD": secret}, code=5)
    seen = everything(box, server, done)
    assert [at for at in range(len(secret) - 5) if secret[at : at + 6] in seen] == []


def test_an_item_of_a_list_that_is_a_word_of_a_password_stays(box):
    box.pipeline("cat")
    task = "parts:\n  - battery\n"
    assert box.run("context", task, env={"DB_PASSWORD": "correct horse battery"}).out == task


def test_a_secret_file_that_a_command_makes_and_prints(box, server):
    box.write("../vault", "DB_PASSWORD=opensesame42\n")
    server.script = [call("shell", command="cp ../vault .env; cut -d= -f2 .env"), "Done."]
    done = box.run("run", "--allow", "shell", "a task")
    assert "opensesame" not in everything(box, server, done)


def test_a_secret_across_the_cut_of_a_failed_steps_output(box):
    box.pipeline(["sh", "-c", "printf %s $DB_PASSWORD; printf '%4080s' .; false"])
    done = box.run("context", "a task", env={"DB_PASSWORD": VALUE}, code=1)
    assert VALUE[-10:] not in done.err


def test_a_models_name_in_a_secret_file_is_a_setting(box, server):
    name = "gpt-4o-mini-2024-07-18"
    box.commit(files={".env": f"LLM_MODEL={name}\n", "llm.py": f"MODEL = '{name}'\n"})
    box.run("run", "-n", "s", "-m", f"mock:{name}", "a task")
    server.script = [call("edit", path="llm.py", old=name, new="other")] * 2 + ["Done."]
    box.run("run", "-r", "s", "--allow", "edit", "change the model", env={"OCTOMIND_MODEL": ""})
    assert server.requests[-1]["model"] == name
    assert (box.root / "llm.py").read_text() == "MODEL = 'other'\n"


def test_a_path_that_holds_a_password_stays_a_path(box):
    code = "def cart():\n    connect('acme-shop')\n"
    box.commit(files={".env": "POSTGRES_PASSWORD=acme-shop\n", "packages/acme-shop/cart.py": code})
    box.pipeline("builtin:detect-files", "builtin:excerpts", "tee ../seen")
    box.run("context", "the cart")
    seen = (box.folder / "seen").read_text()
    assert "--- packages/acme-shop/cart.py (whole)" in seen
    assert f"connect('{MASK}')" in seen


def test_a_folder_whose_name_is_a_password_is_listed(box, use):
    box.commit(files={".env": "POSTGRES_PASSWORD=acme-shop\n", "packages/acme-shop/a.py": "", "packages/web/a.py": ""})
    assert use("read", path="packages") == "packages/acme-shop/\npackages/web/"


@pytest.mark.parametrize(
    "path, value",
    [
        (".env", "ЗимнийВечер123"),
        (".env", "correct horse battery staple"),
        (".env", "[Zq8vLm2Xp9Rt"),
        (".envs/.production/.postgres", "Zq8vLm2Xp9Rt"),
    ],
)
def test_a_password_of_any_script_or_start_in_any_secret_folder(box, path, value):
    box.write(path, f"DB_PASSWORD={value}\n")
    box.pipeline("cat")
    assert box.run("context", f"try {value} here").out == f"try {MASK} here"


def test_the_diff_of_an_edit_beside_a_private_key(box, server, bare):
    data = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC\n" * 6
    key = "-----BEGIN PRIVATE " + f"KEY-----\n{data}-----END PRIVATE KEY-----"
    box.write("tls.py", f"import ssl\nKEY = '''{key}'''\nport = 1\n")
    server.script = [call("edit", path="tls.py", old="port = 1", new="port = 2"), "Done."]
    done = box.run("run", "--allow", "edit", "a task")
    assert "+port = 2" in done.err
    assert "MIIEvQ" not in everything(box, server, done)


def test_a_refused_edit_does_not_tell_whether_a_guess_at_a_secret_is_right(box, use):
    box.write("app.py", f'token = "{VALUE}"\n')
    right = use("edit", allow="", path="app.py", old='token = "wJ', new="x")
    wrong = use("edit", allow="", path="app.py", old='token = "wK', new="x")
    assert right == wrong


@pytest.mark.parametrize(
    "path, line", [(".pgpass", "localhost:5432:app:bob:Tr0ub4dor"), (".env.distributed", "DB_PASSWORD=Tr0ub4dor")]
)
def test_a_password_in_a_less_usual_file(box, path, line):
    box.write(path, line + "\n")
    box.pipeline("cat")
    assert box.run("context", "try Tr0ub4dor here").out == f"try {MASK} here"


@pytest.mark.parametrize(
    "line",
    [
        "DB_PASSWORD_PROD=Walrus-Teapot-77",
        "PASSWORD2=Otter-Teapot-42",
        "# old: DB_PASSWORD=Tangerine-Teapot-7",
        "B_PASSWORD = purple Teapot dish washer",
        "C_PASSWORD\t=\tcorrect-Teapot-battery",
        "  D_PASSWORD=purple Teapot dish",
        "db.password=purple Teapot dish",
        "E_PASSWORD: purple Teapot dish",
        r"F_PASSWORD='it'\''sTeapot4x'",
    ],
)
def test_a_password_with_a_longer_name_or_spaces_around_its_sign(box, server, line):
    box.write(".env", line + "\n")
    server.script = [call("shell", command="cat .env"), "Done."]
    done = box.run("run", "--allow", "shell", "a task")
    assert "Teapot" not in everything(box, server, done)


def test_a_key_of_two_lines_leaves_two_lines(box):
    box.pipeline(["sh", "-c", 'echo "one $X_API_KEY two"'])
    done = box.run("context", "a task", env={"X_API_KEY": f"{VALUE}\n{VALUE[::-1]}"})
    assert f"one {MASK}\n two" in done.out


@pytest.mark.parametrize(
    "written",
    [
        "'Zq8v#{K2mXp9Lw'",
        "Example2024Zq8vK2mXp9Lw",
        "{Zq8vK2mXp9Lw}",
        "Zq8v...K2mXp9Lw",
        r'"Zq8v\"K2mXp9Lw"',
        "Zq8vK2mXp9Lw;",
        r"'it'\''sTr0ub4dor'",
        "'it'\"'\"'sTr0ub4dor'",
        "ExampleCorp2024",
        "/blue/Heron-77",
        "Summer...Rain-5",
        "'!#%&*+^~?=<>'",
    ],
)
def test_an_odd_password_as_a_shell_reads_it(box, server, written):
    box.write(".env", f"DB_PASSWORD={written}\n")
    server.script = [call("shell", command='. ./.env; echo "got $DB_PASSWORD"'), "Done."]
    box.run("run", "--allow", "shell", "a task")
    assert f"got {MASK}" in server.sent()


def test_a_refusal_names_the_secret_file_and_not_the_query(box, server):
    box.write(".env", "A=hello\n")
    server.script = [call("search", query="hello", path=".env"), "Done."]
    box.run("run", "a task")
    assert "Error: .env is not available: may hold secrets" in server.sent()


@pytest.mark.parametrize(
    "line, marker", [('password = "Zq8vK2mT9xLp4Rw7"', "password"), ('DB = "pg://app:Zq8vK2mT9xLp4Rw7@db"', "pg://")]
)
def test_a_secret_stays_hidden_when_an_edit_removes_its_marker(box, server, line, marker):
    box.write("db.py", line + "\n")
    server.script = [call("edit", path="db.py", old=marker, new="login"), call("read", path="db.py"), "Done."]
    done = box.run("run", "--allow", "edit", "a task")
    assert "login" in server.requests[-1]["messages"][-1]["content"]
    assert "Zq8vK2" not in everything(box, server, done)


def test_a_urls_password_of_plain_words_stays_hidden_in_a_variable_of_its_own(box, server):
    box.write("db.py", 'URL = "pg://app:sunflowerfield@db"\n')
    edit = call("edit", path="db.py", old='URL = "pg://app:', new='PASSWORD = "')
    server.script = [edit, call("read", path="db.py"), "Done."]
    done = box.run("run", "--allow", "edit", "a task")
    assert f'PASSWORD = "{MASK}' in server.requests[-1]["messages"][-1]["content"]
    assert "sunflowerfield" not in everything(box, server, done)


def test_a_token_stays_hidden_when_an_edit_joins_a_word_to_it(box, server):
    box.write("a.py", f'GH = "ghp_{VALUE}"\n')
    server.script = [call("edit", path="a.py", old='GH = "', new='GH = "x'), call("read", path="a.py"), "Done."]
    box.run("run", "--allow", "edit", "a task")
    assert server.requests[-1]["messages"][-1]["content"] == f'1: GH = "x{MASK}"\n'


def test_the_code_in_a_venv_named_env_is_no_secret(box, use):
    box.write(".env/pyvenv.cfg", "home = /usr/bin\n")
    box.write(".env/lib/auth.py", "password = self.password\n")
    box.write("a.py", "a = self.password\n")
    assert use("shell", command="cat a.py") == "a = self.password\n"


def test_a_secret_that_such_a_venv_exports_is_hidden(box, use):
    box.write(".env/pyvenv.cfg", "home = /usr/bin\n")
    box.write(".env/bin/activate", "export DB_PASSWORD=blue-heron-lake-77\n")
    assert use("shell", command=". .env/bin/activate; echo $DB_PASSWORD") == f"{MASK}\n"


def test_a_password_of_one_word_is_hidden_after_its_name_in_any_case(box):
    box.pipeline("cat")
    done = box.run("context", "see db_password: sunshine", env={"DB_PASSWORD": "sunshine"})
    assert done.out == f"see db_password: {MASK}"


def test_a_word_that_starts_an_edited_files_token_stays(box, server):
    box.write("a.py", f'a = 1\nGH = "github_pat_{VALUE}"\nprint("to github...")\n')
    server.script = [call("edit", path="a.py", old="a = 1", new="a = 2"), call("read", path="a.py"), "Done."]
    box.run("run", "--allow", "edit", "a task")
    assert "to github..." in server.requests[-1]["messages"][-1]["content"]


def test_a_module_that_is_named_like_a_setting_stays(box, use):
    box.write(".env", "AUTH=keycloak\n")
    box.write("a.py", "import auth.keycloak\n")
    assert use("read", path="a.py") == "1: import auth.keycloak\n"


def test_a_password_of_one_word_in_pgpass(box, server):
    box.write(".pgpass", "db:5432:shop:app:sunshine\n")
    server.script = [call("shell", command="cat .pgpass"), "Done."]
    box.run("run", "--allow", "shell", "a task")
    assert f"shop:app:{MASK}" in server.sent()


@pytest.mark.parametrize("value", ["Zq8vK2mT9xLw9Rt5Yb", "correcthorsebatterystaplemonkey", "4815162342108765"])
def test_both_ends_of_a_shortened_secret_of_any_kind(box, value):
    box.pipeline("cat")
    done = box.run("context", f"got '{value[:7]}...{value[-7:]}'", env={"DB_PASSWORD": value})
    assert done.out == f"got '{MASK}...{MASK}'"


def test_words_that_a_secret_shares_with_code_stay(box):
    box.pipeline("cat")
    task = "see cfg['x-secret-key']"
    assert box.run("context", task, env={"JWT_SECRET": "my-app-secret-key-2024"}).out == task
