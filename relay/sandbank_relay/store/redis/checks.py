"""What a node asks of Redis before it serves."""

import logging

from redis.exceptions import ResponseError

from ...errors import StartupError
from ..protocol import Unavailable
from .index import Index
from .keys import FORMAT
from .link import Link
from .scripts import command

logger = logging.getLogger(__name__)

_OLDEST_REDIS = (6, 2)  # for XTRIM MINID and ZADD GT


async def check_server(link: Link, index: Index, location: str) -> None:
    try:
        [reply] = await link.pipeline([command("INFO")])
        lines = [] if isinstance(reply, ResponseError) else reply.decode().splitlines()
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        _check_version(info, location)
        format = await index.format()
    except Unavailable as error:
        raise StartupError(
            f"Cannot use Redis at {location}: {str(error).rstrip('.')}. "
            "Start it, or correct the address, user and password in --store."
        ) from None
    if format > FORMAT:
        raise StartupError(
            f"{location} has format {format}, from a newer Sandbank; this one reads up to "
            f"{FORMAT}. Upgrade Sandbank, or name another database with --store."
        )
    _warn(info)


def _check_version(info: dict[str, str], location: str) -> None:
    version = info.get("redis_version")
    if version and tuple(map(int, version.split(".")[:2])) < _OLDEST_REDIS:
        raise StartupError(f"{location} is Redis {version}. Upgrade it to 6.2 or later.")


def _warn(info: dict[str, str]) -> None:
    if not info:
        logger.warning("Redis refuses INFO. Check yourself that it persists and does not evict.")
    if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
        logger.warning(
            "Redis can evict messages (maxmemory-policy %s). Set maxmemory-policy noeviction.",
            policy,
        )
    if info.get("aof_enabled") == "0":
        logger.warning(
            "Redis does not persist each write, so its restart loses messages. Set appendonly yes."
        )
