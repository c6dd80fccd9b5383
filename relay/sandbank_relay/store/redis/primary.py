"""The connection to one primary, and the wait for its replicas.

By default, a change is confirmed only once every replica that could be promoted has it. The relay
does not choose which replica is promoted, or when: a busy primary can be replaced while it is still
running. So a primary goes on without a replica only after that replica is known to be down.
"""

import asyncio
import logging
import re
import time
from typing import Any

from redis.exceptions import NoScriptError, RedisError, ResponseError

from ..protocol import Unavailable
from .scripts import LOAD_ALL, encode_command
from .topology import Topology
from .url import Address, RedisUrl

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 2
_SLOWEST_BYTES_A_SECOND = 4_000_000
# A call may wait for the commit before its own too, and must still fail within 5 seconds.
_REPLICA_TIMEOUT_MS = 1_500
# A replica tries to reconnect every second. News of its promotion takes less time to spread.
_RECONNECT_SECONDS = 2.0
_RECOUNT_SECONDS = 0.05

_INFO_REPLICATION = encode_command("INFO", "replication")
# A backup with `redis-cli --rdb` is listed as a replica too, but with port 0.
_REPLICA = re.compile(rb",port=[1-9]")


class Primary:
    """Runs one pipeline at a time, and never repeats a command that may have taken effect.

    When a pipeline fails, those that were queued behind it fail too, so no caller waits twice.
    """

    def __init__(
        self, address: Address, url: RedisUrl, topology: Topology, required_replicas: int | None
    ) -> None:
        """With `required_replicas` None, a commit needs every replica that could be promoted."""
        self.address = address
        self.connected_replicas = 0
        self.expected_replicas = 0
        """If fewer replicas are connected, commits wait until the others are accounted for."""
        self.failure: Unavailable | None = None
        """Why the last pipeline failed, if it did."""
        self.last_outage = time.monotonic()
        """When a pipeline last failed, or else when this node learned of the primary."""
        self._topology, self._required_replicas = topology, required_replicas
        self._connection = url.connection(address)
        self._lock = asyncio.Lock()
        # Set while the server or its replicas keep commits waiting. No further change is sent
        # until a probe succeeds, because the change would take effect without being confirmed.
        self._is_stalled = False
        self._replica_missing_since: float | None = None
        self._has_warned_of_no_replica = False

    async def run(self, commands: list[bytes], *, replicated: bool = False) -> list[Any]:
        """Returns the replies, with a `ResponseError` for each command that Redis refused.

        With `replicated`, it returns only once enough replicas have what the commands wrote.
        """
        if self._is_stalled and self.failure and self._topology.is_sharded:
            raise Unavailable(str(self.failure))  # waiting would hold up the other shards' sessions
        return await self._run_in_turn(commands, replicated)

    async def check(self) -> None:
        """Counts the replicas, and finds out whether the server has failed or recovered."""
        if self._required_replicas is None:
            promotable = self._topology.promotable.get(self.address, 0)
            self.expected_replicas = max(self.expected_replicas, promotable)
        await self._run_in_turn([], replicated=True)

    async def close(self) -> None:
        async with self._lock:
            await self._connection.disconnect(nowait=True)

    async def _run_in_turn(self, commands: list[bytes], replicated: bool) -> list[Any]:
        earlier_failure = self.failure
        async with self._lock:
            if self.failure in (None, earlier_failure):
                try:
                    replies = await self._run(commands, replicated)
                except Unavailable as error:
                    self.failure, self.last_outage = error, time.monotonic()
                else:
                    self.failure = None
                    return replies
            raise Unavailable(str(self.failure))

    async def _run(self, commands: list[bytes], replicated: bool) -> list[Any]:
        if self._is_stalled:
            await self._wait_for_replicas(await self._replicas_needed(await self._read_info()))
            self._is_stalled = False
        if not replicated:
            return await self._run_scripts(commands)
        *replies, info = await self._run_scripts([*commands, _INFO_REPLICATION])
        if replies and all(isinstance(reply, ResponseError) for reply in replies):
            return replies
        needed = await self._replicas_needed(info)
        if replies:
            await self._wait_for_replicas(needed)
        return replies

    async def _replicas_needed(self, info: bytes | ResponseError) -> int:
        """How many replicas must have a commit, given the reply to `INFO replication`."""
        connected = await self._count_replicas(info)
        if connected < self.expected_replicas and self._required_replicas != 0:
            connected = await self._account_for_missing_replicas(connected)
        self.expected_replicas, self._replica_missing_since = connected, None
        self._warn_if_alone()
        if self._required_replicas is None:
            return connected
        if connected < self._required_replicas:
            raise self._stall(
                f"{self.address} has {connected} replicas connected, and SANDBANK_REDIS_REPLICAS "
                f"demands {self._required_replicas}"
            )
        return self._required_replicas

    async def _count_replicas(self, info: bytes | ResponseError) -> int:
        """A replica counts while it is still syncing, because it can already be promoted."""
        if isinstance(info, ResponseError):
            raise Unavailable(str(info))
        if b"role:master" not in info:
            # After a failover, the same host name may lead to the new primary.
            await self._connection.disconnect(nowait=True)
            raise Unavailable(f"{self.address} is a read only replica")
        self.connected_replicas = len(_REPLICA.findall(info))
        return self.connected_replicas

    async def _account_for_missing_replicas(self, connected: int) -> int:
        """Returns the number of replicas, once each missing one is back or known to be down.

        A replica also disconnects when it is promoted, before its old primary learns why. If the
        old primary went on without that replica, everything that it confirmed would be lost.
        """
        since = self._replica_missing_since = self._replica_missing_since or time.monotonic()
        while time.monotonic() - since < _RECONNECT_SECONDS:
            await asyncio.sleep(_RECOUNT_SECONDS)
            connected = await self._count_replicas(await self._read_info())
            if connected >= self.expected_replicas:
                return connected
        try:
            promotable = await self._topology.look_up_promotable(self.address)
        except Unavailable as error:
            raise self._stall(f"{self.address} has lost a replica, and {error}") from None
        if connected < promotable and self._required_replicas is None:
            raise self._stall(
                f"a replica of {self.address} is not connected to it, but could still be promoted. "
                "Reconnect or stop that replica, and check that most Sentinels, if any, are running"
            )
        return connected

    def _warn_if_alone(self) -> None:
        if self._required_replicas is None and not self.connected_replicas:
            if not self._has_warned_of_no_replica:
                logger.warning(
                    "Redis at %s has no replica connected, so changes are confirmed without one. "
                    "If it is meant to run alone, set SANDBANK_REDIS_REPLICAS=0.",
                    self.address,
                )
            self._has_warned_of_no_replica = True
        elif self._has_warned_of_no_replica:
            logger.warning("Redis at %s has a replica now, and changes wait for it.", self.address)
            self._has_warned_of_no_replica = False

    async def _wait_for_replicas(self, needed: int) -> None:
        """WAIT covers only the writes of its own connection, so it must follow them there."""
        if needed:
            wait = encode_command("WAIT", str(needed), str(_REPLICA_TIMEOUT_MS))
            [reply] = await self._exchange([wait], extra_seconds=_REPLICA_TIMEOUT_MS / 1000)
            if isinstance(reply, ResponseError):
                raise Unavailable(str(reply))
            if reply < needed:
                raise self._stall(
                    f"a replica of {self.address} does not answer, or is still syncing"
                )

    def _stall(self, reason: str) -> Unavailable:
        self._is_stalled = True
        return Unavailable(reason)

    async def _read_info(self) -> Any:
        return (await self._exchange([_INFO_REPLICATION]))[0]

    async def _run_scripts(self, commands: list[bytes]) -> list[Any]:
        """Loads our scripts if the server lacks them, as it does after a restart."""
        replies = await self._exchange(commands)
        if unknown := [i for i, reply in enumerate(replies) if isinstance(reply, NoScriptError)]:
            again = await self._exchange([*LOAD_ALL, *(commands[i] for i in unknown)])
            for index, reply in zip(unknown, again[len(LOAD_ALL) :], strict=True):
                replies[index] = reply
        return replies

    async def _exchange(self, commands: list[bytes], extra_seconds: float = 0) -> list[Any]:
        connection, data = self._connection, b"".join(commands)
        timeout = _TIMEOUT_SECONDS + extra_seconds + len(data) / _SLOWEST_BYTES_A_SECOND
        replies: list[Any] = []
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(timeout) as deadline:
                await connection.send_packed_command(data, check_health=False)
                for _ in commands:
                    try:
                        replies.append(await connection.read_response())
                    except ResponseError as error:
                        replies.append(error)
                    if not deadline.expired():  # the timeout is for each reply, not for all
                        deadline.reschedule(loop.time() + timeout)
        except BaseException as error:
            await connection.disconnect(nowait=True)  # unread replies may still arrive on it
            if isinstance(error, TimeoutError):
                raise self._stall(f"{self.address} does not answer") from None
            if isinstance(error, RedisError | OSError):
                raise Unavailable(str(error)) from None
            raise
        return replies
