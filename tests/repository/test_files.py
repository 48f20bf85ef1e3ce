"""Which files the built-in steps see, in every shape of checkout, and which they never read."""

import os
import shutil

import pytest

CODE = "def quokka():\n    return 1\n"
PRIVATE_KEY = (
    "-----BEGIN RSA PRIVATE "
    + "KEY-----\n"
    + "MIIEowIBAAKCAQEAquokka0123456789\n" * 3
    + "-----END RSA PRIVATE KEY-----\n"
)


def seen(box, **options):
    return set(box.detect("quokka", "--top", "99", **options))


@pytest.fixture(params=["git", "no repository", "no git program"])
def listing(request, box):
    if request.param != "no repository":
        box.git("init", "-q")
    return {"env": {"PATH": "/nowhere"}} if request.param == "no git program" else {}


def test_ignored_files_secrets_and_outside_links_are_never_read(box, listing):
    box.write(".gitignore", "ignored/\n")
    for name in "ignored/a.py", ".env", "a/.env.local", "prod.env", "id_rsa", "tls.key", "../outside/b.py":
        box.write(name, "quokka = LEAKED\n")
    box.write("deploy", PRIVATE_KEY)
    box.write(".env.example", "quokka=\n")
    box.write("code.py", CODE)
    for link, target in ("l.py", "../outside/b.py"), ("dir", "../outside"), ("AGENTS.md", ".env"), ("loop", "loop"):
        (box.root / link).symlink_to(target)
    assert seen(box, **listing) == {"code.py", ".env.example"}
    names = "\n".join(
        [".env", "ignored/a.py", "l.py", "dir/b.py", "../outside/b.py", "deploy", ".git/config", "code.py"]
    )
    for step in "excerpts", "git-context", "project-context":
        output = box.run("step", step, stdin=f"quokka\n=== Detected Files ===\n{names}\n", **listing).out
        assert "LEAKED" not in output and "MIIE" not in output and "repositoryformat" not in output
        assert ("def quokka" in output) == (step == "excerpts")


def test_a_tracked_folder_that_became_a_link_is_not_followed(box):
    box.commit(files={"lib/quokka.py": CODE})
    shutil.rmtree(box.root / "lib")
    box.write("../outside/quokka.py", "quokka = LEAKED")
    (box.root / "lib").symlink_to("../outside")
    assert "LEAKED" not in box.run("context", "the quokka").out


def test_the_walk_ignores_what_git_ignores(box):
    rules = [
        "*.out",
        "!keep.out",
        "/top",
        "build/",
        "a/**/z",
        "**/deep",
        "all/**",
        "!all/yes",
        r"\#hash",
        "sp ",
        "[^x]y",
        "[z-a]",
        "q?",
        "tmp**",
        "v[[:digit:]]",
    ]
    box.write(".gitignore", "\ufeff" + "\r\n".join(rules))
    box.write("sub/.gitignore", "!*.out\n/only\nn/m\n")
    box.write("../home/.config/git/ignore", "personal\n")
    names = (
        "x.out keep.out sub/x.out top sub/top build/f sub/build a/z a/b/c/z a/zz k/deep/f all/no all/yes #hash sp ay xy"
    )
    for name in f"{names} q1 q12 only sub/only sub/k/only sub/n/m n/m personal tmp.txt v1".split():
        box.write(name, CODE)
    walked = seen(box)
    box.git("init", "-q")
    assert walked == seen(box) and 10 < len(walked) < 15


def test_odd_names_encodings_and_files(box, listing):
    odd = ["with space.py", "-n.py", "*.py", ":(top)x.py", "日本語.py"]
    for name in [*odd, "line\nbreak.py"]:
        box.write(name, CODE)
    box.write("latin.py", "# café\r\ndef quokka():\r\n".encode("latin-1"))
    box.write("quokka.bin", b"\0\1\2")
    box.write("quokka_huge.py", "x = 1\n" * 400_000)
    box.write("huge.py", CODE * 100_000)
    box.write("quokka_empty.py")
    os.mkfifo(box.root / "quokka.pipe")
    assert seen(box, **listing) == {
        *odd,
        r'"line\nbreak.py"',
        "latin.py",
        "quokka.bin",
        "quokka_huge.py",
        "quokka_empty.py",
    }
    output = box.run("context", "the quokka", **listing).out
    assert output.count(": def quokka():\n") == 7
    assert "quokka.bin (binary" in output and "quokka_huge.py (over 2 MiB)" in output


def worktree(box, other):
    box.git("worktree", "add", "-q", "--detach", other)


def shallow(box, other):
    box.git("clone", "-q", "--depth=1", f"file://{box.root}", other)


def partial_and_sparse(box, other):
    box.git("config", "uploadpack.allowFilter", "true")
    box.git("clone", "-q", "--filter=tree:0", "--sparse", f"file://{box.root}", other)


def separate_git_dir(box, other):
    box.git("clone", "-q", "--separate-git-dir", box.folder / "elsewhere", box.root, other)


def in_conflict(box, other):
    box.git("clone", "-q", box.root, other)
    blob = box.git("rev-parse", "HEAD:code.py").decode().strip()
    stages = "".join(f"100644 {blob} {stage}\\tcode.py\\n" for stage in (1, 2, 3))
    box.git(
        "-c",
        f"alias.clash=!git rm -q --cached code.py; printf '{stages}' | git update-index --index-info",
        "clash",
        cwd=other,
    )


@pytest.mark.parametrize("make", [worktree, shallow, partial_and_sparse, separate_git_dir, in_conflict])
def test_shapes_of_checkout(box, make):
    box.commit("First", {"far/away.txt": "nothing"})
    box.commit("Add the animal", {"code.py": CODE})
    make(box, other := box.folder / "other")
    done = box.run("context", "the quokka", cwd=other)
    assert "=== Detected Files ===\ncode.py\n\n" in done.out and "1: def quokka" in done.out
    assert "Add the animal" in done.out or (make is partial_and_sparse and "no history" in done.err)


def test_submodules_and_nested_repositories_even_inside_a_git_hook(box):
    box.commit(files={"code.py": CODE, ".gitignore": "hidden.py"})
    box.git("submodule", "add", "-q", box.root, "module")
    box.git("clone", "-q", box.root, "nested")
    box.write("module/hidden.py", CODE)
    expected = {"code.py", "module/code.py", "nested/code.py"}
    assert seen(box) == seen(box, env={"GIT_DIR": f"{box.root}/.git", "GIT_INDEX_FILE": ".git/index"}) == expected


def test_no_commits_and_deleted_files(box):
    box.git("init", "-q")
    box.write("code.py", CODE)
    box.write("gone.py", CODE)
    box.git("add", "-A")
    (box.root / "gone.py").unlink()
    done = box.run("context", "the quokka")
    assert "=== Detected Files ===\ncode.py\n\n" in done.out and "main (no commits yet)" in done.out
    assert "Warning" not in done.err


def test_a_root_below_the_top_level(box):
    box.commit("Add both", {"app/octomind.toml": "", "app/code.py": CODE, "other.py": CODE})
    box.write("app/code.py", CODE * 2)
    output = box.run("context", "the quokka", cwd=box.root / "app").out
    assert "other.py" not in output and "   M code.py\n--- code.py ---\n" in output and "Add both" in output


def test_a_folder_of_another_owner_is_walked_with_a_warning(box):
    box.commit(files={"code.py": CODE, ".gitignore": "hidden.py", "hidden.py": CODE})
    box.env["PATH"] = os.environ["PATH"]  # an old git minds no owner
    done = box.run("context", "the quokka", env={"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"})
    assert "=== Detected Files ===\ncode.py\n\n" in done.out and "safe.directory" in done.err


def test_same_bytes_whatever_the_settings_and_nothing_is_written(box):
    box.commit("Añade quokka", {f"src/é{n}.py": CODE + f"word{n} = 1\n" for n in range(14)})
    box.git("mv", "src/é1.py", "src/moved.py")
    box.write("new/untracked.py", CODE)
    os.utime(box.root / "src/é2.py", (1, 1))  # a stale index, which git likes to rewrite

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in box.root.rglob("*")}

    before, expected = snapshot(), box.run("context", "the quokka word é3", env={"PYTHONHASHSEED": "1"}).raw
    box.write(
        "../home/.gitconfig",
        "[color]\nui=always\n[core]\nabbrev=20\nquotePath=true\n[log]\ndate=relative\nshowSignature=true\n"
        "[status]\nshowUntrackedFiles=no\n[i18n]\nlogOutputEncoding=latin1\n[diff]\nrenames=copies\n",
    )
    env = {"PYTHONHASHSEED": "2", "TZ": "Asia/Tokyo", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert box.run("context", "the quokka word é3", env=env | {"GIT_GLOB_PATHSPECS": "1"}).raw == expected
    assert snapshot() == before and "Añade quokka".encode() in expected


def test_the_walk_honours_the_users_own_excludes_file(box):
    box.write("../home/.gitconfig", "[core]\nexcludesFile = ~/mine\n")
    box.write("../home/mine", "notes.py\n")
    box.commit(files={"code.py": CODE, "notes.py": CODE})
    assert seen(box, env={"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"}) == {"code.py"}


def test_a_damaged_submodule_is_walked(box):
    box.commit(files={"code.py": CODE})
    box.git("submodule", "add", "-q", box.root, "module")
    (box.root / "module/.git").unlink()
    (box.root / "module/.git").mkdir()
    assert seen(box) == {"code.py", "module/code.py"}


def test_a_shallow_clone_does_not_credit_its_one_commit_with_every_file(box):
    box.commit("Add the animal", {"code.py": CODE})
    box.commit("Something else", {"other.txt": ""})
    shallow(box, box.folder / "other")
    output = box.run("step", "git-context", stdin="x\n=== Detected Files ===\ncode.py\n", cwd=box.folder / "other").out
    assert "--- code.py" not in output and "Latest commits:" in output and "Something else" in output
