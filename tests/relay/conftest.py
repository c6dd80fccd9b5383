from contextlib import contextmanager

import pytest

from support.embedded import embedded, patched
from support.redis import RedisProcess
from support.relay import LONG_TIMEOUTS
from support.wire import Team

STORES = ["sqlite", "redis"]


@pytest.fixture(scope="module", autouse=True)
def long_timeouts():
    with patched(LONG_TIMEOUTS):
        yield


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


@pytest.fixture(scope="module")
def embedded_nodes(store_url, tmp_path_factory):
    """Two nodes on Redis; on SQLite, one node twice."""
    home = tmp_path_factory.mktemp("home")
    with embedded(home, store_url) as near:
        if store_url.startswith("sqlite"):
            yield near, near
        else:
            with embedded(home, store_url) as far:
                yield near, far


@pytest.fixture
def relay(embedded_nodes):
    return embedded_nodes[0]


@pytest.fixture
def team(relay):
    return Team(relay, "ann", "bob")


@pytest.fixture
def crew(embedded_nodes):
    """A team in which Bob calls the second node, and everyone else the first."""
    near, far = embedded_nodes
    team = Team(near, "ann", "bob", "cy")
    team.bob.relay = far
    return team
