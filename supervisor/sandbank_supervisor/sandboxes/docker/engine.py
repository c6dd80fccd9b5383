"""Finding the engine, and talking to it from any event loop."""

import contextlib
import functools
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import aiohttp
from aiodocker import Docker, DockerError

from ..errors import ProviderError

NAME = "docker"
UNIX = "unix://"
NO_CONNECTION = 900  # aiodocker's own status.
REMEDY = (
    "Start Docker, or Podman's service (systemctl --user start podman.socket), and check that you "
    "may use its socket. DOCKER_HOST=unix:///PATH names another one"
)


class Identity(NamedTuple):
    """The ids that a container must run as, so that its files belong to this process's user."""

    uid: int
    gid: int
    is_remapped: bool
    """Whether the engine has `userns-remap`, and so shifts the ids unless it is told not to."""


class Engine:
    def __init__(self, socket: str) -> None:
        self.socket = socket
        self._version = "auto"
        self._identity: Identity | None = None

    @contextlib.asynccontextmanager
    async def client(self, action: str, sandbox_id: str | None = None) -> AsyncIterator[Docker]:
        """Connect to the engine. Its errors, if the caller lets them pass, become ProviderError."""
        try:
            async with Docker(UNIX + self.socket, api_version=self._version) as docker:
                yield docker
                self._version = docker.api_version
        except (DockerError, aiohttp.ClientError) as error:
            if not isinstance(error, DockerError):
                reason = f"cannot {action}: the engine broke off its answer ({error})"
            elif error.status == NO_CONNECTION:
                cause = getattr(error.__context__, "strerror", None) or error.__context__
                reason = f"no engine answers at {self.socket} ({cause}). {REMEDY}"
            else:
                reason = f"cannot {action}: {error.message.strip()}"
            raise ProviderError(reason, NAME, sandbox_id) from error

    async def identity(self, docker: Docker) -> Identity:
        if self._identity is None:
            features = (await docker.system.info())["SecurityOptions"] or ()
            if "name=rootless" in features:
                self._identity = Identity(0, 0, is_remapped=False)
            else:
                self._identity = Identity(os.getuid(), os.getgid(), "name=userns" in features)
        return self._identity


_engine_at = functools.cache(Engine)


async def find() -> Engine:
    """The engine of DOCKER_HOST, or else of Docker's context or socket, or else Podman's."""
    if sys.platform != "linux":
        raise ProviderError(
            "this provider needs Linux, and cannot use an engine in a virtual machine", NAME
        )
    address = os.environ.get("DOCKER_HOST") or await _dockers_own() or _podmans_own()
    if not address.startswith(UNIX):
        raise ProviderError(
            "the engine must be on this machine, since containers share folders with it. "
            "Set DOCKER_HOST=unix:///PATH",
            NAME,
        )
    return _engine_at(os.path.abspath(address.removeprefix(UNIX)))


async def _dockers_own() -> str | None:
    try:
        async with Docker() as docker:
            connector = docker.connector
    except AssertionError:  # How aiodocker says that it found none.
        return None
    except (DockerError, ValueError, ImportError) as error:
        message = f"cannot use Docker's current context ({error}). Set DOCKER_HOST=unix:///PATH"
        raise ProviderError(message, NAME) from error
    return UNIX + connector.path if isinstance(connector, aiohttp.UnixConnector) else "tcp://"


def _podmans_own() -> str:
    folder = os.environ.get("XDG_RUNTIME_DIR", "/run") if os.getuid() else "/run"
    if (socket := Path(folder, "podman", "podman.sock")).is_socket():
        return f"{UNIX}{socket}"
    raise ProviderError(f"found no socket of Docker or Podman. {REMEDY}", NAME)
