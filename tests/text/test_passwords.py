"""A password in settings is masked even if it reads like words. Those that tests and docs make up stay."""

import pytest

from support.calc import ALLOW, edit, shell

MASK = "[REDACTED by octomind]"
RANDOM = "q7Zp2LxV9cKd4WnB8sYt"
SETTINGS = [
    ("app/db.py", 'DB_PASSWORD = "{}"', "Sunshine2024!"),
    ("app/db.py", "connect(user='app', password='{}')", "bluewhale"),
    ("app/db.py", 'DB_PASSWORD = os.getenv("DB_PASSWORD", "{}")', "bluewhale"),
    ("app/db.py", 'DB_PASSWORD = "{}"', "correct horse battery staple"),
    ("compose.yaml", "    POSTGRES_PASSWORD: {}", "bluewhale"),
    ("compose.yaml", "    - MYSQL_ROOT_PASSWORD={}", "Blue-Whale"),
    ("deploy/database.yml", "password: {}  # rotate", "bluewhale"),
    ("src/main/resources/application.properties", "spring.datasource.password={}", "BlueWhale"),
    ("wp-config.php", "define( 'DB_PASSWORD', '{}' );", "Sunshine2024!"),
    ("backup.sh", "mysqldump -u app -p{} shop > shop.sql", "Sunshine2024"),
    ("backup.sh", "PGPASSWORD={} psql", "bluewhale"),
    ("db.ini", "[db]\r\npassword = {}\r", "bluewhale"),
    ("appsettings.json", '{{"Db": {{"Password": "{}"}}}}', "Blue.Whale"),
    ("compose.yaml", "    POSTGRES_PASSWORD: ${{PW:-{}}}", "bluewhale"),
    ("application.yml", "password: ${{DB_PASSWORD:{}}}", "Limetree73"),
    ("pod.yaml", "- name: DB_PASSWORD\n  value: {}", "Blackbear29"),
    ("Dockerfile", "ENV DB_PASSWORD {}", "Brownowl17"),
    ("db.js", 'const word = process.env.DB_PASSWORD || "{}"', "bluewhale"),
    ("db.js", 'auth: {{ user: "app", pass: "{}" }}', "Whitewolf63"),
    ("db.rs", 'const DB_PASSWORD: &str = "{}";', "Ironman2008"),
    ("app/db.py", 'DB_PASSWORD = "{}"', "Correct horse battery staple"),
    ("redis.conf", "requirepass {}", "Goldfish88"),
    ("init.sql", "CREATE USER app WITH PASSWORD '{}';", "Pinkpanda12"),
    ("app/db.py", 'DB_PASS = "{}"', "bluewhale"),
    ("app/db.py", 'ACME_PASS = "{}"', "bluewhale"),
    ("app/api.py", 'key = os.getenv("API_KEY", "{}")', RANDOM),
    ("app/api.py", 'key = config("SERVICE_TOKEN", default="{}")', RANDOM),
    ("api.rs", 'let key = env::var("API_KEY").unwrap_or("{}");', RANDOM),
    ("api.clj", '(def api-token "{}")', RANDOM),
    ("wifi.h", '#define WIFI_PASSWORD "{}"', RANDOM),
    ("Dockerfile", "ENV API_TOKEN {}", RANDOM),
    ("CMakeLists.txt", 'set(CLIENT_SECRET "{}")', RANDOM),
    ("ping.sh", "curl -u admin:{} localhost", RANDOM),
    ("server.xml", "<password>{}</password>", "bluewhale"),
]
CODE = """self.password = password
def login(user: str, password: str) -> None:
interface Login { password: string; newPassword?: String }
<input type={shown ? "password" : "text"} />
errors = {"password": "Too short to be safe"}
RESET_PASSWORD = "reset_password"
query = "password=" + quote(secret) + "&next"
DB_PASSWORD = os.environ["DB_PASSWORD"]
DB_PASSWORD: ${DB_PASSWORD}
mysql -u root -p shop
const login = {user:name,password:given}, result = {pass: "partly"}
POSTGRES_PASSWORD: ${PW:?is needed}
rules = ['password' => 'required|min:8']
password: z.string().min(8)
const routes = { forgotPassword: "forgot", resetPassword: "reset" }
RENDER_PASS = "shadow"
password: v.pipe(v.string(), v.minLength(8))
"""


@pytest.mark.parametrize("name, line, value", SETTINGS)
def test_a_literal_password_is_masked(box, use, name, line, value):
    box.write(name, line.format(value) + "\n")
    for told in use("read", path=name), use("shell", command=f"cat {name}"):
        assert line.format(MASK).split("\n")[-1].strip() in told


def test_code_about_passwords_stays(box, use):
    box.write("login.py", CODE)
    assert MASK not in use("read", path="login.py")


@pytest.mark.parametrize(
    "name",
    [
        "tests/test_login.py",
        "login.test.ts",
        "docs/setup.md",
        "LoginTest.java",
        "messages/pt-BR.json",
        "translations/a.yml",
    ],
)
def test_a_made_up_password_can_be_read_and_edited(box, use, name):
    box.write(name, 'password = "Sunshine2024!"\n')
    assert "Sunshine2024!" in use("read", path=name)
    use("edit", path=name, old='"Sunshine2024!"', new='"Rain2025!"')
    assert (box.root / name).read_text() == 'password = "Rain2025!"\n'


@pytest.mark.parametrize("name", ["config/secrets.yml", "prod.tfvars", ".npmrc", ".bash_history", ".psql_history"])
def test_more_files_are_secret(box, use, name):
    box.write(name, "//host/:_authToken=bluewhale\n")
    assert "may hold secrets" in use("read", path=name)


def test_an_npmrc_without_a_token_can_be_read(box, use):
    box.write(".npmrc", "save-exact=true\n//host/:_authToken=${NPM_TOKEN}\n")
    assert "save-exact" in use("read", path=".npmrc")


def test_a_value_from_ignored_settings_is_masked_in_a_traceback(box, server):
    box.commit(
        files={".gitignore": "local_settings.py\n", "app.py": "from local_settings import *\nint(DB_PASSWORD)\n"}
    )
    box.write("local_settings.py", "DB_PASSWORD = 'Sunshine2024!'\n")
    box.run("fix", *ALLOW, "python3 app.py", code=5)
    assert "invalid literal" in server.sent() and "Sunshine" not in server.sent()


def test_fix_shows_untracked_source_and_only_names_the_rest(box, server):
    box.commit(files={"a.py": ""})
    for name in "customers.csv", "customers.json", "customers.py":
        box.write(name, f"row of {name[-2:]}\n")
    box.run("fix", *ALLOW, "false", code=5)
    assert "Also new: customers.csv, customers.json" in server.sent()
    assert "row of py" in server.sent() and "row of sv" not in server.sent() and "row of on" not in server.sent()


TOKEN = "ghp_" + "v1B2c3D4e5F6" * 3


def test_an_edit_matches_only_what_the_model_sees(box, use):
    box.write("api.py", f'a, url, b = "{TOKEN}", "/v1/", "{TOKEN}"\r\nversion = "v1"\r\n')
    assert "in 2 places" in use("edit", path="api.py", old="v1", new="v2", all=True)
    assert (
        box.root / "api.py"
    ).read_bytes().decode() == f'a, url, b = "{TOKEN}", "/v2/", "{TOKEN}"\r\nversion = "v2"\r\n'
    assert "not found" in use("edit", path="api.py", old="B2c3", new="x")


def test_a_hard_coded_password_can_be_moved_to_the_environment(box, use):
    box.write("db.py", 'DB_PASSWORD = "Sunshine2024!"\n')
    use("edit", path="db.py", old=f'"{MASK}"', new='os.environ["DB_PASSWORD"]')
    assert (box.root / "db.py").read_text() == 'DB_PASSWORD = os.environ["DB_PASSWORD"]\n'


def test_a_mask_in_the_new_text_keeps_the_value(box, use):
    box.write("db.py", 'DB_PASSWORD = "Sunshine2024!"\n')
    use("edit", path="db.py", old=f'DB_PASSWORD = "{MASK}"', new=f'DB_PASSWORD: str = "{MASK}"')
    assert (box.root / "db.py").read_text() == 'DB_PASSWORD: str = "Sunshine2024!"\n'


def test_a_regex_cannot_test_a_guess(box, use):
    box.write("api.py", f'key = "{TOKEN}"\n')
    assert use("search", query="ghp_v1|REDACTED", regex=True) == use("search", query="ghp_zz|REDACTED", regex=True)


@pytest.mark.parametrize("name", ["db.py", "local_settings.py", ".env"])
def test_a_command_that_writes_the_mask_over_a_value_is_put_back(box, server, stands_by, name):
    box.commit(files={".gitignore": "local_settings.py\n.env\n"})
    box.write(name, 'DB_PASSWORD="Sunshine2024!"\n')
    server.script = [shell(f"echo 'DB_PASSWORD=\"{MASK}\"' > {name}"), edit("", "", "other.py"), "Done."]
    box.run("run", *ALLOW, "a task")
    assert "written over a real value, and was put back" in server.sent()
    assert (box.root / name).read_text() == 'DB_PASSWORD="Sunshine2024!"\n'
