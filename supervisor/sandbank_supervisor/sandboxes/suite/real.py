"""The suite on the provider that `__main__` was given."""

import os

import pytest

from sandbank_supervisor.sandboxes import Provider, provider_named
from sandbank_supervisor.sandboxes.suite import ProviderSuite


@pytest.fixture(scope="module")
def provider() -> Provider:
    return provider_named(os.environ["SANDBANK_SUITE_PROVIDER"])


class TestProvider(ProviderSuite):
    """With the suite's own settings."""
