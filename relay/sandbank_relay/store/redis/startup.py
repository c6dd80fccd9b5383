"""Finding Redis when a node starts, and checking that it can serve as the store."""

import logging
from contextlib import AsyncExitStack

from redis.exceptions import NoPermissionError, ResponseError

from ...settings import StartupError
from ..protocol import Unavailable
from . import keys
from .index import Index
from .primary import Primary
from .router import Router
from .scripts import FORBIDDEN, encode_command
from .topology import ClusterTopology, SentinelTopology, Topology
from .url import RedisUrl

logger = logging.getLogger(__name__)

_OLDEST_REDIS = (6, 2)  # for XTRIM MINID and ZADD GT
_USUAL_REMEDY = "Start Redis, or correct the scheme, address, user and password in --store."
_REMEDIES = {
    "maxmemory": "Raise its maxmemory.",
    "read only replica": "Name the primary in --store.",
    "certificate verify": "Use the name in its certificate; for your CA, add ?ssl_ca_certs=FILE.",
    "replacing the primary": "Try again in a few seconds.",
    "no Sentinel": "Check the addresses and the name. For a password, add ?sentinel_password=...",
    "in cluster mode": "Redis Cluster has only database 0.",
    "slots are not covered": "Finish setting up the cluster: see `redis-cli --cluster check`.",
}


async def connect(url: RedisUrl, required_replicas: int | None) -> Router:
    """Returns a router to servers that have passed every check, or raises `StartupError`."""
    try:
        async with AsyncExitStack() as on_failure:
            topology = await _choose_topology(url)
            router = Router(url, topology, required_replicas)
            on_failure.push_async_callback(router.close)
            await topology.refresh()
            for primary in router.primaries():
                await _check_server(primary, url, needs_wait=required_replicas != 0)
            await _check_script_rights(router, url)
            await _check_format(router, url)
            await router.check_primaries()
            on_failure.pop_all()
            return router
    except Unavailable as error:
        problem = str(error).rstrip(".")
        remedy = next((text for word, text in _REMEDIES.items() if word in problem), _USUAL_REMEDY)
        raise StartupError(f"Cannot use Redis at {url.location}: {problem}. {remedy}") from None


async def _choose_topology(url: RedisUrl) -> Topology:
    if url.service is not None:
        return SentinelTopology(url, url.service)
    single = Topology(url.addresses[0])
    server = Primary(url.addresses[0], url, single, required_replicas=0)
    try:
        info = await _read_info(server, url)
        if info.get("redis_mode", info.get("server_mode")) == "sentinel":
            raise StartupError(
                f"{url.location} is a Sentinel. Use redis+sentinel://HOST:PORT,HOST:PORT/NAME/0."
            )
        if info.get("cluster_enabled") != "1":
            return single
        await _run_if_permitted(server, url, "+cluster|slots", "CLUSTER", "SLOTS")
        return ClusterTopology(url)
    finally:
        await server.close()


async def _check_server(primary: Primary, url: RedisUrl, needs_wait: bool) -> None:
    info = await _read_info(primary, url)
    version = info.get("redis_version")
    if version and tuple(map(int, version.split(".")[:2])) < _OLDEST_REDIS:
        raise StartupError(f"{url.location} is Redis {version}. Upgrade it to 6.2 or later.")
    if info.get("role") != "master":
        raise Unavailable(f"{primary.address} is a read only replica")
    if needs_wait:
        await _run_if_permitted(primary, url, "+wait", "WAIT", "0", "1")
    await _run_if_permitted(primary, url, "+script|load", "SCRIPT", "LOAD", FORBIDDEN.source)
    if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
        logger.warning(
            "Redis at %s can evict messages (maxmemory-policy %s). Set maxmemory-policy "
            "noeviction.",
            primary.address,
            policy,
        )
    if info.get("aof_enabled") == "0":
        logger.warning(
            "Redis at %s does not persist each write, so its restart loses messages. Set "
            "appendonly yes.",
            primary.address,
        )


async def _read_info(server: Primary, url: RedisUrl) -> dict[str, str]:
    lines = (await _run_if_permitted(server, url, "+info", "INFO")).decode().splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


async def _run_if_permitted(server: Primary, url: RedisUrl, rule: str, *command: str) -> bytes:
    """Returns the command's reply. If the user may not run it, names the ACL rule to add."""
    reply: bytes | ResponseError = (await server.run([encode_command(*command)]))[0]
    if isinstance(reply, NoPermissionError):
        raise _missing_rights(url, rule)
    if isinstance(reply, ResponseError):
        raise Unavailable(str(reply))
    return reply


async def _check_script_rights(router: Router, url: RedisUrl) -> None:
    [reply] = await router.run([FORBIDDEN.bind(keys.of_session("any")[:1])(b"")])
    if isinstance(reply, NoPermissionError):
        raise StartupError(
            f"{url.location}: {reply}. docs/reference/deploy.md gives the ACL that is needed."
        )
    if isinstance(reply, Exception):
        raise Unavailable(str(reply))
    if reply:
        raise _missing_rights(url, " ".join(f"+{name.decode().lower()}" for name in reply))


def _missing_rights(url: RedisUrl, rules: str) -> StartupError:
    return StartupError(
        f"The user of {url.location} lacks permissions. Add {rules} to its ACL. "
        "docs/reference/deploy.md gives the ACL that is needed."
    )


async def _check_format(router: Router, url: RedisUrl) -> None:
    if (found := await Index(router).format()) > keys.FORMAT:
        raise StartupError(
            f"{url.location} has format {found}, from a newer Sandbank; this one reads up to "
            f"{keys.FORMAT}. Upgrade Sandbank, or name another database with --store."
        )
