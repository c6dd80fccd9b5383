"""`sandbank shell` and `sandbank port`: two ways into the sandbox of an agent that is running."""

import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import SupervisorError
from .terminal import complain, escaped
from .watch.common import READER_HAS_GONE, SessionId, found

if TYPE_CHECKING:
    from asyncio import StreamReader

    from ..sandboxes import Process, Sandbox

CHUNK = 1 << 16
CHECK_EVERY, CHECK_CLOUD_EVERY = 0.5, 15.0
"""Seconds between checks of a sandbox's state. In a cloud, each check lists all sandboxes."""

AgentName = Annotated[str, typer.Argument(metavar="AGENT", help="The agent's name.")]


def shell(
    session: SessionId,
    agent: AgentName,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="COMMAND", help="A program and its arguments, given after --."),
    ] = None,
) -> None:
    """Open a terminal in an agent's sandbox, or run a command there.

    With COMMAND, exits with the command's status.
    """
    import asyncio

    from ..sandboxes.sandbox import SHELL

    async def run(run_folder: Path) -> int:
        # Once the loop handles one signal, every signal wakes it. Otherwise it would miss a
        # Ctrl-C that arrives just before it waits.
        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, lambda: None)
        async with _sandbox_of(agent, run_folder) as sandbox:
            is_interactive = os.isatty(0) and os.isatty(1)
            if is_interactive and "terminal" in sandbox.provider.capabilities:
                return await _run_on_terminal(sandbox, command or list(SHELL))
            if is_interactive and not command:
                raise SupervisorError(
                    f"the provider {sandbox.provider.name} cannot open a terminal. "
                    f"Give a command instead: sandbank shell {session} {agent} -- ls"
                )
            return await _run_on_pipes(sandbox, command or ["/bin/sh"])

    status = READER_HAS_GONE
    with _live_run(session) as run_folder:
        status = asyncio.run(run(run_folder))
    raise typer.Exit(status)


def port(
    session: SessionId,
    agent: AgentName,
    number: Annotated[
        int, typer.Argument(metavar="PORT", min=1, max=65535, help="The port in the sandbox.")
    ],
) -> None:
    """Print a URL that reaches a server in an agent's sandbox.

    The URL works until you press Ctrl-C.
    """
    import asyncio

    async def run(run_folder: Path) -> None:
        async with _sandbox_of(agent, run_folder) as sandbox:
            print(escaped(await sandbox.expose_port(number)), flush=True)
            complain(f"This URL reaches port {number} of {agent}. Press Ctrl-C to stop.")
            is_here = "port.forward" in sandbox.provider.capabilities
            while await sandbox.state() != "terminated":
                await asyncio.sleep(CHECK_EVERY if is_here else CHECK_CLOUD_EVERY)
            complain(f"The sandbox of {agent} has ended.")

    with _live_run(session) as run_folder:
        asyncio.run(run(run_folder))


@contextlib.contextmanager
def _live_run(session: str) -> Iterator[Path]:
    """The folder of a run that is live on this machine."""
    with found(session, relay=None) as place:
        if not (run := place.run):
            raise SupervisorError(f"session {place.id} is not a run on this machine")
        if not run.live:
            raise SupervisorError(
                f"run {run.id} has ended, and its sandboxes with it. "
                f"The agents' files are in {run.folder / 'agents'}"
            )
        yield run.folder


@contextlib.asynccontextmanager
async def _sandbox_of(agent: str, run_folder: Path) -> AsyncIterator["Sandbox"]:
    from ..sandboxes import SandboxError, provider_named
    from ..state import state_files

    states = {name: file.state for name, file in state_files(run_folder).items()}
    if not ((state := states.get(agent)) and state.sandbox):
        problem = f"agent {agent!r} has no sandbox now" if state else f"there is no agent {agent!r}"
        others = ", ".join(name for name, other in states.items() if other.sandbox) or "none"
        raise SupervisorError(f"{problem}. These agents have a sandbox: {others}")
    provider_name, sandbox_id = state.sandbox
    try:
        async with contextlib.AsyncExitStack() as stack:
            provider = provider_named(provider_name)
            stack.push_async_callback(provider.close)
            sandbox = await provider.get(sandbox_id)
            sandbox.variables |= state.sandbox_variables
            yield sandbox
    except SandboxError as error:
        raise SupervisorError(str(error)) from error


async def _run_on_terminal(sandbox: "Sandbox", argv: list[str]) -> int:
    """The sandbox gets its own terminal, because it could type commands into the user's."""
    import asyncio
    import termios
    import tty

    def size() -> dict[str, int]:
        columns, rows = os.get_terminal_size(1)
        return {"columns": columns or 80, "rows": rows or 24}

    env = {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}
    terminal = await sandbox.terminal(argv, env=env, cwd=None, **size())
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGWINCH, lambda: terminal.resize(**size())
    )
    settings = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        return await _attach(terminal, has_input=True)
    finally:
        with contextlib.suppress(termios.error):  # The user's terminal may have been closed.
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


async def _run_on_pipes(sandbox: "Sandbox", argv: list[str]) -> int:
    """Without `exec.stream`, all input is read first, so it cannot come from a keyboard."""
    if "exec.stream" in sandbox.provider.capabilities:
        return await _attach(await sandbox.start(argv, stdin=True), has_input=True)
    async with sandbox.batch(argv, {}, has_input=True) as process:
        return await _attach(process, has_input=not os.isatty(0))


async def _attach(process: "Process", has_input: bool) -> int:
    """Join the process to this command's own streams, and return its exit status."""
    import asyncio

    from ..waiting import cancel_and_wait

    async def feed() -> None:
        with contextlib.suppress(OSError):
            while has_input and (data := await _read_input()):
                await process.write(data)
        process.close_stdin()

    async def show(stream: "StreamReader", is_error: bool) -> None:
        file = (sys.stderr if is_error else sys.stdout).buffer
        while data := await stream.read(CHUNK):
            file.write(data)
            file.flush()

    feeding = asyncio.create_task(feed())
    try:
        await asyncio.gather(show(process.stdout, False), show(process.stderr, True))
        status = await process.wait()
    except BaseException:
        await process.kill()
        raise
    finally:
        await cancel_and_wait(feeding)
    if status.cause:
        complain(f"The command ended with {status}")
    return status.shell_code


async def _read_input() -> bytes:
    """Standard input stays blocking, because the user's shell shares that setting."""
    from ..waiting import until_ready

    with contextlib.suppress(PermissionError):  # A file cannot be watched, and is always ready.
        await until_ready(0)
    return os.read(0, CHUNK)
