"""The built-in step `diff`."""

import json
import random
import re
import shutil

import pytest

import octomind
from support.sandbox import PRODUCT, section
from support.wire import call

TOKEN = "ghp_" + "a1B2c3D4e5F6" * 3


def diff(box, *flags, **options):
    return box.run("step", "diff", *flags, stdin="a task", **options)


@pytest.fixture
def changed(box):
    box.commit(files={"staged.py": "a = 1\n", "edited.py": "b = 1\n", "gone.py": "c = 1\n", ".env": "OLD=LEAKED\n"})
    box.write("staged.py", "a = 2\n")
    box.git("add", "staged.py")
    box.git("rm", "-q", "gone.py", ".env")
    box.write("edited.py", "b = 2\n")
    box.write("new.py", f"d = '{TOKEN}'\n")
    box.write("prod.env", "NEW=LEAKED\n")


def test_staged_unstaged_deleted_and_new_files_without_their_secrets(box, changed):
    output = section(diff(box).out, "Diff")
    assert all(lines in output for lines in ("-a = 1\n+a = 2", "-b = 1\n+b = 2", "-c = 1", "+d = '[REDACTED"))
    assert "LEAKED" not in output and output.endswith("Left out: .env (may hold secrets)\n")


@pytest.mark.parametrize("size", [[], ["--brief"]])
def test_the_default_pipeline_adds_it_when_the_task_asks(box, changed, size):
    assert "+b = 2" in section(box.run("context", *size, "review my uncommitted changes").out, "Diff")
    assert "=== Diff ===" not in box.run("context", *size, "changes to b are lost").out
    box.pipeline("builtin:git-context", "builtin:diff")
    assert box.run("context", "review my changes").out.count("=== Diff ===") == 1


def test_base_means_since_the_merge_base(box):
    box.commit(files={"a.py": "a = 1\n"})
    box.commit("On main", {"main.py": "m = 1\n"})
    box.git("checkout", "-qb", "work", "HEAD~")
    box.commit("On the branch", {"a.py": "a = 2\n"})
    assert diff(box).out.endswith("(no changes)\n")
    assert "+a = 2" in diff(box, "--base", "main").out and "main.py" not in diff(box, "--base", "main").out
    assert "is it fetched" in diff(box, "--base=--output=x", code=1).err


def test_what_does_not_fit_is_named_also_before_the_first_commit(box):
    assert "not a git repository" in diff(box).out
    box.git("init", "-q")
    box.write("big.py", "x = 1\n" * 900)
    box.write("small.py", "y = 1\n")
    box.git("add", "small.py")
    output = diff(box, "--tokens", "200").out
    assert "+y = 1" in output and output.endswith("Left out: big.py (no room)\n")


def test_changes_that_a_text_diff_would_hide_or_choke_on(box):
    rows = [f"{n * n % 151}\n" for n in range(40_000)]
    box.commit(files={"staged.py": "a = 1\n", "rows.csv": "".join(rows), "touched.py": "t = 1\n"})
    box.write("staged.py", "a = 2\n")
    box.git("add", "staged.py")
    for name, text in {"staged.py": "a = 1\n", "touched.py": "t = 1\n", "rows.csv": "".join(sorted(rows))}.items():
        box.write(name, text)
    box.write("big.py", "x = 1\n" * 9000)
    output = diff(box).out
    assert "@@ -0,0 +1,9000 @@" in output and "touched" not in output
    assert "Left out: big.py (shown in part), rows.csv (shown in part), staged.py (" in output


def lock_file(bumped):
    entries = {
        f"node_modules/p{n}": {"version": f"1.0.{int(n in bumped)}", "dev": True, "engines": {"node": ">=8"}}
        for n in range(7000)
    }
    return json.dumps(entries, indent=2) + "\n"


def test_a_huge_lock_file_with_many_changes_gets_gits_diff(box):
    box.commit(files={"package-lock.json": lock_file(())})
    box.write("package-lock.json", lock_file(range(0, 7000, 14)))
    gits = re.sub(r"(?m)^(@@ .* @@).*", r"\1", box.git("diff").decode())
    assert section(diff(box, "--tokens", "100000").out, "Diff") == gits[gits.index("--- a/") :]


def test_a_review_shows_a_lock_file_in_the_diff_and_not_again_as_code(box):
    box.commit(files={"package-lock.json": lock_file(()), "cart.js": "const total = 1\n"})
    box.write("package-lock.json", lock_file([3, 500]))
    box.write("cart.js", "const total = 2\n")
    output = box.run("context", "review my uncommitted changes").out
    assert '+    "version": "1.0.1",' in section(output, "Diff")
    assert "const total = 2" in section(output, "Code")
    assert "1.0.1" not in section(output, "Code")


def test_a_diff_after_an_edit_holds_that_edit(box, server):
    box.commit(files={"cart.py": "total = 1\n"})
    box.write("cart.py", "total = 2\n")
    box.write("octomind.toml", '[[pipelines]]\nname = "changes"\ntool = true\nsteps = [{command = "builtin:diff"}]\n')
    server.script = [call("edit", path="cart.py", old="2", new="3"), call("changes", input="now"), "Done."]
    box.run("run", "--allow", "edit", "review my uncommitted changes")
    assert "+total = 3" in server.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("seed", range(20))
def test_a_diff_of_large_texts_applies(box, seed):
    chance = random.Random(seed)
    old = [f"line {chance.randrange(chance.choice([5, 10**6]))}\n" for _ in range(2500)]
    new = list(old)
    for _ in range(chance.randrange(1, 30)):
        at, source = chance.randrange(len(new)), chance.randrange(len(old))
        new[at : at + chance.randrange(40)] = old[source : source + chance.randrange(40)]
    box.write("a", "".join(old))
    box.git("apply", box.write("../patch", octomind.show_diff("a", "".join(old), "".join(new)) + "\n"))
    assert (box.root / "a").read_text() == "".join(new)


@pytest.mark.parametrize(
    "option, remedy",
    [("--sparse", ""), ("--filter=blob:none", "diff"), ("--filter=tree:0", "diff"), ("--depth=1", "fetch --unshallow")],
    ids=["sparse", "without blobs", "without trees", "shallow"],
)
def test_a_checkout_as_ci_makes_it_gets_the_diff_or_a_remedy_that_works(box, option, remedy):
    box.commit(files={"deep/a": "old\n"})
    box.git("branch", "base")
    box.commit("Change", {"deep/a": "new\n"})
    box.git("config", "uploadpack.allowFilter", "true")
    box.git("clone", "-q", "--no-single-branch", option, box.root.as_uri(), "../clone")
    clone = box.folder / "clone"
    if remedy:
        # An old git wants every blob even to list the paths, so it fails where a new one lacks a single file.
        done = diff(box, "--base", "origin/base", cwd=clone, code=(0, 1))
        assert f"`git {remedy}`" in done.out + done.err and "+new" not in done.out
        box.git("-C", str(clone), *remedy.split(), "origin/base" if remedy == "diff" else "origin")
    assert "-old\n+new" in diff(box, "--base", "origin/base", cwd=clone).out


def test_a_base_that_is_not_there_is_answered_with_the_default_branch(box):
    box.commit(files={"a": "old\n"})
    box.git("clone", "-q", box.root.as_uri(), "../clone")
    done = diff(box, "--base", "origin/master", cwd=box.folder / "clone", code=1)
    assert 'The default branch here is "origin/main"' in done.err


def test_a_file_in_lfs_is_named_and_not_compared_with_its_pointer(box):
    box.commit(files={"data.csv": "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 4\n"})
    box.write("data.csv", "a,b\n")
    assert section(diff(box).out, "Diff") == "Left out: data.csv (changed, and stored in Git LFS)\n"


def test_asking_for_a_review_steers_the_default_pipeline_which_leaves_its_own_copy_out(box):
    others = "".join(f"def review_changes_{n}():\n    return {n}\n" for n in range(200))
    box.commit(files={"bar.py": f"{others}def update(n):\n    step = 1\n    return n >= step\n"})
    box.write("bar.py", f"{others}def update(n):\n    step = 1\n    return n > step\n")
    box.command[-1] = shutil.copy(PRODUCT, box.root)
    output = box.run("context", "--brief", "review my uncommitted changes").out
    assert "401: def update(n):" in section(output, "Code")
    assert "review_changes" not in section(output, "Code")
    assert "octomind.py" not in section(output, "Diff")
