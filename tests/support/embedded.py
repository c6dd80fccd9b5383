"""A relay inside the test's process, so that a test can lower its limits and watch its steps."""

from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

from sandbank_relay import EmbeddedRelay, Settings

from .wire import ADMIN, VIEWER


@contextmanager
def embedded(home, store, **options):
    """Gives what `Team` and `Caller` need of a relay."""
    settings = Settings(
        port=0, home=home, store=store, admin_token=ADMIN, viewer_token=VIEWER, **options
    )
    with EmbeddedRelay(settings) as relay:
        yield SimpleNamespace(port=urlsplit(relay.url).port, url=relay.url, ws_url=relay.ws_url)
