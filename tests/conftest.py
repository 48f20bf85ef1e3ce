import py_compile
import signal
from pathlib import Path

import pytest

from support.sandbox import PRODUCT, Sandbox
from support.server import ModelServer
from support.wire import PROTOCOLS, call


def pytest_configure():
    # Under `&` or nohup these are ignored, and children would inherit that. A handler is not inherited.
    for number in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--git", help="the git that the product runs")


@pytest.fixture(scope="session")
def git_folder(request, tmp_path_factory):
    """Holds the chosen git, without the other programs that lie beside it."""
    folder = tmp_path_factory.mktemp("git")
    if chosen := request.config.getoption("--git"):
        (folder / "git").symlink_to(Path(chosen).resolve(strict=True))
    return folder


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """The product as bytecode, since compiling it is most of a short run. test_vendoring runs the source."""
    return py_compile.compile(str(PRODUCT), str(tmp_path_factory.mktemp("compiled") / "octomind.pyc"), doraise=True)


@pytest.fixture
def box(tmp_path, git_folder, compiled):
    sandbox = Sandbox(tmp_path.resolve(), compiled)
    sandbox.env["PATH"] = sandbox.env["PATH"].replace(":", f":{git_folder}:", 1)
    yield sandbox
    assert not sandbox.end_leftovers(), "the test left a process behind"


@pytest.fixture
def server(box):
    """A Chat Completions server that `box` uses as its model."""
    with ModelServer() as running:
        box.env |= running.env()
        yield running


@pytest.fixture(params=PROTOCOLS)
def protocol(request, box, server):
    box.env |= server.env(request.param)
    return request.param


@pytest.fixture
def bare(box):
    """No pipeline and no workflow: the task goes straight to the main model."""

    def configure(role=None, **settings):
        box.config(roles=[{"name": "developer", "pipeline": "", **(role or {})}], **settings)

    configure()
    return configure


@pytest.fixture
def stands_by(server):
    """The model says that all is as intended, if it is told that no file has changed or that a command has failed."""
    server.stands_by = True


@pytest.fixture
def use(box, server, bare, stands_by):
    """Have the model make one call, and return what it is told."""

    def run(tool, /, allow="edit,shell", **arguments):
        server.script = ["x"] * len(server.requests) + [call(tool, **arguments), "done"]
        box.run("run", *(["--allow", allow] if allow else []), "a task")
        return server.requests[-1]["messages"][-1]["content"]

    return run


@pytest.fixture
def calc(box):
    """A repository whose one test fails, with a change of the user's own."""
    test = "from calc import total\n\ndef test_total():\n    assert total([2, 3]) == 5\n\ntest_total()\n"
    box.commit(files={"calc.py": "def total(items):\n    return max(items)\n", "tests/test_calc.py": test, "mine": "a"})
    box.write("mine", "the user's own change")
