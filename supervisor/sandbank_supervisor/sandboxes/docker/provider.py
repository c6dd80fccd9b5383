"""Makes, finds and removes containers and volumes. Their labels are the only record of them."""

import asyncio
import builtins
import contextlib
import logging
import re
import shutil
import tempfile
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from aiodocker import Docker, DockerError
from aiodocker.volumes import DockerVolume

from ...disk import too_new
from .. import background, control, reaper
from ..errors import ProviderError, SandboxNotFound, UnsupportedOption
from ..host import DESTROY_TIMEOUT, ID_PATTERN, KeeperProvider, new_id
from ..options import Options, check_isolation, check_limits, why_not_mountable_at
from ..sandbox import Sandbox, State
from . import container, engine, launch
from .container import FORMAT, FORMAT_LABEL, HOME_LABEL, ID_LABEL, name_of
from .launch import NOT_FOUND
from .sandbox import DockerSandbox

DEFAULT_IMAGE = "python:3.13-slim"
IMAGE_NAME = re.compile(r"(?!.*\.\.)[A-Za-z0-9][\w.:/@-]*", re.ASCII)
VOLUME_NAME = re.compile(r"[A-Za-z0-9][\w.-]+", re.ASCII)
PROBE_TIMEOUT = 10

logger = logging.getLogger("sandbank.supervisor")


class DockerProvider(KeeperProvider):
    name = engine.NAME
    isolation = "agents see only their folder and their image; no network unless asked"
    capabilities = KeeperProvider.capabilities | {"sleep", "volumes", "snapshot"}
    honours = KeeperProvider.honours | {"image", "resources", "volumes"}

    def __init__(self, home: Path | None = None) -> None:
        super().__init__(home)
        self._ours = {"label": [f"{HOME_LABEL}={self._home}"]}

    def validate(self, options: Options) -> None:
        super().validate(options)
        check_isolation(options, self._home, self.name)
        check_limits(options, self.name)
        if options.image is not None and not IMAGE_NAME.fullmatch(options.image):
            raise UnsupportedOption(f"{options.image!r} is not a valid `image` name", self.name)
        for name, target in (options.volumes or {}).items():
            self._check_volume_name(name)
            if problem := why_not_mountable_at(Path(target)):
                raise UnsupportedOption(f"cannot mount the volume {name}: {problem}", self.name)

    async def why_unusable(self) -> str | None:
        try:
            found = await engine.find()
            async with asyncio.timeout(PROBE_TIMEOUT), found.client("ask the engine") as docker:
                await found.identity(docker)
        except ProviderError as error:
            return error.reason
        except TimeoutError:
            return f"the engine gave no answer in {PROBE_TIMEOUT} s. Restart it"
        return None

    async def try_out(self, image: str | None = None) -> str | None:
        """An engine that answers may still be unable to start a container, or to share a folder."""
        if not image:
            async with (await engine.find()).client("inspect the image") as docker:
                try:
                    await launch.inspect_image(docker, DEFAULT_IMAGE)
                except control.LaunchFailed:
                    return f"no container was tried: pull {DEFAULT_IMAGE}, or give --image"
        self._private_folder()
        with tempfile.TemporaryDirectory(prefix="trial-", dir=self._home) as workdir:
            sandbox = await self.create(image=image, workdir=workdir)
            try:
                await sandbox.write_file("written", "")
            finally:
                await sandbox.destroy()
            if not Path(workdir, "written").exists():
                raise ProviderError(
                    "a container's folder is not shared with this machine", self.name
                )
        return None

    async def fingerprint(self, options: Options) -> str:
        """The image's id, because a tag may since have been given to another image."""
        async with (await engine.find()).client("inspect the image") as docker:
            try:
                image = await launch.inspect_image(docker, options.image or DEFAULT_IMAGE)
            except control.LaunchFailed as error:
                raise ProviderError(str(error), self.name) from None
        return str(image["Id"])

    async def _create(self, options: Options) -> Sandbox:
        found, sandbox_id = await engine.find(), new_id()
        starting = None
        try:
            async with (
                self._starting(sandbox_id, options),
                found.client("start", sandbox_id) as docker,
            ):
                config, env = await self._prepare(found, docker, sandbox_id, options)
                address = {"DOCKER_HOST": engine.UNIX + found.socket}
                reaper.destroy_at_exit(self.name, self._home, sandbox_id, env=address)
                with control.listen(self._path(sandbox_id, "lifeline")) as lifeline:
                    starting = background.submit(launch.start(found, sandbox_id, config))
                    await background.result(starting)
                    started = docker.containers.container(name_of(sandbox_id))
                    await launch.connect_keeper(
                        started, lifeline, self._path(sandbox_id, "sock"), env, options.lifetime
                    )
                return await self._get(found, docker, sandbox_id)
        except BaseException:
            undoing = background.submit(self._undo(found, sandbox_id, starting))
            await asyncio.wait([asyncio.wrap_future(undoing)], timeout=DESTROY_TIMEOUT)
            raise

    async def _prepare(
        self, found: engine.Engine, docker: Docker, sandbox_id: str, options: Options
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The container's configuration, and the variables for its keeper."""
        image = options.image or DEFAULT_IMAGE
        env = container.variables(await launch.inspect_image(docker, image), options.env)
        for volume in options.volumes or ():
            await launch.check_volume(docker, volume)
        workdir = self._make_workdir(sandbox_id, options)
        (self._folder / container.EMPTY).mkdir(mode=0o700, exist_ok=True)
        lifeline, identity = self._path(sandbox_id, "lifeline"), await found.identity(docker)
        config = container.configuration(
            sandbox_id, options, image, identity, self._home, workdir, lifeline
        )
        return config, env

    async def _undo(
        self, found: engine.Engine, sandbox_id: str, starting: Future[None] | None
    ) -> None:
        """Remove a half-made container. Runs in the background, where nothing can cancel it.

        It first waits for the engine to answer the creation, since until then the engine reports
        the container as not found.
        """
        if starting:
            with contextlib.suppress(Exception):
                await background.result(starting)
            try:
                await self._remove(found, sandbox_id)
            except ProviderError as error:
                logger.warning("A container may be left; run `sandbank clean`: %s", error)
        shutil.rmtree(self._folder / sandbox_id, ignore_errors=True)

    async def get(self, sandbox_id: str) -> Sandbox:
        self._check_id(sandbox_id)
        found = await engine.find()
        async with found.client("inspect it", sandbox_id) as docker:
            return await self._get(found, docker, sandbox_id)

    async def _get(self, found: engine.Engine, docker: Docker, sandbox_id: str) -> Sandbox:
        try:
            details = await docker.containers.get(name_of(sandbox_id))
        except DockerError as error:
            if error.status != NOT_FOUND:
                raise
            raise SandboxNotFound(
                "the engine has no such container", self.name, sandbox_id
            ) from None
        labels = details["Config"]["Labels"] or {}
        if labels.get(HOME_LABEL) != str(self._home):
            raise SandboxNotFound("it belongs to another SANDBANK_HOME", self.name, sandbox_id)
        if why := too_new("it", int(labels[FORMAT_LABEL]), FORMAT):
            raise ProviderError(why, self.name, sandbox_id)
        path = self._path(sandbox_id, "sock")
        return DockerSandbox(self, sandbox_id, found, path, details["HostConfig"])

    async def list(
        self, state: State | None = None, limit: int | None = None
    ) -> builtins.list[Sandbox]:
        found, sandboxes = await engine.find(), []
        async with found.client("list containers") as docker:
            rows = await launch.list_containers(docker, self._ours)
            # Check the name, because a container that was run from a snapshot has the same labels.
            names = {name.lstrip("/") for row in rows for name in row["Names"]}
            ids = {row["Labels"].get(ID_LABEL, "") for row in rows}
            for sandbox_id in sorted(each for each in ids if name_of(each) in names):
                with contextlib.suppress(SandboxNotFound):
                    sandbox = await self._get(found, docker, sandbox_id)
                    if state is None or await sandbox.state() == state:
                        sandboxes.append(sandbox)
        return sandboxes[:limit]

    async def leftovers(self) -> builtins.list[Sandbox]:
        """Ended containers, and those that were asleep or half made when their supervisor died."""
        return [sandbox for sandbox in await self.list() if not self._is_held(sandbox.id)]

    def _is_held(self, sandbox_id: str) -> bool:
        try:
            control.connect(self._path(sandbox_id, "lifeline")).close()
        except OSError as error:
            return not isinstance(error, ConnectionError)
        return True

    async def destroy(self, sandbox_id: str) -> None:
        """A cancelled call still removes the container."""

        async def remove() -> None:
            await self._remove(await engine.find(), sandbox_id)

        if ID_PATTERN.fullmatch(sandbox_id):
            await background.result(background.submit(remove()))

    async def _remove(self, found: engine.Engine, sandbox_id: str) -> None:
        name = name_of(sandbox_id)
        # The files go first, so that `sandbank clean` finds the container if the rest fails.
        self._remove_files(sandbox_id, "lifeline", "sock", "asleep")
        async with found.client("destroy it", sandbox_id) as docker:
            try:
                async with asyncio.timeout(DESTROY_TIMEOUT):
                    if await launch.remove(docker, name):  # If not, the engine may still create it.
                        reaper.forget(sandbox_id)
            except TimeoutError:
                message = f"cannot destroy it: it is still there after {DESTROY_TIMEOUT} s"
                raise ProviderError(message, self.name, sandbox_id) from None

    async def create_volume(self, name: str) -> str:
        self._check_volume_name(name)
        if name not in await self.list_volumes():
            async with (await engine.find()).client(f"create the volume {name}") as docker:
                config = {"Name": name, "Labels": container.labels(self._home)}
                await docker.volumes.create(config)  # type: ignore[no-untyped-call]
            if name not in await self.list_volumes():
                raise ProviderError(
                    f"the volume {name} was not made by Sandbank: pick another name", self.name
                )
        return name

    async def list_volumes(self) -> builtins.list[str]:
        async with (await engine.find()).client("list volumes") as docker:
            listing = await docker.volumes.list(filters=self._ours)  # type: ignore[no-untyped-call]
        return sorted(volume["Name"] for volume in listing["Volumes"] or ())

    async def delete_volume(self, name: str) -> None:
        """Remove a volume that Sandbank created. The engine refuses if a sandbox is using it."""
        if name in await self.list_volumes():
            async with (await engine.find()).client(f"delete the volume {name}") as docker:
                await DockerVolume(docker, name).delete()  # type: ignore[no-untyped-call]

    def _check_volume_name(self, name: str) -> None:
        if not VOLUME_NAME.fullmatch(name):
            message = (
                f"a volume's name has two or more letters, digits, '_', '.' or '-', unlike {name!r}"
            )
            raise UnsupportedOption(message, self.name)
