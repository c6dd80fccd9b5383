"""A tree is written as a dict: bytes or text is a file, and a path that ends in `/` a folder."""

import os
import shutil
from pathlib import Path

import pytest

from sandbank_supervisor.workspace import Folder, Store, fork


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
