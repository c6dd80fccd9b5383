"""The provider suite on Fly.io, Vercel, BoxLite, Sandbank Cloud, Cloudflare and sbx."""

import pytest

from sandbank_supervisor.sandboxes import provider_named
from support.clouds.boxlite import BoxLite
from support.clouds.cloudflare import Cloudflare
from support.clouds.fly import Fly
from support.clouds.guard import loopback_only
from support.clouds.sandbank_cloud import SandbankCloud
from support.clouds.sbx import Sbx
from support.clouds.suite import StandInSuite
from support.clouds.vercel import Vercel


@pytest.fixture(scope="class")
def cloud(request):
    with request.cls.stand_in() as cloud, loopback_only(cloud.env):
        yield cloud


@pytest.fixture(scope="class")
def provider(request, cloud, tmp_path_factory):
    return provider_named(request.cls.name, home=tmp_path_factory.mktemp("home"))


class OnStandIn(StandInSuite):
    large = 1_200_000


class TestFly(OnStandIn):
    name, stand_in = "fly", Fly


class TestVercel(OnStandIn):
    name, stand_in = "vercel", Vercel


class TestBoxLite(OnStandIn):
    name, stand_in = "boxlite", BoxLite


class TestSandbankCloud(OnStandIn):
    name, stand_in = "sandbank-cloud", SandbankCloud


class TestCloudflare(OnStandIn):
    name, stand_in = "cloudflare", Cloudflare


class TestSbx(OnStandIn):
    name, stand_in = "sbx", Sbx

    @pytest.fixture
    def doomed(self, cloud):
        cloud.doom_next_create()
        return {}
