from contextlib import contextmanager

import pytest

from support.redis import RedisProcess

STORES = ["sqlite", "redis"]


@contextmanager
def new_store(kind, folder):
    if kind == "sqlite":
        yield f"sqlite:///{folder}/relay.db"
    else:
        with RedisProcess(folder) as server:
            yield server.url


@pytest.fixture(scope="module", params=STORES)
def store_url(request, tmp_path_factory):
    """A store of each kind, shared by the tests of one module."""
    with new_store(request.param, tmp_path_factory.mktemp("store")) as url:
        yield url


@pytest.fixture(params=STORES)
def empty_store_url(request, tmp_path):
    """A store of each kind, for one test alone."""
    with new_store(request.param, tmp_path) as url:
        yield url
