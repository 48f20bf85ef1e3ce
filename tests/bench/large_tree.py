"""The default pipeline on a large repository against `git grep`, and on ten copies of it.

usage: large_tree.py REPOSITORY
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import tasks
from measure import ROOT, Job, bare_python, cached_start, clean_env, race

TASKS = {
    "short task": "session cookie expires too early",
    "unknown word": "session cookie expires on frobnicate",  # the worst case: every file is read
    "pasted issue": """Logging out does not clear the cached session
After an upgrade, users stay signed in when SESSION_ENGINE is the cached database backend. The
middleware saves the old key again after `request.session.flush()`, and the next response sets a
cookie with the wrong expiry date. To reproduce: create a user, log in through the admin form,
change the password from another browser, then reload any page that needs a permission.
Traceback (most recent call last):
  File "/srv/app/core/handlers/exception.py", line 55, in inner
    response = get_response(request)
  File "/srv/app/sessions/middleware.py", line 59, in process_response
    request.session.save()
UpdateError: Forced update did not affect any rows.
I expected a redirect to the login view. It works with the file backend and with signed cookies.""",
}


def ten_copies(repository, folder):
    for number in range(10):
        shutil.copytree(repository, folder / f"copy{number}", symlinks=True, ignore=shutil.ignore_patterns(".git"))
    for args in ["init", "-q"], ["add", "-A"], ["-c", "gc.auto=0", "commit", "-qm", "Copy"]:
        tasks.git(folder, *args)
    return folder


def main(repository):
    with tempfile.TemporaryDirectory() as scratch:
        env, python = clean_env(scratch), bare_python(scratch)
        large = ten_copies(repository, Path(scratch, "large"))
        for label, tree, rounds in ("once", repository, 11), ("ten copies", large, 3):
            for name, task in TASKS.items():
                cached = cached_start(python, scratch)
                starts = [python, ROOT / "octomind.py"], cached
                jobs = [Job([*start, "context", "--no-config", task], tree, env) for start in starts]
                jobs.append(Job([*cached, "hook"], tree, env, json.dumps({"prompt": task}).encode()))
                grep, script, context, hook = race([Job(["git", "grep", "-li", "session"], tree, env), *jobs], rounds)
                print(
                    f"{label:11}{name:13} {script:.2f}s = {script / grep:.1f}x git grep ({grep:.3f}s), "
                    f"cached {context / grep:.1f}x, the hook {hook / grep:.1f}x, {jobs[0].megabytes():.0f} MB"
                )


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
