"""E2B's real SDK against a stand-in, and through it what all remote providers share."""

import subprocess
import sys

import pytest
import pytest_asyncio

from sandbank_supervisor.sandboxes import (
    ProviderError,
    RateLimited,
    UnsupportedOption,
    provider_named,
)
from support.clouds.e2b import E2B, PAGE
from support.clouds.guard import loopback_only
from support.clouds.suite import StandInSuite
from support.waiting import eventually


@pytest.fixture(scope="module")
def cloud():
    with E2B() as cloud, loopback_only(cloud.env):
        yield cloud


@pytest_asyncio.fixture(scope="class", loop_scope="class")
async def provider(cloud, tmp_path_factory):
    provider = provider_named("e2b", home=tmp_path_factory.mktemp("home"))
    yield provider
    await provider.close()


@pytest.fixture
async def e2b(cloud, tmp_path):
    provider = provider_named("e2b", home=tmp_path)
    yield provider
    await provider.close()
    cloud.busy = False
    for machine_id in list(cloud.machines):
        cloud.remove(machine_id)


class TestE2B(StandInSuite):
    large = 9_000_000


async def test_options_reach_the_service(e2b, cloud):
    sandbox = await e2b.create(image="mine", network=False, resources={"cpu": 4, "memory_mb": 1024})
    wanted = {"templateID": "mine", "allow_internet_access": False, "cpuCount": 4, "memoryMB": 1024}
    assert wanted.items() <= cloud.machines[sandbox.id].facts.items()


@pytest.mark.parametrize(
    "options", [{"resources": {"pids": 9}}, {"resources": {"cpu": 0.5}}, {"env": {"a; b": "c"}}]
)
async def test_what_cannot_be_honoured_is_refused(e2b, cloud, options):
    with pytest.raises(UnsupportedOption):
        await e2b.create(**options)
    assert not cloud.machines


async def test_a_sandbox_that_cannot_be_set_up_is_removed(e2b, cloud):
    cloud.hitches = 1
    with pytest.raises(ProviderError, match="a hitch"):
        await e2b.create()
    assert not cloud.machines


async def test_a_sandbox_lives_while_it_is_renewed_and_no_longer(e2b, cloud):
    e2b.lifetime = 2
    machine = cloud.machines[(await e2b.create()).id]
    first = machine.expires
    await eventually(lambda: machine.expires > first)
    await e2b.close()
    await eventually(lambda: not cloud.machines)


async def test_a_sandbox_is_destroyed_when_its_time_is_up(e2b, cloud):
    await e2b.create(auto_destroy_minutes=0.02)
    await eventually(lambda: not cloud.machines)


async def test_every_page_is_listed_but_only_ours(e2b, cloud):
    cloud.create({"team": "another"}, 60, templateID="base")
    ours = [(await e2b.create()).id for _ in range(PAGE + 1)]
    assert [sandbox.id for sandbox in await e2b.list()] == ours


async def test_leftovers_are_those_whose_maker_is_dead(e2b, cloud, tmp_path):
    await e2b.create()
    script = (
        "import sys, pathlib; from sandbank_supervisor.sandboxes.remote.names import new_name\n"
        "print(*(new_name(pathlib.Path(home)) for home in sys.argv[1:]))"
    )
    names = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path, tmp_path / "elsewhere"], text=True
    )
    orphan, _ = (
        cloud.create({"sandbank": "1", "sandbank-name": name}, 60, templateID="base")
        for name in names.split()
    )
    assert [sandbox.id for sandbox in await e2b.leftovers()] == [orphan.id]


async def test_a_command_outlives_a_hitch_and_runs_once(e2b, cloud, caplog):
    sandbox = await e2b.create()
    cloud.hitches = 1
    assert (await sandbox.exec("echo ran >> log; cat log")).stdout == "ran\n"
    assert "Asking again" in caplog.text


async def test_no_secret_is_in_an_argument_list(e2b, cloud):
    sandbox = await e2b.create(env={"FIRST": "s3cret-one"})
    result = await sandbox.exec('echo "$FIRST $SECOND"', env={"SECOND": "s3cret-two"})
    assert result.stdout == "s3cret-one s3cret-two\n"
    assert "s3cret" not in repr(cloud.machines[sandbox.id].commands)


async def test_the_services_refusals_become_our_errors(e2b, cloud, monkeypatch):
    cloud.busy = True
    with pytest.raises(RateLimited, match=r"^e2b: .*too many"):
        await e2b.list()
    monkeypatch.setenv("E2B_API_KEY", wrong := "e2b_" + "f" * 40)
    with pytest.raises(ProviderError, match="does not take the key in E2B_API_KEY") as raised:
        await e2b.list()
    assert wrong not in str(raised.value)
