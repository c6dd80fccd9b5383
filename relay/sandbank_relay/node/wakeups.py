"""Wakes the calls and pushes on this node that wait for a topic, such as an inbox."""

from collections.abc import Callable, Collection

Listener = Callable[[], object]

_ONE = "1"


def one_at_a_time(topic: str) -> str:
    """A topic that wakes only its oldest listener, and the next when that one leaves."""
    return _ONE + topic


class Wakeups:
    """A wake-up says only that it is worth looking again. A listener must not block or raise."""

    def __init__(self) -> None:
        self._sessions: dict[str, dict[str, dict[Listener, None]]] = {}

    def listen(self, session: str, topic: str, listener: Listener) -> None:
        self._sessions.setdefault(session, {}).setdefault(topic, {})[listener] = None

    def forget(self, session: str, topic: str, listener: Listener) -> None:
        topics = self._sessions[session]
        hands_on = topic.startswith(_ONE) and next(iter(topics[topic])) == listener
        del topics[topic][listener]
        if not topics[topic]:
            del topics[topic]
            if not topics:
                del self._sessions[session]
        elif hands_on:
            self.wake(session, (topic,))

    def sessions(self) -> Collection[str]:
        return self._sessions.keys()

    def wake(self, session: str, topics: Collection[str] | None) -> None:
        """Calls the listeners of these topics, or of all, the oldest first."""
        if listening := self._sessions.get(session):
            for topic in list(listening) if topics is None else topics:
                if listeners := listening.get(topic):
                    for listener in [next(iter(listeners))] if topic[0] == _ONE else [*listeners]:
                        listener()
