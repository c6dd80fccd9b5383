"""The suite of all providers, on those of this machine."""

import pytest

from support.programs import require
from support.providers import OurSuite


class TestLocal(OurSuite):
    name = "local"


class TestBubblewrap(OurSuite):
    name = "bubblewrap"
    large = 20_000_000

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _installed(cls):
        require("bwrap")
