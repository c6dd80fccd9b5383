"""Where a relay keeps its state."""

from ..settings import Settings, StartupError
from .protocol import Listeners, Store
from .sqlite import SqliteStore
from .sqlite.database import path_of


async def open_store(settings: Settings, listeners: Listeners) -> Store:
    if path := path_of(settings.store, settings.home):
        return SqliteStore(path, settings, listeners)
    if settings.store and settings.store.lower().startswith(
        ("redis:", "rediss:", "redis+", "rediss+")
    ):
        from .redis import RedisStore  # importing redis-py would slow every other start

        return await RedisStore.open(settings.store, settings, listeners)
    raise StartupError(
        "The store must be a URL such as sqlite:///relay.db, sqlite:////var/lib/sandbank/relay.db "
        "for an absolute path, or redis://HOST:6379/0."
    )
