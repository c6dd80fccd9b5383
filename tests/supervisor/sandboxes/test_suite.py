"""The suite of all providers, on those of this machine."""

import pytest

from sandbank_supervisor.sandboxes import provider_named
from sandbank_supervisor.sandboxes.suite import ProviderSuite
from support.programs import require


@pytest.fixture(scope="class")
def provider(request, tmp_path_factory):
    if request.cls.name == "bubblewrap":
        require("bwrap")
    return provider_named(request.cls.name, home=tmp_path_factory.mktemp("home"))


class TestLocal(ProviderSuite):
    name = "local"


class TestBubblewrap(ProviderSuite):
    name = "bubblewrap"
    large = 20_000_000
