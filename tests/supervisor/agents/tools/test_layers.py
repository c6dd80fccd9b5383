import asyncio
import json
import re

import pytest

from sandbank_supervisor.agents.tools import (
    OutputPolicy,
    Parameters,
    ResultCache,
    Tool,
    ToolOptions,
    Tools,
)
from sandbank_supervisor.agents.tools.cache import CacheStats

READ = "Read", {"file_path": "f"}


async def test_a_change_after_a_cached_read_is_seen(make, put):
    cache = ResultCache()
    tools = make(cache=cache)
    put("f", "0")
    assert await tools.call(*READ) == await tools.call("Read", {"file_path": "f", "offset": None})
    assert cache.stats() == CacheStats(hits=1, misses=1, hit_rate=0.5, size=1)
    changes = {
        "Write": {"file_path": "f", "content": "1"},
        "Edit": {"file_path": "f", "old_string": "1", "new_string": "2"},
        "Bash": {"command": "echo 3 >f; false"},
    }
    for n, change in enumerate(changes.items(), 1):
        await tools.call(*change)
        assert (await tools.call(*READ))["content"] == f"1\t{n}"
    put("f", "merged")
    assert (await tools.call(*READ))["content"] == "1\t3"
    tools.files_changed()
    assert (await tools.call(*READ))["content"] == "1\tmerged"


async def test_the_cache_keys_on_sandbox_and_whole_input(make, put, sandbox):
    cache = ResultCache()
    tools = make(cache=cache)
    put("f", "a\nb")
    put("sub/f", "sub")
    await tools.call(*READ)
    assert (await tools.call("Read", {"file_path": "f", "offset": 2}))["content"] == "2\tb"
    assert (await make(cache=cache, working_directory="sub").call(*READ))["content"] == "1\tsub"
    narrow = make(cache=cache, options={"Read": ToolOptions(allowed_paths=["sub"])})
    assert "outside" in (await narrow.call(*READ))["error"]
    other = await sandbox.provider.create()
    try:
        assert "no file" in (await Tools(other, cache=cache).call(*READ))["error"]
    finally:
        await other.destroy()
    assert cache.stats().size == 3
    cache.clear()
    assert cache.stats().size == 0


class Number(Parameters):
    n: int


async def test_the_cache_wraps_any_tool_within_its_bounds(make):
    ran, store = [], {}

    async def run(args, call):
        ran.append(args.n)
        if args.n == 9:
            tools.files_changed()
        return {"n": args.n}

    own = [Tool("Own", "Echoes.", Number, run)]
    tools = make(own, cache=ResultCache(["Own"], max_entries=2, store=store))
    for n in (1, 2, 1, 3, 1, 2):
        assert await tools.call("Own", {"n": n}) == {"n": n}
    assert (ran, len(store)) == ([1, 2, 3, 2], 2)
    await tools.call("Own", {"n": 9})
    assert not store
    expiring = make(own, cache=ResultCache(["Own"], ttl=0))
    for _ in range(2):
        await expiring.call("Own", {"n": 7})
    assert ran.count(7) == 2


async def test_a_tool_that_overruns_is_stopped(make):
    stuck = Tool("Stuck", "Never ends.", Number, lambda args, call: asyncio.Future())
    result = await make([stuck], default_timeout=0.01).call("Stuck", {"n": 1})
    assert result == {"error": "Stuck was stopped after 0.01 s, its time limit."}


async def test_gates_and_transforms_wrap_the_cache(make, put):
    put("f", "x")
    refusals = [None, None, "first"]
    seen = []

    async def second(name, args):
        seen.append(args["file_path"])

    tools = make(
        cache=ResultCache(),
        before_execute=[lambda name, args: refusals.pop(0), second],
        after_execute=[
            lambda name, args, result, end=end: {"content": result["content"] + end} for end in "ab"
        ],
    )
    assert await tools.call(*READ) == await tools.call(*READ) == {"content": "1\txab"}
    assert await tools.call(*READ) == {"error": "first"}
    assert seen == ["f", "f"]
    assert "pop from empty" in (await tools.call(*READ))["error"]


@pytest.mark.parametrize("answer", [None, False, True])
async def test_a_call_that_needs_approval_waits_for_a_yes(make, workdir, answer):
    rule = ToolOptions(needs_approval=lambda args: args["file_path"] == "guarded")
    person = None if answer is None else lambda name, args: answer
    tools = make(options={"Write": rule}, on_approval=person)
    for name in ("free", "guarded"):
        await tools.call("Write", {"file_path": name, "content": ""})
    assert (workdir / "free").exists()
    assert (workdir / "guarded").exists() == bool(answer)


async def test_the_stash_is_uncut_and_the_marker_counts_the_cut(make, sandbox):
    tools = make(output=OutputPolicy(stash=["Bash"]))
    whole = "".join(f"{n}\n" for n in range(1, 50_001))
    result = await tools.call("Bash", {"command": "seq 50000"})
    assert 29_000 < len(json.dumps(result)) <= 30_000
    head, count, tail = re.split(r"\n\[(\d+) characters cut\]\n", result["stdout"])
    assert len(head) + int(count) + len(tail) == len(whole)
    assert whole in (await sandbox.read_file(result["_hint"].split()[-1])).decode()
    assert (await tools.call("Grep", {"pattern": "49999"}))["files"] == []


async def test_structured_results_shrink_and_middling_ones_only_get_a_hint(make, put):
    put("f", "a line that matches\n" * 2000)
    tools = make(output=OutputPolicy(redirection_threshold=1000, max_output_length=5000))
    args = {"pattern": "line", "output_mode": "content"}
    small, middling, large = [
        await tools.call("Grep", args | {"head_limit": n}) for n in (2, 30, 0)
    ]
    assert "_hint" not in small
    assert "_hint" in middling
    assert len(middling["matches"]) == 30
    assert len(json.dumps(large)) <= 5000
    *kept, marker = large["matches"]
    assert kept[0] == {"file": "f", "line_number": 1, "line": "a line that matches"}
    assert marker == f"[{2000 - len(kept)} more items cut]"
