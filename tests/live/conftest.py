import pytest

from support.llama import serve


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("llama")) as url:
        yield url
