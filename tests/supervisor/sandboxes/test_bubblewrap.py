"""What a bubblewrap sandbox can and cannot see."""

import shutil
import site
import sys
import venv
from contextlib import suppress
from pathlib import Path

import pytest

from sandbank_supervisor.sandboxes import Mount, Overlay, UnsupportedOption
from sandbank_supervisor.sandboxes.python import CLIENT
from support.waiting import eventually

pytestmark = pytest.mark.parametrize("provider", ["bubblewrap"], indirect=True)


def open_mount_namespaces():
    targets = set()
    for file in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # The file has just been closed.
            targets.add(str(file.readlink()))
    return {target for target in targets if target.startswith("mnt:")}


async def test_it_sees_nothing_of_the_user_or_of_other_agents(
    provider, home, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "diary").write_text("private")
    other = await provider.create()
    await other.exec("touch file /tmp/file ~/file")
    sandbox = await provider.create()
    for path in (tmp_path / "diary", home, __file__, "/etc/shadow", "file", "/tmp/file", "~/file"):
        assert (await sandbox.exec(f"test -e {path}")).exit_code == 1, path


async def test_it_has_no_powers_and_no_files_of_its_keeper(sandbox):
    assert "0000000000000000" in (await sandbox.exec("grep CapEff /proc/self/status")).stdout
    python = Path(sys.executable).parent, site.getsitepackages()[0]
    for folder in ("/", "/usr", "/run/sandbank/bin", *python):
        assert (await sandbox.exec(f"test -w {folder}")).exit_code == 1, folder
    assert (await sandbox.exec("ls /proc/self/fd")).stdout.split() == ["0", "1", "2", "3"]
    assert (await sandbox.exec("readlink /proc/1/fd/0")).exit_code == 1


async def test_mounts_are_read_only_and_hide_sandbanks_home(provider, home, tmp_path):
    (tmp_path / "data").write_text("shown")
    sandbox = await provider.create(mounts=[Mount(tmp_path), Mount(tmp_path / "data", "/in/data")])
    assert (await sandbox.exec(f"cat {tmp_path}/data /in/data")).stdout == "shownshown"
    assert "Read-only" in (await sandbox.exec(f"touch {tmp_path}/new")).stderr
    assert await sandbox.read_dir(str(home)) == []


async def test_a_mounted_program_is_found_as_on_the_host(provider, tmp_path, monkeypatch):
    for name in ("toolchain/bin/build", "bin/single", "bin/unmounted"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/toolchain/bin:{tmp_path}/bin", prepend=":")
    mounts = [Mount(tmp_path / "toolchain"), Mount(tmp_path / "bin/single")]
    done = await (await provider.create(mounts=mounts)).exec("build; single; unmounted")
    assert done.stdout.split() == ["toolchain/bin/build", "bin/single"]


async def test_a_bad_mount_says_why(provider, home, tmp_path):
    home.mkdir()
    for mount, reason in [
        (Mount(tmp_path / "absent"), "does not exist"),
        (Mount(home), "other sandboxes"),
        (Mount(tmp_path, "data"), "not an absolute path"),
        (Mount(tmp_path, "/sandbox/data"), "another target"),
        (Mount(tmp_path, "/"), "another target"),
    ]:
        with pytest.raises(UnsupportedOption, match=reason):
            await provider.create(mounts=[mount])


async def test_an_overlay_is_writable_and_leaves_its_source_alone(provider, workdir, tmp_path):
    assert await provider.can_overlay()
    of_other_tests = open_mount_namespaces()
    for folder in (source := tmp_path / "source", tmp_path / "changes", workdir / "packages"):
        folder.mkdir()
    (source / "file").write_text("shared ")
    overlay = Overlay(source, "packages", tmp_path / "changes")
    for expected in ("shared own\n", "shared own\nown\n"):
        sandbox = await provider.create(workdir=workdir, overlays=[overlay])
        assert (await sandbox.exec("cd packages; echo own >> file; cat file")).stdout == expected
        await sandbox.destroy()
    assert (source / "file").read_text() == "shared "

    # The provider keeps the mounts for a moment, by an open file of their namespace.
    await eventually(lambda: open_mount_namespaces() <= of_other_tests)

    (workdir / "link").symlink_to(source)
    for target in ("link", "absent", "..", str(source)):
        with pytest.raises(UnsupportedOption, match="needs a folder in `workdir`"):
            await provider.create(workdir=workdir, overlays=[Overlay(source, target, tmp_path)])


async def test_an_editable_install_shows_its_code_and_not_its_project(elsewhere, tmp_path):
    project = tmp_path / "project"
    code = ["app/__init__.py", "app/table.csv", "single.py", "space/part.py"]
    for name in [*code, ".env", "app/.env", "keys/key.pem", "notes.txt"]:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("'code'" if name in code else "private")
    venv.create(project / ".venv", symlinks=True)
    [packages] = project.glob(".venv/lib/*/site-packages")
    (packages / "project.pth").write_text(f"{project}\n")
    line = (
        "python3 -c 'import app, single, space.part, sandbank_agent.blocking as client; "
        "open(client.__cached__)' 2>&1; "
        f"cat {project}/app/table.csv; grep -rs private {project}"
    )
    uncompiled = tmp_path / "client"  # for which the sandbox must still find bytecode
    shutil.copytree(CLIENT, uncompiled / CLIENT.name, ignore=shutil.ignore_patterns("*.pyc"))
    ours = ":".join(path for path in [str(uncompiled), *sys.path] if Path(path).is_absolute())
    supervisor = await elsewhere(
        f"print((await (await provider.create()).exec({line!r})).stdout)",
        python=project / ".venv/bin/python",
        env={"PYTHONPATH": ours, "PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert await supervisor.stdout.read() == b"'code'\n"
