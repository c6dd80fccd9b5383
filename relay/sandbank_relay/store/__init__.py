"""Where a relay keeps its state."""

from pathlib import Path

from ..errors import StartupError
from ..settings import Settings
from .protocol import Store, Wake
from .sqlite import SqliteStore


async def open_store(settings: Settings, wake: Wake) -> Store:
    if settings.store is None:
        return SqliteStore(settings.home / "relay.db", settings, wake)
    scheme, _, rest = settings.store.partition("://")
    if scheme.lower() == "sqlite" and rest.startswith("/") and rest != "/":
        return SqliteStore(Path(rest[1:]).expanduser(), settings, wake)
    raise StartupError(
        "The store must be a URL such as sqlite:///relay.db, "
        "or sqlite:////var/lib/sandbank/relay.db for an absolute path."
    )
