"""What only one backend does."""

import asyncio
import os
import subprocess
import traceback

import pytest

from sandbank_supervisor.workspace import NotFound, Unsupported, WorkspaceError, open_workspace
from sandbank_supervisor.workspace.workspace import list_workspaces
from support.postgres import PASSWORD, execute
from support.relay import free_port

in_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)
embedded = pytest.mark.parametrize("url", ["embedded"], indirect=True)


@embedded
async def test_plain_git_reads_the_history_and_its_gc_does_no_harm(ws, connect):
    def git(*arguments):
        return subprocess.check_output(["git", "-C", ws.store.path, *arguments], text=True)

    await ws.write("/files/a", "text")
    await ws.checkpoint("fertig ✓")
    assert git("log", "--format=%s") == "3 checkpoint: fertig ✓\n2 write\n1 create\n"
    assert git("show", "main:files/a") == "text"
    git("fsck", "--strict")
    git("gc", "--quiet", "--prune=now")
    assert (await (await connect()).append("/files/a", "!")).size == 5


@embedded
async def test_embedded_has_no_sql_and_refuses_a_newer_format(ws, connect):
    assert not ws.capabilities
    for call in (ws.query("sql", "SELECT 1"), ws.invoke("f")):
        with pytest.raises(Unsupported):
            await call
    config = ws.store.path / "config"
    config.write_text(config.read_text().replace("\tformat = 1", "\tformat = 2"))
    with pytest.raises(WorkspaceError, match="has format 2"):
        await connect()


@embedded
async def test_only_old_leftovers_are_swept(ws, connect):
    old, fresh = (ws.store.path / f"objects/tmp_obj_{name}" for name in ("old", "fresh"))
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    await connect()
    assert (old.exists(), fresh.exists()) == (False, True)


async def test_a_fresh_database_is_set_up_once_and_a_newer_one_refused(postgres, tmp_path):
    url = postgres.new_database()
    for ws in await asyncio.gather(*(open_workspace("w", url=url, home=tmp_path) for _ in "abc")):
        assert len(await ws.query("log")) == 1
        await ws.close()
    with pytest.raises(NotFound):
        await open_workspace("other", url=url, home=tmp_path, create=False)
    execute(url, "UPDATE sandbank.format SET version = 2")
    with pytest.raises(WorkspaceError, match="has format 2"):
        await open_workspace("w", url=url, home=tmp_path)


@in_postgres
async def test_sql_only_reads_and_functions_are_called(ws, url, name):
    execute(
        url,
        f"CREATE TABLE {name} (n int); CREATE FUNCTION public.{name}(a jsonb) RETURNS jsonb AS "
        f"$$ INSERT INTO {name} VALUES ((a->'n')::int) RETURNING a $$ LANGUAGE sql",
    )
    assert await ws.invoke(f"public.{name}", {"n": 7}) == {"n": 7}
    for statement in (f"DELETE FROM {name}", f"SELECT 1; COMMIT; DELETE FROM {name}"):
        with pytest.raises(WorkspaceError):
            await ws.query("sql", statement)
    assert await ws.query("sql", f"SELECT n FROM {name} WHERE n = %s", [7]) == [{"n": 7}]
    assert len(await ws.query("sql", "SELECT generate_series(1, 500), '%'", limit=3)) == 3
    for missing in ("nothing", "no.thing", 'x"(%s); --'):
        with pytest.raises(NotFound):
            await ws.invoke(missing)


@in_postgres
async def test_only_changes_travel_and_large_files_go_in_chunks(ws, connect, url, name, folder):
    def stored():
        sizes = "count(*), sum(length(data)), max(length(data))"
        return execute(url, f"SELECT {sizes} FROM sandbank.chunks WHERE workspace = '{name}'")[0]

    def cached():
        return {path: path.stat().st_ino for path in other.store.path.glob("objects/*/*")}

    big = os.urandom(3 << 20)
    await ws.take(folder("mine").write({"big": big, **{f"d{n}/f": str(n) for n in range(30)}}))
    other = await connect()
    await other.read("/files/d1/f")
    assert len(cached()) < 10
    await other.export(folder("first"))
    assert (folder("first").path / "big").read_bytes() == big
    before, had = stored(), cached()
    assert before[2] == 1 << 20
    await ws.take(folder("mine").write({"d1/f": "edited"}))
    await other.export(folder("second"))
    assert stored()[0] - before[0] < 15 and stored()[1] - before[1] < 10_000
    assert 0 < len(cached().items() - had.items()) < 10


@in_postgres
async def test_a_workspace_goes_on_after_the_server_crashed(ws, postgres):
    await ws.write("/files/a", "kept")
    postgres.stop()
    try:
        with pytest.raises(WorkspaceError, match="PostgreSQL"):
            await ws.append("/files/a", " lost")
    finally:
        postgres.start()
    assert await ws.read("/files/a") == b"kept"


async def test_no_error_shows_the_password(postgres, tmp_path):
    good = postgres.url()
    for name, url in [
        ("w", good.replace(PASSWORD, PASSWORD + "wrong")),
        ("w", good.replace(str(postgres.port), str(free_port()))),
        ("w", good.replace(PASSWORD, PASSWORD + "%zz")),
        ("w", good.replace(PASSWORD, "x@" + PASSWORD)),
        ("w", good.replace(PASSWORD, "1/" + PASSWORD)),
        ("w", good + "?nonsense=1"),
        ("w", good.replace("postgresql", "mysql")),
        (good, ""),
    ]:
        with pytest.raises(WorkspaceError) as caught:
            await open_workspace(name, url=url, home=tmp_path)
        assert PASSWORD not in "".join(traceback.format_exception(caught.value))


async def test_workspaces_are_listed(ws, url, name, tmp_path):
    assert name in await list_workspaces(url=url, home=tmp_path / "home")
