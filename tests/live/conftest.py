import pytest

from support.llama import serve


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("llama")) as url:
        yield url


@pytest.fixture(autouse=True)
def a_real_model_may_be_slow(box):
    box.patience = 600
