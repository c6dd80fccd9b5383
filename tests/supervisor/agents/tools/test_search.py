import os

import pytest

from sandbank_supervisor.agents.tools import search
from support.programs import require

pytestmark = pytest.mark.parametrize(
    ("sandbox", "program"), [("local", "rg"), ("bubblewrap", "python3")], indirect=True
)


@pytest.fixture(autouse=True)
def program(request, monkeypatch):
    require(request.param)
    if request.param != "rg":
        monkeypatch.setattr(search, "FIND", search.FIND.replace("-v rg", "-v absent"))


async def test_glob_finds_the_newest_first(tools, put, sandbox):
    for age, name in enumerate(["src/deep/c.py", "a.py", "src/b.py", "src/d.js", ".ci/e.yml"]):
        os.utime(put(name), (0, 1000 - age))
    put(".gitignore", "venv/")
    put("venv/ignored.py")
    for pattern, expected in {
        "*.py": ["src/deep/c.py", "a.py", "src/b.py"],
        "./*.py": ["a.py"],
        "src/*.{py,js}": ["src/b.py", "src/d.js"],
        f"{sandbox.workdir}/src/**/*.py": ["src/deep/c.py", "src/b.py"],
        "**/*.yml": [".ci/e.yml"],
        "src/b.py": ["src/b.py"],
        "venv/*.py": ["venv/ignored.py"],
        "*.none": [],
    }.items():
        assert await tools.call("Glob", {"pattern": pattern}) == {"matches": expected}, pattern


async def test_glob_stops_at_a_thousand(tools, put):
    for n in range(1001):
        put(str(n))
    result = await tools.call("Glob", {"pattern": "*"})
    assert len(result["matches"]) == 1000
    assert "of 1001" in result["note"]


@pytest.mark.parametrize(
    ("mode", "key", "entry"),
    [
        (None, "files", "b"),
        ("count", "counts", {"file": "b", "count": 1}),
        ("content", "matches", {"file": "b", "line_number": 2, "line": "hit"}),
    ],
)
async def test_grep_pages_and_reports_a_bad_regex_in_every_mode(tools, put, mode, key, entry):
    for name in "cab":
        put(name, "miss\r\nhit\r\n")
    args = {"pattern": "hit$", "output_mode": mode, "offset": 1, "head_limit": 1}
    assert await tools.call("Grep", args) == {key: [entry], "total": 3, "next_offset": 2}
    assert await tools.call("Grep", args | {"pattern": "nowhere"}) == {key: [], "total": 0}
    assert "regex parse error" in (await tools.call("Grep", args | {"pattern": "("}))["error"]


async def test_grep_options(tools, put):
    put("a.py", b"one\nTwo \xff\nthree\nfour\n")
    put("b.txt", "two\n")

    async def grep(pattern, **more):
        return await tools.call("Grep", {"pattern": pattern, **more})

    assert (await grep("two"))["files"] == ["b.txt"]
    assert (await grep("two", type="py", **{"-i": True}))["files"] == ["a.py"]
    assert (await grep("o", glob="*.txt"))["files"] == ["b.txt"]
    (match,) = (await grep("three", output_mode="content", **{"-C": 1, "-B": 2}))["matches"]
    assert (match["before"], match["after"]) == (["one", "Two \ufffd"], ["four"])
    (match,) = (await grep("three.four", output_mode="content", multiline=True))["matches"]
    assert match["line"] == "three\nfour"
    assert "unrecognized file type" in (await grep("o", type="nonsense"))["error"]
    assert "no file or folder missing" in (await grep("o", path="missing"))["error"]


async def test_what_a_search_leaves_out(tools, put, workdir):
    put(".gitignore", "# c\r\n*.log\r\n!keep.log\r\n/top\r\nout/\r\nd/**/x[0-9]\r\n")
    put("d/.gitignore", "!a.log\nown\n")
    put(".ignore", "own")
    found = ["d/a.log", "d/e/xy", "d/out", "d/top", "d.txt", "json.py", "keep.log", "own"]
    for name in (*found, "a.log", "top", "out/a", "d/own", "d/e/x1", "d/x2", ".git/config"):
        put(name, "--hit")
    put("binary", b"\0--hit")
    put("wide", "--hit".encode("utf-16"))
    (workdir / "link").symlink_to("own")
    os.mkfifo(workdir / "pipe")

    async def grep(**args):
        return (await tools.call("Grep", {"pattern": "^--hit", **args}))["files"]

    assert await grep() == [*found, "wide"]
    assert await grep(glob="*.log") == ["a.log", "d/a.log", "keep.log"]
    assert await grep(glob="!d/**", pattern="--") == [*found[4:], "wide"]
    assert await grep(path="top") == ["top"]
    assert "error" in await tools.call("Glob", {"pattern": "{a"})


async def test_a_sandbox_with_nothing_to_search_with_says_what_to_install(tools, monkeypatch):
    monkeypatch.setattr(search, "FIND", f"PATH=/nowhere; {search.FIND}")
    assert "install ripgrep" in (await tools.call("Grep", {"pattern": "hit"}))["error"]
