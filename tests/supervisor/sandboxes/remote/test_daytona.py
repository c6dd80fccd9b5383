"""Daytona's real SDK against a stand-in."""

import asyncio

import pytest
import pytest_asyncio

from sandbank_supervisor.sandboxes import RateLimited, provider_named
from support.clouds.daytona import PAGE, Daytona
from support.clouds.guard import loopback_only
from support.clouds.suite import StandInSuite


@pytest.fixture(scope="module")
def cloud():
    with Daytona() as cloud, loopback_only(cloud.env):
        yield cloud


@pytest_asyncio.fixture(scope="class", loop_scope="class")
async def provider(cloud, tmp_path_factory):
    provider = provider_named("daytona", home=tmp_path_factory.mktemp("home"))
    yield provider
    await provider.close()


@pytest.fixture
async def daytona(cloud, tmp_path):
    provider = provider_named("daytona", home=tmp_path)
    yield provider
    await provider.close()
    for machine_id in list(cloud.machines):
        cloud.remove(machine_id)


class TestDaytona(StandInSuite):
    """With the suite's own settings."""


async def test_options_reach_the_service_and_the_lifetime_is_renewed(daytona, cloud):
    daytona.lifetime = 0.5
    machine = cloud.machines[(await daytona.create(image="mine", network=False, region="eu")).id]
    wanted = {"snapshot": "mine", "networkBlockAll": True, "target": "eu", "ttlMinutes": 1}
    assert wanted.items() <= machine.facts.items()
    first = machine.expires
    async with asyncio.timeout(20):
        while machine.expires == first:
            await asyncio.sleep(0.02)


async def test_every_page_is_listed_but_only_ours(daytona, cloud):
    cloud.create({"team": "another"})
    ours = [(await daytona.create()).id for _ in range(PAGE + 1)]
    assert [sandbox.id for sandbox in await daytona.list()] == ours


async def test_a_rate_limit_says_how_long_to_wait(daytona, cloud, monkeypatch):
    monkeypatch.setattr(cloud, "busy", True)
    with pytest.raises(RateLimited) as raised:
        await daytona.list()
    assert raised.value.retry_after == 7
