"""A tree is written as a dict: bytes or text is a file, and a path that ends in `/` a folder."""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sandbank_supervisor.workspace import Folder, open_workspace
from sandbank_supervisor.workspace.store.objects import Store
from sandbank_supervisor.workspace.sync import remote_script
from sandbank_supervisor.workspace.sync.forks import fork
from support.postgres import PostgresProcess


class Dir(Folder):
    def write(self, files):
        """A `Path` makes a link, and `None` deletes."""
        self.path.mkdir(exist_ok=True)
        for name, content in files.items():
            path = self.path / name
            if content is None and path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif content is None:
                path.unlink()
            elif name.endswith("/"):
                path.mkdir(parents=True, exist_ok=True)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):
                    path.symlink_to(content)
                else:
                    path.write_bytes(os.fsencode(content))
        return self

    def read(self):
        """Files, links and empty folders."""
        found = {}
        for path in self.path.rglob("*"):
            name = str(path.relative_to(self.path))
            if path.is_symlink():
                found[name] = path.readlink()
            elif path.is_file():
                found[name] = os.fsdecode(path.read_bytes())
            elif path.is_dir() and not any(path.iterdir()):
                found[name + "/"] = ""
        return found


class Far:
    def __init__(self, folder):
        self.folder = folder
        self.bytes = 0
        self.answers = {}

    async def __call__(self, arguments, source, sink):
        question = source.read() if source else b""
        argv = [sys.executable, "-I", "-S", remote_script.__file__, *arguments]
        answer = self.answers.get(arguments[0]) or subprocess.check_output(
            argv, input=question, cwd=self.folder
        )
        self.bytes += len(question) + len(answer)
        sink(answer)


@pytest.fixture
def far(tmp_path):
    (tmp_path / "far").mkdir()
    return Far(tmp_path / "far")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def folder(tmp_path):
    return lambda name, **options: Dir(tmp_path / name, **options)


@pytest.fixture
def parent(folder):
    return folder("parent").write({})


@pytest.fixture
def branch(store, parent, folder):
    return lambda name="child": fork(store, parent, folder(name))


@pytest.fixture(scope="session")
def postgres():
    with PostgresProcess() as server:
        yield server


@pytest.fixture(params=["embedded", "postgres"])
def url(request):
    return request.getfixturevalue("postgres").url() if request.param == "postgres" else ""


@pytest.fixture
def name():
    return f"w{secrets.token_hex(6)}"


@pytest.fixture
async def connect(url, name, tmp_path):
    """Opens the workspace once more. In PostgreSQL that is as another machine, with no cache."""
    opened = []

    async def connect():
        home = tmp_path / (f"machine{len(opened)}" if url else "home")
        opened.append(await open_workspace(name, url=url, home=home))
        return opened[-1]

    yield connect
    for workspace in opened:
        await workspace.close()


@pytest.fixture
async def ws(connect):
    return await connect()
