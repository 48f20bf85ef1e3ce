import pytest

from sandbox import Sandbox
from server import ModelServer
from wire import PROTOCOLS


@pytest.fixture
def box(tmp_path):
    return Sandbox(tmp_path.resolve())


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
