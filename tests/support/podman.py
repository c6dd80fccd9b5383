"""A real Podman engine, whose socket and storage are in a temporary folder."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from pathlib import Path

import aiohttp
from aiohttp import web

from .programs import require

IMAGE = "localhost/sandbank-test:latest"
PROGRAMS = [
    "sh",
    "cat",
    "chmod",
    "env",
    "find",
    "grep",
    "gzip",
    "head",
    "id",
    "ln",
    "ls",
    "mkdir",
    "readlink",
    "sleep",
    "tail",
    "tar",
    "touch",
    "true",
    "yes",
]
UNUSED = re.compile(
    r"site-packages|dist-packages|tests?|config-.*|idlelib|tkinter|turtledemo|ensurepip|lib2to3|"
    r"distutils|pydoc_data|unittest|.*\.opt-\d\.pyc|"
    r"(_test|_tkinter|_curses|_codecs_|_dbm|_gdbm|_sqlite|_decimal|nis\.|readline\.|xx).*"
)
CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
log_driver = "k8s-file"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
events_logfile_path = "{folder}/events"
lock_type = "file"
tmp_dir = "{folder}/tmp"
[network]
network_config_dir = "{folder}/networks"
"""
STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = "{folder}/storage"
runroot = "{folder}/run"
rootless_storage_path = "{folder}/storage"
"""


class Podman:
    """`host` is the value for DOCKER_HOST. Nothing is pulled: `add_image` packs local files."""

    def __enter__(self):
        if not os.path.exists("/usr/sbin/runc"):  # Only root has that on PATH.
            require("runc")
        self._program = require("podman")
        self.folder = Path(tempfile.mkdtemp(prefix="podman-", dir="/tmp"))  # Sockets need it short.
        self._socket = str(self.folder / "api.sock")
        self.host = f"unix://{self._socket}"
        self._env = dict(os.environ)
        for variable, text in (
            ("CONTAINERS_CONF", CONTAINERS_CONF),
            ("CONTAINERS_STORAGE_CONF", STORAGE_CONF),
            ("CONTAINERS_REGISTRIES_CONF", ""),
        ):
            self._env[variable] = str(self.folder / variable)
            (self.folder / variable).write_text(text.format(folder=self.folder))
        self._service = subprocess.Popen(
            [self._program, "system", "service", "--time=600", self.host],
            env=self._env,
            cwd=self.folder,  # Where conmon drops a file when memory runs out.
        )
        try:
            deadline = time.monotonic() + 60
            while not os.path.exists(self._socket):
                assert self._service.poll() is None, "podman's service ended"
                assert time.monotonic() < deadline, "podman's service did not start"
                time.sleep(0.02)
        except BaseException:
            self._service.kill()
            shutil.rmtree(self.folder, ignore_errors=True)
            raise
        return self

    def __exit__(self, *_):
        try:
            self("rm", "--all", "--force", "--time=0")
        finally:
            self._service.terminate()
            self._service.wait()
            if os.path.ismount(overlay := self.folder / "storage" / "overlay"):
                subprocess.run(["umount", overlay], check=False)
            shutil.rmtree(self.folder, ignore_errors=True)

    def __call__(self, *arguments):
        return subprocess.check_output([self._program, *arguments], env=self._env, text=True)

    def get(self, path):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(self._socket)
            connection.request("GET", path)
            return json.load(connection.getresponse())

    def containers(self, home):
        """The names of those that belong to one SANDBANK_HOME."""
        for _ in range(20):  # Podman fails a listing during which a container is removed.
            if isinstance(rows := self.get("/containers/json?all=true"), list):
                break
        assert isinstance(rows, list), rows
        return {row["Names"][0][1:] for row in rows if row["Labels"]["sandbank.home"] == str(home)}

    def add_image(self, name, programs=PROGRAMS, python=True):
        """This machine's `programs`, and its Python without any installed package."""
        files = {f"/bin/{program}": shutil.which(program) for program in programs}
        if python:
            interpreter = os.path.realpath(sys.executable)
            files[interpreter] = interpreter
            for folder, folders, names in os.walk(os.path.realpath(sysconfig.get_path("stdlib"))):
                folders[:] = [each for each in folders if not UNUSED.fullmatch(each)]
                paths = (f"{folder}/{each}" for each in names if not UNUSED.fullmatch(each))
                files |= {path: path for path in paths if os.path.exists(path)}
        binaries = [path for path in files.values() if path.endswith(".so") or "/bin/" in path]
        needed = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
        files |= {os.path.normpath(path): path for path in re.findall(r"(/\S+) \(0x", needed)}
        archive = self.folder / "image.tar"
        with tarfile.open(archive, "w", dereference=True, format=tarfile.GNU_FORMAT) as tar:
            tar.addfile(_entry("tmp", type=tarfile.DIRTYPE, mode=0o1777))
            for inside, path in files.items():
                tar.add(path, inside)
            if python:
                tar.addfile(_entry("sbin/python3", type=tarfile.SYMTYPE, linkname=interpreter))
        self("import", "--quiet", "--change", "ENV FROM_IMAGE=yes", str(archive), name)
        archive.unlink()


class SlowToCreate:
    """A way to `podman` that holds back a creation until `go_on` is set, as a busy engine does.

    The request goes through even if its caller has hung up by then.
    """

    def __init__(self, podman):
        self._podman = podman
        self.asked, self.go_on, self.answered = (asyncio.Event() for _ in range(3))

    async def __aenter__(self):
        path = self._podman.folder / "slow.sock"
        self.host, self._server = (
            f"unix://{path}",
            await asyncio.start_unix_server(self._pass, path),
        )
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _pass(self, reader, writer):
        far_reader, far_writer = await asyncio.open_unix_connection(self._podman._socket)

        async def answer():
            while data := await far_reader.read(1 << 16):
                if data.startswith(b"HTTP/1.1 201"):
                    self.answered.set()
                writer.write(data)

        answering = asyncio.create_task(answer())
        with contextlib.closing(writer), contextlib.closing(far_writer):
            while data := await reader.read(1 << 16):
                if b"/containers/create" in data:
                    self.asked.set()
                    await self.go_on.wait()
                far_writer.write(data)
            if self.go_on.is_set():
                await self.answered.wait()
            answering.cancel()


class OddEngine:
    """A way to `podman` that acts like Docker from snap with `userns-remap` turned on.

    The snap's AppArmor profile lets nothing start that asks for no-new-privileges. With remapped
    ids, a container can use the user's folders and sockets only if it opts out of the mapping.
    """

    def __init__(self, podman):
        self._podman = podman
        self.starts_nothing = False

    async def __aenter__(self):
        path = str(self._podman.folder / "odd.sock")
        self.host, self._runner = f"unix://{path}", web.ServerRunner(web.Server(self._handle))
        await self._runner.setup()
        await web.UnixSite(self._runner, path).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle(self, request):
        body = await request.read()
        if request.path.endswith("/containers/create"):
            asked = json.loads(body)["HostConfig"]
            if self.starts_nothing or "no-new-privileges" in asked["SecurityOpt"]:
                return web.json_response({"message": "exec: operation not permitted"}, status=500)
            if asked.get("UsernsMode") != "host":
                return web.json_response({"message": "permission denied"}, status=500)
        connector = aiohttp.UnixConnector(self._podman._socket)
        async with (
            aiohttp.ClientSession("http://podman", connector=connector) as client,
            client.request(request.method, request.rel_url, data=body or None) as answer,
        ):
            content = await answer.read()
        if request.path.endswith("/info"):
            content = json.dumps({**json.loads(content), "SecurityOptions": ["name=userns"]})
        kind = answer.content_type if content else None
        return web.Response(body=content, status=answer.status, content_type=kind)


def _entry(name, **fields):
    entry = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry
