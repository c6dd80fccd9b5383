"""Which server is the primary for a key: the one in the URL, or as Sentinel or Cluster says."""

import asyncio
import random
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from redis.asyncio import Redis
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

    promotable: Mapping[Address, int] = {}
    """For each primary, how many replicas could have replaced it at the last `refresh`."""

    def __init__(self, address: Address) -> None:
        self._address = address

    def primary_of(self, slot: int) -> Address:
        """The primary for the keys in this hash slot."""
        return self._address

    def primaries(self) -> Collection[Address]:
        return (self._address,)

    async def refresh(self) -> None:
        """Looks the primaries up again, or raises `Unavailable` and keeps the known ones."""

    async def look_up_promotable(self, primary: Address) -> int:
        """How many replicas could replace this primary now. Raises `Unavailable` if in doubt."""
        await self.refresh()
        if primary not in self.primaries():
            raise Unavailable("another server has replaced it")
        return self.promotable.get(primary, 0)

    async def close(self) -> None:
        pass


class _SentinelView(NamedTuple):
    """What one Sentinel believes."""

    epoch: int
    primary: Address
    is_failing_over: bool
    replicas: int
    promotable: int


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
            *map(self._ask, self._client.sentinels), return_exceptions=True
        )
        views = [answer for answer in answers if isinstance(answer, _SentinelView)]
        if not views:
            raise Unavailable(f"no Sentinel names a primary for {self._service!r}: {answers[0]}")
        newest = max(view.epoch for view in views)
        current = {view.primary for view in views if view.epoch == newest}
        current -= {view.primary for view in views if view.is_failing_over}
        if not current:
            raise Unavailable("Sentinel is replacing the primary")
        self._address = current.pop()
        # A minority may be cut off together with the primary, while the others promote a replica.
        has_majority = len(views) > len(answers) / 2
        counts = [view.promotable if has_majority else view.replicas for view in views]
        self.promotable = {self._address: max(counts)}

    async def close(self) -> None:
        for sentinel in self._client.sentinels:
            await sentinel.aclose()

    async def _ask(self, sentinel: Redis) -> _SentinelView:
        # In this order, a replica that is promoted in between shows up in one of the answers.
        replicas = await sentinel.sentinel_slaves(self._service)
        primary: Any = await sentinel.sentinel_master(self._service)
        return _SentinelView(
            primary["config-epoch"],
            Address(primary["ip"], primary["port"]),
            "failover_in_progress" in primary["flags"],
            len(replicas),
            sum(map(_is_promotable, replicas)),
        )


def _is_promotable(replica: dict[str, Any]) -> bool:
    """Applies Sentinel's own rules for choosing a replica."""
    return (
        not (replica["is_sdown"] or replica["is_disconnected"])
        and replica["slave-priority"] != 0
        and replica["master-link-down-time"] <= 10 * replica["down-after-milliseconds"]
    )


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
            # The map lists a slot's primary first, and leaves out replicas that have failed.
            self.promotable = {
                addresses[nodes[0].name]: len(nodes) - 1 for nodes in cluster.slots_cache.values()
            }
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
