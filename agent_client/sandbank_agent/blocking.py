"""The blocking client, which runs the coroutines of `AsyncClient` in the caller's thread."""

from __future__ import annotations

import functools
import os

from .client import AsyncClient
from .context import Context
from .inbox import Message, MessageFields
from .jobs import Job, JobFields
from .locks import BlockingLock
from .transport.config import Config
from .waiting import block, run_blocking

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
    from typing import Any, TypeVar

    from typing_extensions import Concatenate, ParamSpec

    from .client import Transport
    from .records import Change
    from .transport.route import File

    P = ParamSpec("P")
    T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(method(self._inner, *args, **kwargs))

    return run


class _Iterator:
    """An asynchronous iterator, blocking. Unlike a generator, it can go on after an error."""

    def __init__(self, inner: AsyncIterator[T], wrap: Callable[[T], Any]) -> None:
        self._inner: AsyncIterator[Any] = inner
        self._wrap = wrap

    def __iter__(self) -> _Iterator:
        return _Iterator(self._inner.__aiter__(), self._wrap)

    def __next__(self) -> Any:
        try:
            return self._wrap(run_blocking(self._inner.__anext__()))  # type: ignore[arg-type]
        except StopAsyncIteration:
            raise StopIteration from None


class BlockingMessage(MessageFields):
    """A `Message` whose methods block."""

    def __init__(self, inner: Message) -> None:
        super().__init__(inner._wire)
        self._inner = inner

    ack = _blocking(Message.ack)
    reply = _blocking(Message.reply)
    retry = _blocking(Message.retry)


class BlockingJob(JobFields):
    """A `Job` whose methods block."""

    def __init__(self, inner: Job) -> None:
        super().__init__(inner._claim)
        self._inner = inner

    finish = _blocking(Job.finish)
    fail = _blocking(Job.fail)
    retry = _blocking(Job.retry)


class BlockingContext:
    """A `Context` whose methods block."""

    def __init__(self, inner: Context) -> None:
        self._inner = inner

    get = _blocking(Context.get)
    set = _blocking(Context.set)
    delete = _blocking(Context.delete)
    keys = _blocking(Context.keys)
    update = _blocking(Context.update)

    def watch(self, prefix: str | None = None) -> Iterator[Change]:
        """See `Context.watch`."""
        return _Iterator(self._inner.watch(prefix), lambda change: change)


class Client:
    """A blocking client, with the arguments and methods of `connect`. Threads may share one."""

    def __init__(
        self,
        url: str | None = None,
        *,
        session_id: str | None = None,
        name: str | None = None,
        token: str | None = None,
        ws_url: str | None = None,
        transport: Transport = "auto",
        retry_for: float = 60.0,
        lease: float = 30.0,
        ca_file: File | None = None,
        own_relay: bool = False,
    ) -> None:
        config = Config(
            url, session_id, name, token, ws_url, transport, retry_for, lease, ca_file, own_relay
        )
        self._inner = AsyncClient(config, block)
        self.name, self.session_id = config.name, config.session_id
        self.context = BlockingContext(self._inner.context)

    @property
    def transport(self) -> str | None:
        """See `AsyncClient.transport`."""
        return self._inner.transport

    call = _blocking(AsyncClient.call)
    send = _blocking(AsyncClient.send)
    ask = _blocking(AsyncClient.ask)
    task = _blocking(AsyncClient.task)
    put_artifact = _blocking(AsyncClient.put_artifact)
    get_artifact = _blocking(AsyncClient.get_artifact)
    add_job = _blocking(AsyncClient.add_job)
    list_jobs = _blocking(AsyncClient.list_jobs)
    broadcast = _blocking(AsyncClient.broadcast)
    complete = _blocking(AsyncClient.complete)
    wait_for = _blocking(AsyncClient.wait_for)
    agents = _blocking(AsyncClient.agents)
    close = _blocking(AsyncClient.close)

    def recv(
        self, *, wait: float = 0, limit: int = 100, auto_ack: bool = True
    ) -> list[BlockingMessage]:
        """See `AsyncClient.recv`."""
        messages = run_blocking(self._inner.recv(wait=wait, limit=limit, auto_ack=auto_ack))
        return [BlockingMessage(message) for message in messages]

    def messages(self, *, auto_ack: bool = True, prefetch: int = 1) -> Iterator[BlockingMessage]:
        """See `AsyncClient.messages`."""
        messages = self._inner.messages(auto_ack=auto_ack, prefetch=prefetch)
        return _Iterator(messages, BlockingMessage)

    def handle(self, handler: Callable[[BlockingMessage], Any]) -> None:
        """See `AsyncClient.handle`."""
        run_blocking(self._inner.handle(lambda message: handler(BlockingMessage(message))))

    def lock(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> BlockingLock:
        """See `AsyncClient.lock`."""
        return BlockingLock(self._inner._leases, os.fspath(path), timeout)

    def jobs(self) -> Iterator[BlockingJob]:
        """See `AsyncClient.jobs`."""
        return _Iterator(self._inner.jobs(), BlockingJob)

    def work(self, handler: Callable[[BlockingJob], Any]) -> None:
        """See `AsyncClient.work`."""
        run_blocking(self._inner.work(lambda job: handler(BlockingJob(job))))

    def __enter__(self) -> Client:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        run_blocking(self._inner.__aexit__(kind, error, traceback))
