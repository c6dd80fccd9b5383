"""`sandbank logs`."""

import codecs
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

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
        self._paths = (Path(f"{path}.1"), path)
        self._offsets: dict[int, int] = {}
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
        offsets: dict[int, int] = {}
        for path in self._paths:
            with suppress(FileNotFoundError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                offset = offsets.get(status.st_ino) or self._offsets.get(status.st_ino, 0)
                file.seek(offset if offset <= status.st_size else 0)  # An inode may be reused.
                while chunk := file.read(_CHUNK):
                    yield chunk
                offsets[status.st_ino] = file.tell()
        self._offsets = offsets
