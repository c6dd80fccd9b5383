"""Running a relay: in the foreground, or on a thread of another program."""

import asyncio
import errno
import gc
import logging
import resource
import signal
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self, cast

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from . import logs
from .home import local_admin_token
from .maintenance import start_maintenance
from .methods.overview import let_watchers_finish
from .node.node import Node
from .node.wakeups import Wakeups
from .run_folder import RunFolder
from .settings import Settings, StartupError, is_loopback
from .store import open_store
from .web.http import create_app
from .web.socket import socket_factory

logger = logs.logger_for(__name__)

_DRAIN_SECONDS = 1.5
_IDLE_HTTP_SECONDS = 75  # longer than proxies keep a connection, so that they close it first
_BACKLOG = 4096
_YOUNG_OBJECTS = 50_000  # at the default of 700, the collector keeps scanning calls in flight


class Address(NamedTuple):
    """Where a relay that has started can be found."""

    url: str
    store: str
    admin_token: str


# uvicorn's loggers belong to the whole process, whose own web server may be uvicorn too. So the
# relay changes none of their settings, and holds back only the routine records of its own server.
_is_relays_server = ContextVar("is_relays_server", default=False)
logging.getLogger("uvicorn.error").addFilter(
    lambda record: record.levelno >= logging.WARNING or not _is_relays_server.get()
)


class _HttpWithoutAccessLog(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.access_log = False
        super().connection_made(transport)


class _Server(uvicorn.Server):
    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        _is_relays_server.set(True)
        await super().serve(sockets)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's handlers would wait for open polls, then raise the signal again


async def run_relay(
    settings: Settings,
    started: Callable[[Address], None],
    stop: asyncio.Event,
    run_folder: RunFolder | None = None,
) -> None:
    """Serves until `stop` is set. Raises `StartupError` if it cannot begin."""
    admin_token, tls = _admin_token(settings), tls_context(settings)
    asyncio.get_running_loop().set_exception_handler(logs.log_loop_fault)
    with _listen(settings) as listener:
        wakeups = Wakeups()
        store = await open_store(settings, wakeups)
        node = Node(settings, admin_token, store, wakeups)
        node.run_folder = run_folder
        try:
            node.repeat("commit", node.committer.commit_next)
            start_maintenance(node)
            server = _Server(_configure(node))
            server.config.load()
            server.config.ssl = tls
            serving = asyncio.create_task(server.serve([listener]))
            serving.add_done_callback(lambda _: stop.set())
            url = _url(settings, listener)
            logger.info("The relay has started", extra=logs.fields(url=url, store=store.location))
            started(Address(url, store.location, admin_token))
            await stop.wait()
            logger.info("The relay is stopping")
            await let_watchers_finish(node)
            await node.drain(_DRAIN_SECONDS)
            server.should_exit = True
            await serving
        finally:
            await node.close()


def _admin_token(settings: Settings) -> str:
    if settings.admin_token is not None:
        if settings.admin_token == settings.viewer_token:
            raise StartupError("SANDBANK_VIEWER_TOKEN must differ from SANDBANK_ADMIN_TOKEN.")
        return settings.admin_token.get_secret_value()
    if not is_loopback(settings.host):
        raise StartupError(
            f"Listening on {settings.host} would let other machines create sessions. "
            "Set SANDBANK_ADMIN_TOKEN to a long secret first, or listen on 127.0.0.1."
        )
    try:
        return local_admin_token(settings.home)
    except OSError as error:
        raise StartupError(
            f"Cannot keep an admin token in {settings.home}: {error}. "
            "Set SANDBANK_HOME to a folder that you can write to."
        ) from None


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = (
                f"Port {port} is in use. Stop the program that uses it, or choose another --port."
            )
        else:
            problem = f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port."
        raise StartupError(problem) from None


def _url(settings: Settings, listener: socket.socket) -> str:
    scheme, host = "https" if settings.tls_cert else "http", settings.host
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def _configure(node: Node) -> uvicorn.Config:
    return uvicorn.Config(
        create_app(node),
        http=_HttpWithoutAccessLog,
        ws=cast(Any, socket_factory(node)),
        interface="asgi3",
        lifespan="off",
        log_config=None,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_HTTP_SECONDS,
        timeout_graceful_shutdown=1,
    )


def serve(settings: Settings, started: Callable[[Address], None]) -> None:
    """Serves in the foreground until SIGTERM or SIGINT."""

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await run_relay(settings, started, stop)

    logs.log_to_stderr(settings)
    with suppress(ValueError, OSError):  # Many systems allow only 1,024 open files.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**20) if most > 0 else 10_240, most))
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    uvloop.run(main())


class EmbeddedRelay:
    """A relay on a thread of its own, so that a busy host program does not stall it."""

    def __init__(
        self, settings: Settings | None = None, run_folder: RunFolder | None = None
    ) -> None:
        self._run_folder = run_folder
        self._settings = settings or Settings(port=0)
        self._address: Future[Address] = Future()
        self._thread = threading.Thread(target=self._run, name="sandbank-relay", daemon=True)
        self._ask_to_stop: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        return self._address.result(0).url

    @property
    def ws_url(self) -> str:
        return "ws" + self.url.removeprefix("http")

    @property
    def admin_token(self) -> str:
        return self._address.result(0).admin_token

    def start(self) -> None:
        """Returns once the relay listens. Raises `StartupError` if it cannot."""
        self._thread.start()
        self._address.result()

    def stop(self) -> None:
        """Ends all waiting calls, and returns once the store is closed. Safe to call twice."""
        if self._thread.is_alive():
            self._address.exception()
            with suppress(RuntimeError):  # its loop has closed meanwhile
                self._ask_to_stop()
            self._thread.join()

    def _run(self) -> None:
        async def main() -> None:
            stop = asyncio.Event()
            self._ask_to_stop = partial(asyncio.get_running_loop().call_soon_threadsafe, stop.set)
            await run_relay(self._settings, self._address.set_result, stop, self._run_folder)

        try:
            uvloop.run(main())
        except Exception as error:
            if self._address.done():
                raise
            self._address.set_exception(error)


_CERT, _KEY = "--tls-cert (SANDBANK_TLS_CERT)", "--tls-key (SANDBANK_TLS_KEY)"
_MISMATCH = ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    """Returns None if the settings ask for plain HTTP."""
    if settings.tls_cert is None:
        if settings.tls_key is not None:
            raise StartupError(
                f"A TLS key needs its certificate. Give the certificate with {_CERT}."
            )
        return None
    cert, key = settings.tls_cert, settings.tls_key or settings.tls_cert
    _check(cert, "certificate", _CERT)
    _check(key, "private key", _KEY)

    def refuse_to_prompt() -> NoReturn:
        raise StartupError(
            f"The key in {key} has a passphrase. Make a copy without one, with "
            f"`openssl pkey -in KEY -out COPY`, and give the copy with {_KEY}."
        )

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in _MISMATCH:
            raise StartupError(
                f"The key in {key} does not belong to the first certificate in {cert}. "
                "Give the pair that was issued together, with the relay's own certificate first."
            ) from None
        raise StartupError(
            f"Cannot use the certificate in {cert} with the key in {key}: "
            f"{error.reason or 'one of them is damaged'}. Copy or issue them again."
        ) from None
    return context


def _check(path: Path, kind: str, option: str) -> None:
    """OpenSSL's own errors do not say which of the two files they mean."""
    try:
        with path.open("rb") as file:
            found = any(f"{kind.upper()}-----".encode() in line for line in file)
    except OSError as error:
        raise StartupError(
            f"Cannot read the TLS {kind} {path}: {error.strerror}. Check {option}."
        ) from None
    if not found:
        raise StartupError(f"{path} holds no {kind} in PEM form. Check {option}.")
