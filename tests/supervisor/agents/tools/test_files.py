import pytest

from sandbank_supervisor.agents.tools import ToolOptions


async def read(tools, path, **more):
    return await tools.call("Read", {"file_path": path, **more})


async def edit(tools, old, new, **more):
    args = {"file_path": "f", "old_string": old, "new_string": new, **more}
    return await tools.call("Edit", args)


async def test_read_pages_through_numbered_lines(tools, put):
    put("f", "x" * 2005 + "\n" + "".join(f"line {n}\n" for n in range(2, 601)))
    first = await read(tools, "f", offset=None, limit=None)
    lines = first["content"].split("\n")
    assert (len(lines), first["total_lines"]) == (500, 600)
    assert lines[0] == f"1\t{'x' * 2000} [5 characters cut]"
    assert "offset=501" in first["note"]
    page = await read(tools, "f", offset=550, limit=2)
    assert page["content"] == "550\tline 550\n551\tline 551"


async def test_read_lists_folders_and_explains_what_it_cannot_read(tools, put):
    put("sub/image", b"\x89PNG\0")
    assert await read(tools, "sub") == {"entries": ["image"]}
    assert "binary" in (await read(tools, "sub/image"))["error"]
    assert "no file nothing" in (await read(tools, "nothing"))["error"]
    assert "It takes: file_path" in (await tools.call("Read", {"path": "sub"}))["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_from_windows_reads_clean_and_keeps_its_form(tools, put, encoding):
    file = put("f", "é\r\nb\r\n".encode(encoding))
    assert (await read(tools, "f"))["content"] == "1\té\n2\tb"
    await edit(tools, "é\nb", "x\ny\nz")
    assert file.read_bytes() == "x\r\ny\r\nz\r\n".encode(encoding)


async def test_write_makes_parents_and_counts_bytes(make, workdir):
    tools = make(working_directory="a", options={"Write": ToolOptions(max_file_size=4)})
    assert await tools.call("Write", {"file_path": "b/f", "content": "éé"}) == {"bytes_written": 4}
    assert (
        "limit is 4" in (await tools.call("Write", {"file_path": "b/f", "content": "ééé"}))["error"]
    )
    assert (workdir / "a/b/f").read_text() == "éé"


async def test_edit_inserts_literally_and_keeps_the_rest(tools, put):
    file = put("f", b"a.c \xff abc a.c")
    file.chmod(0o755)
    assert await edit(tools, "a.c", r"$& \1 $(x)", replace_all=True) == {"replacements": 2}
    assert file.read_bytes() == b"$& \\1 $(x) \xff abc $& \\1 $(x)"
    assert file.stat().st_mode & 0o777 == 0o755


async def test_a_refused_edit_changes_nothing(tools, put):
    assert "no file" in (await edit(tools, "a", "b"))["error"]
    file = put("f", "a a")
    for old, new, word in [("", "b", "empty"), ("a", "a", "equal"), ("z", "b", "not in")]:
        assert word in (await edit(tools, old, new, replace_all=True))["error"]
    assert "2 times" in (await edit(tools, "a", "b"))["error"]
    assert file.read_text() == "a a"


async def test_allowed_paths_resolve_dots_and_links_and_compare_whole_segments(make, put, workdir):
    for name in ("src/ok", "src-private/key", "docs/a.md", "docs/a.txt"):
        put(name, "text")
    (workdir / "src/link").symlink_to("../src-private")
    (workdir / "src/dangling").symlink_to("../src-private/new")
    (workdir / "src/loop").symlink_to("loop")
    only = ToolOptions(allowed_paths=["src", "docs/*.md"])
    tools = make(options=dict.fromkeys(["Read", "Write", "Glob", "Grep"], only))
    for path in ("src/ok", "docs/a.md", "docs/../src/ok"):
        assert (await read(tools, path))["content"] == "1\ttext"
    for path in ("src-private/key", "src/../src-private/key", "src/link/key", "docs/a.txt"):
        assert "outside" in (await read(tools, path))["error"]
    assert "loop of links" in (await read(tools, "src/loop"))["error"]
    written = await tools.call("Write", {"file_path": "src/dangling", "content": ""})
    assert "outside" in written["error"]
    assert (await tools.call("Grep", {"pattern": "text"}))["files"] == ["docs/a.md", "src/ok"]
    climbing = await tools.call("Glob", {"pattern": "../src-private/*", "path": "src"})
    assert "outside" in climbing["error"]
    nothing = make(options={"Read": ToolOptions(allowed_paths=[])})
    assert "outside" in (await read(nothing, "src/ok"))["error"]


@pytest.mark.parametrize("sandbox", ["local", "bubblewrap", "no-stream"], indirect=True)
@pytest.mark.parametrize("name", ["--version", "-", "$(touch made); `touch made` 'a\" b"])
async def test_arguments_are_data(tools, workdir, name):
    await tools.call("Write", {"file_path": name, "content": "old"})
    await tools.call("Edit", {"file_path": name, "old_string": "old", "new_string": name})
    assert (await read(tools, name))["content"] == f"1\t{name}"
    assert (await tools.call("Glob", {"pattern": name}))["matches"] == [name]
    pattern = name.replace("$(touch made)", "")
    assert (await tools.call("Grep", {"pattern": pattern, "path": name}))["files"] == [name]
    assert [path.name for path in workdir.iterdir()] == [name]
