import io
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from sandbank_supervisor.agents.tools import OutputPolicy, ToolOptions
from sandbank_supervisor.agents.tools.text import TextFile

in_one_sandbox = pytest.mark.parametrize("sandbox", ["local"], indirect=True)


CALL_ID = "call-1"  # A call with an id is a model's call.


async def read(tools, path, **more):
    return await tools.call("Read", {"file_path": path, **more}, CALL_ID)


async def write(tools, content):
    return await tools.call("Write", {"file_path": "f", "content": content}, CALL_ID)


async def edit(tools, old, new, **more):
    args = {"file_path": "f", "old_string": old, "new_string": new, **more}
    return await tools.call("Edit", args, CALL_ID)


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
    await write(tools, "ü\nw\n")
    assert file.read_bytes() == "ü\r\nw\r\n".encode(encoding)


@in_one_sandbox
async def test_each_line_of_a_mixed_file_keeps_its_own_end(tools, put):
    file = put("f", "a\r\nb\nc\r\na\nb\r\nd\n")
    assert await edit(tools, "a\nb", "A\nb", replace_all=True) == {"replacements": 2}
    assert file.read_bytes() == b"A\r\nb\nc\r\nA\nb\r\nd\n"
    await edit(tools, "b\nc\nA\n", "b\nc\nC\n")
    await edit(tools, "c", "c\nc2")
    assert file.read_bytes() == b"A\r\nb\nc\r\nc2\r\nC\nb\r\nd\n"
    await read(tools, "f")
    await write(tools, "b\nc\nc2\nC\nB\nd\n")
    assert file.read_bytes() == b"b\nc\r\nc2\r\nC\nB\r\nd\n"


pieces = st.lists(st.sampled_from(["a", "b", "é", "\n", "\r\n"])).map("".join)
words = st.text("ab\n", max_size=4)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(pieces, words.filter(bool), words, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_file_reads_as_it_was_edited_and_only_the_edit_changes_it(raw, old, new, encoding):
    file = TextFile.decode(data := raw.encode(encoding))
    assert file.with_content(file.text) == file.with_replacement(old, old) == data
    edited = TextFile.decode(file.with_replacement(old, new))
    assert edited.text == file.text.replace(old, new)
    if old in file.text:
        assert edited.raw.startswith(raw[: file.text.index(old)].rstrip("\r"))


@in_one_sandbox
async def test_no_utf_8_goes_into_a_file_of_another_encoding(tools, put):
    file = put("f", original := "café = 1\r\n".encode("cp1252"))
    assert "not UTF-8" in (await read(tools, "f"))["note"]
    for refused in (
        await edit(tools, "1", "'ü'"),
        await edit(tools, "caf\ufffd", "tea"),
        await write(tools, "café = 2\n"),
    ):
        assert "is not UTF-8" in refused["error"] and "Windows-1252" in refused["error"]
    assert file.read_bytes() == original
    await edit(tools, "1", "2")
    assert file.read_bytes() == "café = 2\r\n".encode("cp1252")


@in_one_sandbox
async def test_write_refuses_until_the_model_has_read_what_changed(tools, put):
    file = put("f", "one\ntwo\n")
    await read(tools, "f")
    await edit(tools, "one", "1")
    assert "error" not in await write(tools, "mine\ntwo\n")
    put("f", "theirs\ntwo\n")
    assert await edit(tools, "two", "2") == {"replacements": 1}
    await read(tools, "f", offset=2)
    assert "changed since" in (await write(tools, "mine\n2\n"))["error"]
    assert file.read_text() == "theirs\n2\n"
    await read(tools, "f")
    assert "error" not in await write(tools, "ours\n")
    file.unlink()
    assert "error" not in await write(tools, "again\n")


@in_one_sandbox
async def test_write_refuses_until_the_model_has_read_every_line(tools, put):
    file = put("f", "one\ntwo\nthree\n")
    assert "offset=1" in (await write(tools, "mine"))["error"]
    await edit(tools, "one", "1")
    await tools.call("Read", {"file_path": "f"})  # This call is not the model's.
    assert "offset=1" in (await write(tools, "mine"))["error"]
    await read(tools, "f", offset=3)
    await read(tools, "f", limit=1)
    assert "offset=2" in (await write(tools, "mine"))["error"]
    assert file.read_text() == "1\ntwo\nthree\n"
    await read(tools, "f", offset=2, limit=1)
    assert await write(tools, "mine") == {"bytes_written": 4}


@in_one_sandbox
@pytest.mark.parametrize(
    "content",
    [b"a\0b", b"GIF89a is a format", b"short\n" + b"x" * 2001],
    ids=["binary", "image", "long line"],
)
async def test_write_names_a_way_out_if_read_cannot_show_the_whole_file(tools, put, content):
    file = put("f", content)
    await read(tools, "f")
    refusal = (await write(tools, "mine"))["error"]
    assert "delete it with Bash" in refusal and "offset" not in refusal
    assert file.read_bytes() == content
    await tools.call("Bash", {"command": "rm f"}, CALL_ID)
    assert "error" not in await write(tools, "y" * 3000)
    await read(tools, "f")
    assert await write(tools, "The model knows what it has written.") == {"bytes_written": 36}


@in_one_sandbox
@pytest.mark.parametrize(
    "content", ["\ufeff", "\n", "a\r\n" + "x" * 2000 + "\r\n"], ids=["BOM", "blank", "CRLF"]
)
async def test_one_read_of_a_short_file_is_enough_for_write(tools, put, content):
    put("f", content)
    await read(tools, "f")
    assert "error" not in await write(tools, "mine")


@in_one_sandbox
async def test_write_needs_no_read_for_an_empty_file_a_program_or_a_model_without_read(make, put):
    file, tools = put("f"), make()
    await write(tools, "the model's")
    assert file.read_text() == "the model's"
    put("f", "theirs")
    await tools.call("Write", {"file_path": "f", "content": "the program's"})
    assert file.read_text() == "the program's"
    await write(make(["Write"]), "blindly")
    assert file.read_text() == "blindly"


@in_one_sandbox
async def test_a_resumed_conversation_must_read_again_before_it_overwrites(make, put):
    def model(messages, info):
        if messages[-1].parts[0].part_kind == "tool-return":
            return ModelResponse([TextPart(str(messages[-1].parts[0].content))])
        return ModelResponse([ToolCallPart("Write", {"file_path": "f", "content": "mine"})])

    agent = Agent(FunctionModel(model))
    history = (await agent.run("Go.", toolsets=[make()])).all_messages()
    file = put("f", "theirs")
    result = await agent.run("Go on.", toolsets=[make()], message_history=history)
    assert "changed since" in result.output and file.read_text() == "theirs"


@in_one_sandbox
@pytest.mark.parametrize(
    ("line", "limit", "output"),
    [('"\t' * 200, None, None), ("x" * 78, 700, OutputPolicy()), ("é" * 1999, 40, OutputPolicy())],
    ids=["escapes", "limit", "long"],
)
async def test_a_page_ends_where_its_note_says(make, put, line, limit, output):
    put("f", f"{line}\n" * 700)
    page = await read(make(output=output), "f", limit=limit)
    lines = page["content"].split("\n")
    assert lines == [f"{n}\t{line}" for n in range(1, len(lines) + 1)]
    assert page["note"].endswith(f"offset={len(lines) + 1}.")


def picture(kind, size=(8, 8), **options):
    noise = random.Random(1).randbytes(size[0] * size[1] * 3)
    Image.frombytes("RGB", size, noise).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@in_one_sandbox
async def test_an_image_is_known_by_its_content(tools, put):
    for kind in ("PNG", "JPEG", "GIF", "WEBP"):
        put("f.png", data := picture(kind))
        image = (await read(tools, "f.png"))["image"]
        assert (image.data, image.media_type) == (data, f"image/{kind.lower()}")


@in_one_sandbox
async def test_an_image_that_a_provider_would_refuse_is_not_sent_as_it_is(tools, put):
    put("tall", picture("PNG", (10, 9000)))
    put("heavy", picture("PNG", (800, 800)))
    put("moving", picture("GIF", save_all=True, append_images=[Image.new("RGB", (8, 8))]))
    for name in ("tall", "heavy", "moving"):
        data = (await read(tools, name))["image"].data
        shown = Image.open(io.BytesIO(data))
        assert max(shown.size) <= 1568 and len(data) <= 1 << 20
        assert getattr(shown, "n_frames", 1) == 1
    put("cut", picture("PNG")[:100])
    assert "it is damaged" in (await read(tools, "cut"))["error"]
    Image.new("1", (8000, 8000)).save(put("vast"), "PNG")
    assert "over 50,000,000 pixels" in (await read(tools, "vast"))["error"]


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
    put("f", "x\nx\nx\n")
    assert "more than once" in (await edit(tools, "x\nx\n", "y\n"))["error"]


async def test_a_file_that_is_too_large_is_left_to_bash(tools, put, monkeypatch):
    monkeypatch.setattr("sandbank_supervisor.agents.tools.files.MAX_FILE", 10)
    put("f", "a" * 11)
    assert (await tools.call("Read", {"file_path": "f"}))["error"].endswith("Use Bash.")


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
