"""`sandbank logs`."""

import codecs
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from ...errors import SupervisorError
from ..terminal import ascii_json, escaped
from .common import AsJson, Follow, OptionalSession, Relay, found, rest

_REST = 0.2
_CHUNK = 1 << 16
"""Bytes that are read at once. A line longer than this is printed in parts."""


def logs(
    session: OptionalSession = None,
    agent: Annotated[
        str | None,
        typer.Argument(metavar="AGENT", help="Print only this agent's output.", show_default="all"),
    ] = None,
    follow: Follow = False,
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """Print what a run's agents wrote to standard output and error.

    If you give only an agent's name, the newest run that has that agent is used. Logs are
    available only on the machine that ran the team.
    """
    from ...runs import LOG, agent_folder, list_runs

    if session and agent is None and relay is None:
        runs = sorted(list_runs(), key=lambda run: run.live)
        having = [run for run in runs if agent_folder(run.folder, session).is_dir()]
        if having and not any(run.id.startswith(session) for run in runs):
            session, agent = having[-1].id, session
    with found(session, relay) as place:
        run = place.run or next((run for run in list_runs() if run.id == place.id), None)
        if run is None:
            raise SupervisorError(
                f"Session {place.id} is not a run on this machine, and a relay keeps no logs. "
                "Use this command on the machine that ran the team, or see the session's events "
                "with `sandbank tail`."
            )
        only = None if agent is None else agent_folder(run.folder, agent)
        if only and not only.is_dir():
            known = ", ".join(sorted(map(_name, run.folder.glob("agents/*")))) or "none"
            raise SupervisorError(f"There is no agent {agent!r}. The run's agents are: {known}")
        readers: dict[Path, _Reader] = {}
        while True:
            is_last = not (follow and run.live)
            for folder in [only] if only else sorted(run.folder.glob("agents/*")):
                name = None  # A new folder gets the agent's state before it gets any output.
                for line in readers.setdefault(folder, _Reader(folder / LOG)).lines(is_last):
                    name = name or agent or _name(folder)
                    if as_json:
                        print(ascii_json({"agent": name, "line": line}))
                    else:
                        print(escaped(line if only else f"{name} | {line}"))
            if is_last:
                return
            rest(_REST)


def _name(folder: Path) -> str:
    """Returns the name of the agent with this folder, or the folder's name if its state is lost."""
    from ...state import state_file

    with suppress(SupervisorError):
        if file := state_file(folder):
            return file.state.name
    return folder.name


class _Reader:
    """Reads a log from its start, and follows it when it is renamed to `NAME.1`."""

    def __init__(self, path: Path) -> None:
        self._path, self._older = path, Path(f"{path}.1")
        self._inode = self._offset = 0  # The file in which reading has stopped, and where.
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._unfinished = ""

    def lines(self, is_last: bool) -> Iterator[str]:
        for chunk in self._chunks():
            *whole, self._unfinished = (self._unfinished + self._decode(chunk)).split("\n")
            yield from (line.removesuffix("\r") for line in whole)
            if len(self._unfinished) > _CHUNK:
                yield self._unfinished
                self._unfinished = ""
        if is_last and (end := self._unfinished + self._decode(b"", True)):
            yield end

    def _chunks(self) -> Iterator[bytes]:
        with self._opened() as files:
            for index, file in enumerate(files):
                status = os.fstat(file.fileno())
                # The size tells a new file apart from a deleted one whose inode it has been given.
                if status.st_ino == self._inode and status.st_size >= self._offset:
                    file.seek(self._offset)
                    files = files[index:]
                    break
            for file in files:
                while chunk := file.read(_CHUNK):
                    yield chunk
                self._inode, self._offset = os.fstat(file.fileno()).st_ino, file.tell()

    @contextmanager
    def _opened(self) -> Iterator[list[BinaryIO]]:
        """Opens the log's files, oldest first. Starts again if the log rotates meanwhile."""
        while True:
            with ExitStack() as stack:
                older, files = _inode_of(self._older), list[BinaryIO]()
                for path in (self._older, self._path):
                    with suppress(FileNotFoundError):
                        files.append(stack.enter_context(path.open("rb")))
                if _inode_of(self._older) == older:
                    yield files
                    return


def _inode_of(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_ino
    return None
