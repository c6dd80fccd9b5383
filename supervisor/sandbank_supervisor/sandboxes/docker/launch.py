"""Starting a container, up to where its keeper is ready, and removing it."""

import asyncio
import contextlib
import io
import json
import socket
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aiodocker import Docker, DockerError
from aiodocker.containers import DockerContainer

from ...waiting import until_ready
from .. import background, control
from . import boot
from .container import LIMITS, name_of
from .engine import Engine, Identity

NOT_FOUND, CONFLICT, ENGINE_ERROR = 404, 409, 500
LISTING_RETRIES = 10
NO_PYTHON = (
    "the image {} has no python3 on its PATH. Sandbank brings its client along, but needs "
    "Python 3.10 or later to run it: add that, or use an image such as python:3.13-slim"
)


async def inspect_image(docker: Docker, image: str) -> dict[str, Any]:
    try:
        return await docker.images.inspect(image)
    except DockerError as error:
        if error.status != NOT_FOUND:
            raise
    raise control.LaunchFailed(
        f"the engine has no image {image}, and Sandbank does not pull images. "
        f"Get it with `docker pull {image}` (or podman), or build it"
    )


async def check_volume(docker: Docker, name: str) -> None:
    """Fail for a missing volume. The engine would create it, which would hide a misspelt name."""
    try:
        await docker.volumes.get(name)  # type: ignore[no-untyped-call]
    except DockerError as error:
        if error.status != NOT_FOUND:
            raise
        message = f"there is no volume {name}. Make it with `docker volume create {name}`"
        raise control.LaunchFailed(message) from None


async def list_containers(docker: Docker, filters: Mapping[str, Any]) -> list[DockerContainer]:
    """Podman fails a listing during which a container is removed, so a failure is tried again."""
    for _ in range(LISTING_RETRIES):
        try:
            return await docker.containers.list(all=True, filters=json.dumps(filters))
        except DockerError as error:
            if error.status not in (NOT_FOUND, ENGINE_ERROR):
                raise
        await asyncio.sleep(0.05)
    return await docker.containers.list(all=True, filters=json.dumps(filters))


async def remove(docker: Docker, name: str) -> bool:
    """Remove a container and wait until it is gone. Returns whether it existed."""
    known, container = False, docker.containers.container(name)
    with contextlib.suppress(DockerError):
        await container.unpause()  # Podman waits 5 s for a frozen container to die.
    while True:
        try:
            await container.delete(force=True, v=True)
        except DockerError as error:
            if error.status == NOT_FOUND:
                return known
            if error.status not in (CONFLICT, ENGINE_ERROR):  # It is starting or ending just now.
                raise
            await asyncio.sleep(0.05)
        known = True


async def start(engine: Engine, sandbox_id: str, config: dict[str, Any]) -> None:
    """Uses its own connection, so that it gets the engine's answer if its caller is cancelled."""
    async with engine.client("start", sandbox_id) as docker:
        container = await docker.containers.create(config, name=name_of(sandbox_id))
        granted = (await container.show())["HostConfig"]
        for resource, (field, _) in LIMITS.items():
            # Docker drops a limit that the kernel cannot keep, with no more than a warning.
            if field in config["HostConfig"] and not granted.get(field):
                raise control.LaunchFailed(f"the engine cannot limit {resource} on this machine")
        await _add_user(container, await engine.identity(docker))
        try:
            await container.start()
        except DockerError as error:
            if "python3" in error.message and "not found" in error.message:
                raise control.LaunchFailed(NO_PYTHON.format(config["Image"])) from error
            raise


async def _add_user(container: DockerContainer, user: Identity) -> None:
    """Add the user to /etc/passwd, because git, ssh and `getpass.getuser()` need a name."""
    entries = b""
    try:
        with await container.get_archive("/etc/passwd") as archive:
            member = archive.getmembers()[0]
            if not (member.isfile() and (file := archive.extractfile(member))):
                return  # A link leads to a file that the image manages in its own way.
            entries = file.read()
    except DockerError as error:
        if error.status != NOT_FOUND:
            raise
    if any(line.split(b":")[2:3] == [b"%d" % user.uid] for line in entries.splitlines()):
        return
    added = f"sandbank:x:{user.uid}:{user.gid}::{boot.HOME}:/bin/sh\n".encode()
    content = b"\n".join([*entries.splitlines(), added])
    member, packed = tarfile.TarInfo("etc/passwd"), io.BytesIO()
    member.size = len(content)
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
        end = packed.tell() + 2 * tarfile.BLOCKSIZE
    # Podman stops reading at the two blocks that end an archive, and may fail on further padding.
    packed.truncate(end)
    await container.put_archive("/", packed.getvalue())  # type: ignore[no-untyped-call]


async def connect_keeper(
    container: DockerContainer,
    server: socket.socket,
    control_path: Path,
    env: dict[str, str],
    lifetime: float | None,
) -> None:
    """Accept the container's connection, send its keeper the settings, and keep it open."""
    with contextlib.ExitStack() as undo:
        lifeline = undo.enter_context(await _accept(container, server))
        with control.listen(control_path) as listener:
            socket.send_fds(lifeline, [b"\0"], [listener.fileno()])
        await control.send_settings(lifeline, boot.LISTENER, env, "namespace", lifetime)
        undo.pop_all()
    background.submit(_keep_open(lifeline, server.dup()))


async def _accept(container: DockerContainer, server: socket.socket) -> socket.socket:
    server.setblocking(False)
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await until_ready(server.fileno())
            lifeline = server.accept()[0]
            lifeline.setblocking(False)
            return lifeline
        details = await container.show()
        if not details["State"]["Running"]:
            said = "".join(await container.log(stdout=True, stderr=True)).strip()[-2000:]
            reason = said or f"it ended with exit status {details['State']['ExitCode']}"
            raise control.LaunchFailed(f"the image {details['Config']['Image']}: {reason}")


async def _keep_open(lifeline: socket.socket, server: socket.socket) -> None:
    """`server` keeps listening, which tells other processes that the container has a live owner."""
    with lifeline, server:
        while await control.receive(lifeline):
            pass
