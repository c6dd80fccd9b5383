"""Wake-ups from other nodes.

A commit that wakes anyone raises its session's *revision*, and publishes the topics together with
the old and the new revision. Publishing is unreliable, so a node also polls the revisions. When it
finds that it has missed one, it wakes every listener of that session.
"""

import asyncio
import logging
from contextlib import suppress

from msgspec import DecodeError, msgpack
from redis.asyncio.connection import Connection
from redis.exceptions import NoPermissionError, RedisError

from ..protocol import Listeners
from .scripts import encode_command

logger = logging.getLogger(__name__)

_SILENCE_SECONDS = 5  # every node publishes a heartbeat each second

_decode = msgpack.Decoder(tuple[str, str, int, int, list[str]]).decode


class WakeupSubscriber:
    def __init__(self, channel: str, own_id: str, listeners: Listeners) -> None:
        self._channel, self._own_id, self._listeners = channel, own_id, listeners
        self._revisions: dict[str, int] = {}
        self._is_forbidden = False

    async def listen(self, connection: Connection) -> None:
        """Passes wake-ups on until the connection fails or falls silent, and then closes it."""
        if self._is_forbidden:
            return
        try:
            await self._subscribe(connection)
        except NoPermissionError:
            self._is_forbidden = True
            logger.warning(
                "This Redis user may not subscribe, so news from other nodes takes up to a "
                "second. Add &sandbank:* and +subscribe to its ACL, and restart this node."
            )
        except (RedisError, OSError):
            pass  # Commits report an outage, and polling makes up for what is missed.
        finally:
            await connection.disconnect(nowait=True)

    def catch_up(self, polled: dict[str, int]) -> None:
        """Wakes the sessions that are behind these revisions. A removed session has revision 0."""
        watched = self._listeners.sessions()
        self._revisions = {name: n for name, n in self._revisions.items() if name in watched}
        for session, revision in polled.items():
            known = self._revisions.get(session, -1)
            if known < revision or (known and not revision):
                self._revisions[session] = revision
                self._listeners.wake(session, None)

    def note_unknown_outcome(self, session: str) -> None:
        """A commit of this node may have taken effect without waking anyone. The next poll will."""
        self._revisions.pop(session, None)

    async def _subscribe(self, connection: Connection) -> None:
        async with asyncio.timeout(_SILENCE_SECONDS):
            await connection.send_packed_command(encode_command("SUBSCRIBE", self._channel))
            await connection.read_response()
        for session in list(self._listeners.sessions()):
            self._listeners.wake(session, None)
        while True:
            async with asyncio.timeout(_SILENCE_SECONDS):
                *_, published = await connection.read_response()
            with suppress(DecodeError):  # a heartbeat is empty
                self._on_wakeup(*_decode(published))

    def _on_wakeup(
        self, publisher: str, session: str, previous: int, revision: int, topics: list[str]
    ) -> None:
        if session in self._listeners.sessions():
            known, self._revisions[session] = self._revisions.get(session), revision
            if known != previous:
                self._listeners.wake(session, None)
            elif publisher != self._own_id:  # this node's own commits wake its listeners directly
                self._listeners.wake(session, topics)
