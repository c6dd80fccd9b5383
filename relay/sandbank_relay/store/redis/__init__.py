"""The store that several nodes share."""

from .store import RedisStore

__all__ = ["RedisStore"]
