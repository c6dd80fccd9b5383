"""Which server is the primary for a key: the one in the URL, or as Sentinel or Cluster says."""

import asyncio
import random
from collections.abc import Collection
from typing import Any

from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.sentinel import Sentinel
from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from redis.exceptions import RedisClusterException, RedisError

from ..protocol import Unavailable
from .url import Address, RedisUrl

_LOOKUP_TIMEOUTS: dict[str, Any] = {"socket_timeout": 1, "socket_connect_timeout": 1}


class Topology:
    """One server at a fixed address. The subclasses look their primaries up."""

    is_sharded = False

    needs_refresh = False
    """Whether to call `refresh` even though every known primary answers."""

    def __init__(self, address: Address) -> None:
        self._address = address

    def primary_of(self, slot: int) -> Address:
        """The primary for the keys in this hash slot."""
        return self._address

    def primaries(self) -> Collection[Address]:
        return (self._address,)

    async def refresh(self) -> None:
        """Looks the primaries up again, or raises `Unavailable` and keeps the known ones."""

    async def close(self) -> None:
        pass


class SentinelTopology(Topology):
    # A primary that has been replaced goes on accepting writes until a Sentinel can tell it.
    needs_refresh = True

    def __init__(self, url: RedisUrl, service: str) -> None:
        options = url.sentinel_options() | _LOOKUP_TIMEOUTS
        self._client = Sentinel(url.addresses, sentinel_kwargs=options)
        self._service = service

    async def refresh(self) -> None:
        """Asks every Sentinel, since at first only the one that leads a failover knows of it."""
        answers = await asyncio.gather(
            *(sentinel.sentinel_master(self._service) for sentinel in self._client.sentinels),
            return_exceptions=True,
        )
        views = [answer for answer in answers if isinstance(answer, dict)]
        if not views:
            raise Unavailable(f"no Sentinel names a primary for {self._service!r}: {answers[0]}")
        newest = max(view["config-epoch"] for view in views)
        current = {_address_in(view) for view in views if view["config-epoch"] == newest}
        current -= {_address_in(view) for view in views if "failover_in_progress" in view["flags"]}
        if not current:
            raise Unavailable("Sentinel is replacing the primary")
        self._address = current.pop()

    async def close(self) -> None:
        for sentinel in self._client.sentinels:
            await sentinel.aclose()


def _address_in(view: dict[str, Any]) -> Address:
    return Address(view["ip"], view["port"])


class ClusterTopology(Topology):
    is_sharded = True

    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._servers: set[Address] = set()  # replicas too: any of them knows the whole cluster
        self._primary_by_slot: list[Address] = []
        self._primaries: set[Address] = set()

    def primary_of(self, slot: int) -> Address:
        return self._primary_by_slot[slot]

    def primaries(self) -> Collection[Address]:
        return self._primaries

    def note_moved(self, slot: int, address: Address) -> None:
        """Follows a redirection at once. The next refresh finds what else has moved."""
        self._primary_by_slot[slot] = address
        self._primaries.add(address)
        self.needs_refresh = True

    async def refresh(self) -> None:
        servers = [ClusterNode(*address) for address in {*self._servers, *self._url.addresses}]
        random.shuffle(servers)  # so that one server with an outdated view cannot mislead for long
        options = self._url.cluster_options() | _LOOKUP_TIMEOUTS
        # Only the client's slot map is used. Its commands would be retried after a lost answer,
        # and could not be followed by a WAIT on the same connection.
        cluster = RedisCluster(startup_nodes=servers, **options).nodes_manager
        try:
            await cluster.initialize()
            addresses = {
                name: Address(n.host, int(n.port)) for name, n in cluster.nodes_cache.items()
            }
            self._primary_by_slot = [
                addresses[cluster.get_node_from_slot(slot).name]
                for slot in range(REDIS_CLUSTER_HASH_SLOTS)
            ]
        except (RedisClusterException, RedisError, OSError) as error:
            raise Unavailable(str(error)) from None
        finally:
            await cluster.aclose()
            await cluster.aclose("startup_nodes")
            # redis-py uses `asyncio.wait_for`, which can swallow a cancellation in Python 3.11.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError
        self._servers, self._primaries = set(addresses.values()), set(self._primary_by_slot)
        self.needs_refresh = False
