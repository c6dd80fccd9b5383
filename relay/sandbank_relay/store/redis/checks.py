"""What a node asks of Redis before it serves."""

import logging

from redis.exceptions import NoPermissionError, ResponseError

from ...errors import StartupError
from ..protocol import Unavailable
from .index import Index
from .keys import FORMAT, of_session
from .link import Link
from .scripts import FORBIDDEN, command

logger = logging.getLogger(__name__)

_OLDEST_REDIS = (6, 2)  # for XTRIM MINID and ZADD GT
_USUAL_REMEDY = "Start it, or correct the scheme, address, user and password in --store."
_REMEDIES = {
    "maxmemory": "Raise its maxmemory.",
    "read only replica": "Name the primary in --store.",
    "certificate verify": "Use the name in its certificate; for your CA, add ?ssl_ca_certs=FILE.",
}


async def check_server(link: Link, index: Index, location: str) -> None:
    try:
        [reply] = await link.pipeline([command("INFO")])
        lines = [] if isinstance(reply, ResponseError) else reply.decode().splitlines()
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        _check_version(info, location)
        await _check_rights(link, location)
        format = await index.format()
    except Unavailable as error:
        problem = str(error).rstrip(".")
        remedy = next((text for word, text in _REMEDIES.items() if word in problem), _USUAL_REMEDY)
        raise StartupError(f"Cannot use Redis at {location}: {problem}. {remedy}") from None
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


async def _check_rights(link: Link, location: str) -> None:
    """Loading a script is among them: without that right, a restart of Redis would stop us."""
    call = FORBIDDEN.bind(of_session("any")[:1])(b"")
    replies = await link.pipeline([command("SCRIPT", "LOAD", FORBIDDEN.source), call])
    for reply in replies:
        if isinstance(reply, NoPermissionError):
            raise StartupError(f"{location}: {reply}. docs/deploy.md gives the ACL that is needed.")
        if isinstance(reply, ResponseError):
            raise Unavailable(str(reply))
    if forbidden := replies[1]:
        rules = " ".join(f"+{name.decode().lower()}" for name in forbidden)
        raise StartupError(f"The user of {location} lacks rights. Add {rules} to its ACL.")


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
