"""The provider suite, for a test module that has a fixture `cloud`."""

import pytest

from sandbank_supervisor.sandboxes.suite import ProviderSuite


class StandInSuite(ProviderSuite):
    @pytest.fixture
    def doomed(self, cloud):
        cloud.fail_next_create = True
        return {}

    @pytest.fixture
    def census(self, cloud):
        async def held():
            return set(cloud.machines)

        return held
