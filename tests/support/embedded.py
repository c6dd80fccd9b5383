"""A relay inside the test's process, so that a test can lower its limits and watch its steps."""

from contextlib import contextmanager
from pkgutil import resolve_name
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from sandbank_relay import EmbeddedRelay, Settings

from .relay import LONG_TIMEOUTS
from .wire import ADMIN, VIEWER

REAL_TIMEOUTS = {name: resolve_name(name) for name in LONG_TIMEOUTS}
SWEEP = ["sandbank_relay.maintenance._sweep_session"]
PURGE = [
    "sandbank_relay.store.sqlite.SqliteStore.purge",
    "sandbank_relay.store.redis.RedisStore.purge",
]


@contextmanager
def embedded(home, store, **options):
    """Gives what `Team` and `Caller` need of a relay."""
    settings = Settings(
        port=0, home=home, store=store, admin_token=ADMIN, viewer_token=VIEWER, **options
    )
    with EmbeddedRelay(settings) as relay:
        yield SimpleNamespace(port=urlsplit(relay.url).port, url=relay.url, ws_url=relay.ws_url)


@contextmanager
def patched(values):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setattr(name, value)
        yield


@contextmanager
def suspended(chore):
    """No relay in this process acts on a deadline (`SWEEP`), or removes a session (`PURGE`).

    A short deadline then cannot strike while a test is setting up. Gives the list of skipped calls.
    """
    skipped = []

    async def skip(*arguments):
        skipped.append(arguments)

    with patched(dict.fromkeys(chore, skip)):
        yield skipped
