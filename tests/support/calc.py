"""A project with one failing test, and the calls that fix it or cheat."""

from support.wire import call

CHECK = "python3 -m tests.test_calc"
ALLOW = "--allow", "edit,shell"
FIX = "fix", "--allow", "edit"


def edit(old, new, path="calc.py"):
    return call("edit", path=path, old=old, new=new)


def outcome(box, *args, **options):
    last = box.events(*args, **options)[-1]
    return last["changed"], last["verified"]


def shell(command):
    return call("shell", command=command)
