"""The host's side of a keeper: starting it, and talking to it. `keeper.py` has the protocol."""

import asyncio
import contextlib
import errno
import marshal
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ..waiting import until_ready
from . import background, keeper

MAX_SOCKET_PATH = 100
# Imported rather than run as a script, so that its compiled form is used.
KEEPER_ARGV = (
    *(os.path.realpath(sys.executable), "-I", "-S", "-c"),
    f"import sys; sys.path.append({os.path.dirname(__file__)!r}); import keeper; keeper.main()",
)


class LaunchFailed(Exception):
    """The keeper ended before it was ready. The message is what it, or its wrapper, wrote."""


async def launch(
    wrapper: Sequence[str], path: Path, env: dict[str, str], tracking: str, lifetime: float | None
) -> Future[None]:
    """Start a keeper that listens at `path`, and return a future of its end.

    A failure or cancellation kills the keeper and its wrapper before it is raised.
    """
    with contextlib.ExitStack() as undo:
        lifeline, child_end = socket.socketpair()
        undo.enter_context(lifeline).setblocking(False)
        with child_end, listen(path) as listener:
            number = listener.fileno()
            # Not awaited: it takes a millisecond, and cancellation must not lose the child.
            child = background.submit(
                _spawn([*wrapper, *KEEPER_ARGV], child_end, listener)
            ).result()
        undo.callback(child.wait)
        undo.callback(keeper.send_signal, -child.pid, signal.SIGKILL)
        await send_settings(lifeline, number, env, tracking, lifetime)
        undo.pop_all()
    return background.submit(_hold(lifeline, child))


async def send_settings(
    lifeline: socket.socket,
    listener: int,
    env: dict[str, str],
    tracking: str,
    lifetime: float | None,
) -> None:
    """Send a new keeper its settings, and wait until it is ready.

    `listener` is the file descriptor of the control socket in the keeper's process.
    """
    with contextlib.suppress(ConnectionError):
        settings = _frame((listener, env, tracking, lifetime))
        await asyncio.get_running_loop().sock_sendall(lifeline, settings)
    output = b""
    while keeper.READY not in output:
        await until_ready(lifeline.fileno())  # This always yields, so an overdue timeout is raised.
        if not (more := await receive(lifeline, 4096)):
            raise LaunchFailed(
                output.decode(errors="replace").strip() or "the keeper ended silently"
            )
        output += more


def listen(path: Path) -> socket.socket:
    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        _at_address(listener.bind, path)
        listener.listen(socket.SOMAXCONN)
        undo.pop_all()
    return listener


async def request(path: Path, *message: Any, files: Sequence[int] = ()) -> socket.socket:
    """Send a request, and return the connection. Raises ConnectionError if the keeper is gone."""
    connection = connect(path)
    try:
        frame = _frame(message)
        sent = socket.send_fds(connection, [frame], files) if files else 0
        if sent < len(frame):
            await asyncio.get_running_loop().sock_sendall(connection, frame[sent:])
    except BaseException:
        connection.close()
        raise
    return connection


def discard(path: Path, pipe: int) -> None:
    """Have the keeper empty a pipe from now on, so that its writers neither block nor die."""
    with contextlib.suppress(OSError), connect(path) as connection:
        socket.send_fds(connection, [_frame(("discard",))], [pipe])


def connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        _at_address(connection.connect, path)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError):
            raise ConnectionRefusedError(path) from None
        raise
    return connection


async def receive(connection: socket.socket, size: int = keeper.NUMBER_SIZE) -> bytes:
    """The next bytes from the keeper, or empty bytes once it is gone."""
    try:
        return await asyncio.get_running_loop().sock_recv(connection, size)
    except ConnectionError:
        return b""


async def receive_answer(connection: socket.socket) -> tuple[int, list[int]]:
    """The number in the next answer, and the open files that come with it.

    Raises ConnectionError if the keeper is gone, and OSError if the keeper reports an error.
    """
    await until_ready(connection.fileno())
    answer, files, _, _ = socket.recv_fds(connection, keeper.NUMBER_SIZE, 1)
    if not answer:
        raise ConnectionResetError
    if (number := keeper.unpack(answer)) < 0:
        raise OSError(-number, os.strerror(-number))
    for file in files:
        os.set_inheritable(file, False)
    return number, files


async def receive_socket(connection: socket.socket) -> socket.socket:
    _, files = await receive_answer(connection)
    if not files:  # The kernel drops a file that the receiver has no room for.
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return socket.socket(fileno=files[0])


def _frame(message: tuple[Any, ...]) -> bytes:
    body = marshal.dumps(message, 4)
    return keeper.pack(len(body)) + body


def _at_address(use: Callable[[str], None], path: Path) -> None:
    """Bind or connect, through a link if `path` is longer than a socket's address may be."""
    if len(os.fsencode(path)) <= MAX_SOCKET_PATH:
        use(str(path))
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        os.symlink(path.parent, f"{short}/to")
        use(f"{short}/to/{path.name}")


async def _spawn(
    argv: list[str], lifeline: socket.socket, listener: socket.socket
) -> subprocess.Popen[bytes]:
    # In a new session, the sandbox cannot use the terminal and does not get its Ctrl-C.
    return subprocess.Popen(
        argv,
        stdin=lifeline.fileno(),
        stdout=lifeline.fileno(),
        stderr=lifeline.fileno(),
        pass_fds=[listener.fileno()],
        env={},
        cwd="/",
        start_new_session=True,
    )


async def _hold(lifeline: socket.socket, child: subprocess.Popen[bytes]) -> None:
    with lifeline:
        while await receive(lifeline, 4096):
            pass
    while child.poll() is None:
        await asyncio.sleep(0.001)
